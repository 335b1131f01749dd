"""Lays a report out, as text for a terminal and as HTML for a notebook."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from html import escape

from msgspec import structs

from jax_npu._report.rows import RolledRow, total_of
from stablehlo_lowering.program.cost import Cost

_MOST_ROWS = 30
_HEADINGS = "ms", "share", "MB moved", "launches", "kind", "bound by", "source"
_LINE = "{:>10}{:>7}{:>12}{:>10}  {:13}{:11}{}"
_ASSUMED = "The estimate assumes:"

# Only bars have a colour, and these show on white and on black. Text keeps the notebook's own.
_COLOURS = {
    "products": "#3b82d6",
    "attention": "#9a6ad6",
    "vector": "#1f9e77",
    "memory": "#d6951c",
    "collectives": "#d6609f",
    "host": "#e05545",
}
_NUMBER = "text-align:right;white-space:nowrap;font-variant-numeric:tabular-nums"
_WORD = "text-align:left;white-space:nowrap"
_PROSE = "text-align:left;overflow-wrap:anywhere"


@dataclass(frozen=True)
class Page:
    summary: Sequence[str]
    seconds_by_kind: Mapping[str, float]
    rows: Sequence[RolledRow]
    assumptions: Sequence[str]
    remarks: Sequence[str]
    cost: Cost

    def text(self) -> str:
        kinds = [f"{'ms':>10}{'share':>7}  kind of work"]
        kinds += (
            "{:>10}{:>7}  {}".format(*self._time(x), k) for k, x in self.seconds_by_kind.items()
        )
        rows = [_LINE.format(*x) for x in (_HEADINGS, *map(self._cells, self._shown()))]
        assumed = [_ASSUMED, *(f"  {x}" for x in self.assumptions)]
        parts = self.summary, kinds, rows, assumed, [self.cost.memory_report(), *self.remarks]
        return "\n\n".join(map("\n".join, parts))

    def html(self) -> str:
        kinds = [
            _cell(kind, _WORD) + _numbers(self._time(seconds)) + _bar(kind, self._share(seconds))
            for kind, seconds in self.seconds_by_kind.items()
        ]
        shown = self._shown()
        longest = max((x.row.seconds for x in shown), default=0) or 1
        rows = []
        for x in shown:
            *numbers, kind, bound, source = self._cells(x)
            words = _cell(kind, _WORD) + _cell(bound, _WORD) + _cell(source, _PROSE)
            rows.append(_bar(kind, x.row.seconds / longest) + _numbers(numbers) + words)
        arrays = [
            _numbers([f"{x.bytes / 2**20:,.1f}"]) + _cell(x.type, _WORD) + _cell(x.source, _PROSE)
            for x in self.cost.largest
        ]
        return "\n".join(
            [
                # These classes keep MathJax from reading a scope's dollar signs.
                '<div class="tex2jax_ignore mathjax_ignore">',
                f"<p>{'<br>'.join(map(escape, self.summary))}</p>",
                _table(("kind of work", "ms", "share", ""), kinds),
                _table(("", *_HEADINGS), rows),
                _list(_ASSUMED, self.assumptions),
                _list("Remarks:", self.remarks),
                "<details><summary>The largest arrays alive at the peak</summary>",
                _table(("MiB", "type", "source"), arrays),
                "</details></div>",
            ]
        )

    def _shown(self) -> Sequence[RolledRow]:
        if len(self.rows) <= _MOST_ROWS + 1:
            return self.rows
        rest = [x.row for x in self.rows[_MOST_ROWS:]]
        others = total_of(rest, f"{len(rest):,} other sources")
        mixed = structs.replace(others, kind="", bound="", is_counted_once=False)
        return [*self.rows[:_MOST_ROWS], RolledRow(mixed)]

    def _share(self, seconds: float) -> float:
        return seconds / (sum(self.seconds_by_kind.values()) or 1)

    def _time(self, seconds: float) -> tuple[str, str]:
        return f"{1e3 * seconds:,.3f}", f"{self._share(seconds):.1%}"

    def _cells(self, rolled: RolledRow) -> tuple[str, ...]:
        row = rolled.row
        source = row.label + f" [x{rolled.layers:,}]" * (rolled.layers > 1)
        source += " [in a while loop, counted once]" * row.is_counted_once
        if row.hidden_seconds:
            source += f" [{1e3 * row.hidden_seconds:,.3f} ms more is hidden]"
        counts = f"{row.bytes / 1e6:,.1f}", f"{row.launches:,}"
        return *self._time(row.seconds), *counts, row.kind, row.bound, source


def _cell(text: str, style: str, tag: str = "td") -> str:
    return f'<{tag} style="padding:2px 8px;{style}">{escape(text)}</{tag}>'


def _numbers(texts: Iterable[str]) -> str:
    return "".join(_cell(x, _NUMBER) for x in texts)


def _bar(kind: str, share: float) -> str:
    bar = f"width:{120 * share:.1f}px;height:0.9em;background:{_COLOURS.get(kind, '#8a8a8a')}"
    return f'<td style="padding:2px 8px;min-width:120px"><div style="{bar}"></div></td>'


def _table(headings: Sequence[str], rows: Iterable[str]) -> str:
    numeric = (*_HEADINGS[:4], "MiB")
    head = "".join(_cell(x, _NUMBER if x in numeric else _WORD, "th") for x in headings)
    body = "".join(f'<tr style="border-top:1px solid #8884">{x}</tr>' for x in rows)
    style = "border-collapse:collapse;table-layout:auto;margin:0 0 1em"
    return f'<table style="{style}"><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>'


def _list(title: str, items: Sequence[str]) -> str:
    lines = "".join(f'<li style="{_PROSE}">{escape(x)}</li>' for x in items)
    return f"<p>{title}</p><ul>{lines}</ul>" if items else ""
