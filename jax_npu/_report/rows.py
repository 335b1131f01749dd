"""Rolls the rows of a large program up into few enough to read."""

from __future__ import annotations

import functools
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

from msgspec import structs

from stablehlo_lowering.program.cost import Row, split_label

# A table keeps as much detail as lets so many rows cover such a share of the time.
_FIRST_ROWS, _COVERED_SHARE = 15, 0.9
_FEWEST_LINES = 5  # So many source lines keep rows of their own in any case.

_TITLE = re.compile(r"[\w -]+: ")
_NUMBER = re.compile(r"(?<![^\W_])\d+\b|(?<=[A-Za-z])\d+(?=\)*/)")  # In Dense_3, 3/ or layer3/.
_DERIVATIVE = re.compile(r"\b(?:jvp|transpose)\(((?:[^()]|\([^()]*\))*)\)")
_RECOMPUTING = ("checkpoint", "remat", "remat2", "rematted_computation", "")


class RolledRow(NamedTuple):
    """A row that stands for the same work in so many `layers`."""

    row: Row
    layers: int = 1


def _parts(label: str) -> tuple[str, str, str]:
    """What a step calls itself, as in "flash attention: ", its scope, and its source lines."""
    named, source = split_label(label)
    title = found[0] if (found := _TITLE.match(named)) else ""
    return title, named.removeprefix(title), source


def _without_numbers(scope: str) -> str:
    return _NUMBER.sub("*", scope)


def _in_either_pass(scope: str) -> str:
    """The scope without JAX's marks of the forward, the recomputing and the backward pass."""
    while (inner := _DERIVATIVE.sub(r"\1", scope)) != scope:
        scope = inner
    names: list[str] = []
    for name in scope.split("/"):  # A recomputed function's scopes start again from the outermost.
        if name not in _RECOMPUTING and (name not in names or name == "*" or name.isdigit()):
            names.append(name)
    return "/".join(names)


def _operation(scope: str) -> str:
    return scope.rpartition("/")[2]


# What the scopes of one source line must share to be one row, from the most detailed table on.
_LIKENESSES: tuple[Callable[[str], Hashable], ...] = (
    _without_numbers,
    lambda scope: _in_either_pass(_without_numbers(scope)),
    _operation,
    lambda scope: None,
)


def rolled_up(rows: Sequence[Row]) -> list[RolledRow]:
    """Slowest first. Different kinds of work always stay apart."""
    wanted = _COVERED_SHARE * sum(row.seconds for row in rows)
    for groups in _groupings(rows):
        if sum(map(_seconds, groups[:_FIRST_ROWS])) >= wanted:
            break
    return [*map(_merged, groups)]


def _groupings(rows: Sequence[Row]) -> Iterator[list[list[Row]]]:
    """Ever coarser ones. At last, all but the slowest lines give way to their files."""
    for likeness in _LIKENESSES:
        yield (by_line := _grouped(rows, functools.partial(_line_key, likeness)))
    for kept in range(_FIRST_ROWS - 1, _FEWEST_LINES - 1, -1):
        by_file = _grouped([row for group in by_line[kept:] for row in group], _file_of)
        yield sorted(by_line[:kept] + by_file, key=_seconds, reverse=True)


def _grouped(rows: Sequence[Row], key: Callable[[Row], Hashable]) -> list[list[Row]]:
    groups: dict[Hashable, list[Row]] = defaultdict(list)
    for row in rows:
        groups[key(row), row.kind, row.is_counted_once].append(row)
    return sorted(groups.values(), key=_seconds, reverse=True)


def _line_key(likeness: Callable[[str], Hashable], row: Row) -> Hashable:
    title, scope, source = _parts(row.label)
    return title, likeness(scope) if source else _without_numbers(scope), source


def _file_of(row: Row) -> str:
    """A row with no source line stands for itself."""
    return split_label(row.label)[1].partition(":")[0] or _without_numbers(row.label)


def _seconds(rows: Sequence[Row]) -> float:
    return sum(row.seconds for row in rows)


def total_of(rows: Sequence[Row], label: str) -> Row:
    """One row for several. It has the kind of the slowest, and the bound that takes most time."""
    bounds: dict[str, float] = defaultdict(float)
    for row in rows:
        bounds[row.bound] += row.seconds + row.hidden_seconds
    return structs.replace(
        max(rows, key=lambda row: row.seconds),
        label=label,
        seconds=_seconds(rows),
        bytes=sum(row.bytes for row in rows),
        launches=sum(row.launches for row in rows),
        bound=max(bounds, key=bounds.__getitem__),
        hidden_seconds=sum(row.hidden_seconds for row in rows),
    )


def _merged(rows: list[Row]) -> RolledRow:
    if len(rows) == 1:
        return RolledRow(rows[0])
    rows.sort(key=lambda row: -row.seconds)
    lines = list(dict.fromkeys(_parts(row.label)[::2] for row in rows))
    if len(lines) > 1:
        named = dict.fromkeys(source.split(" from ")[0].rpartition(":")[2] for _, source in lines)
        label = f"other lines of {_file_of(rows[0])}: {', '.join(_first_few(list(named)))}"
        return RolledRow(total_of(rows, label))
    (title, source), scopes = lines[0], [_parts(row.label)[1] for row in rows]
    endings = (_without_numbers(x).split("/")[-2:] for x in set(map(_in_either_pass, scopes)))
    layers = max(Counter(map(tuple, endings)).values())
    if len(set(map(_without_numbers, scopes))) > 1:
        scopes = [*map(_in_either_pass, scopes)]
    places = list(dict.fromkeys(scope.rpartition("/")[0] for scope in scopes))
    operations = _either(list(dict.fromkeys(map(_operation, scopes))))
    label = title + "/".join(filter(None, [_pattern(places), operations]))
    return RolledRow(total_of(rows, f"{label} ({source})" if source else label), layers)


def _pattern(places: list[str]) -> str:
    """One path for several, such as `layer_*/{query,key,value}`."""
    paths = [x.split("/") for x in places]
    if len(set(map(len, paths))) > 1:  # Only their starts and their ends can be compared.
        paths = [_without_numbers(f"{x}/").split("/")[:-1] for x in places]
        start = _shared_start(paths)
        end = _shared_start([x[len(start) :][::-1] for x in paths])
        return "/".join([*start, "...", *end[::-1]])
    return "/".join(_either(list(dict.fromkeys(names))) for names in zip(*paths, strict=True))


def _shared_start(paths: list[list[str]]) -> list[str]:
    columns = zip(*paths, strict=False)
    return [x[0] for x in itertools.takewhile(lambda names: len(set(names)) == 1, columns)]


def _either(names: list[str]) -> str:
    if len(names) > 1:
        names = list(dict.fromkeys(_without_numbers(f"{x}/")[:-1] for x in names))
    return names[0] if len(names) == 1 else "{" + ",".join(_first_few(names)) + "}"


def _first_few(names: list[str]) -> list[str]:
    return [*names[:3], "..."] if len(names) > 4 else names
