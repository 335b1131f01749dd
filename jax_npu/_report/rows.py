"""Rolls the rows of a large program up into few enough to read."""

from __future__ import annotations

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from msgspec import structs

from stablehlo_lowering.program.cost import Row, split_label

# A table keeps as much detail as lets so many rows cover such a share of the time.
_FIRST_ROWS, _COVERED_SHARE = 15, 0.9

_TITLE = re.compile(r"[\w -]+: ")
_NUMBER = re.compile(r"(?<![^\W_])\d+\b|(?<=[A-Za-z])\d+(?=\)*/)")  # In Dense_3, 3/ or layer3/.
_DERIVATIVE = re.compile(r"\b(?:jvp|transpose)\(((?:[^()]|\([^()]*\))*)\)")
_RECOMPUTING = ("checkpoint", "remat", "remat2", "rematted_computation", "")


class RolledRow(NamedTuple):
    """A row that stands for the same work in so many numbered `layers`."""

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
    # A recomputed function's scopes start again from the outermost.
    return "/".join(dict.fromkeys(x for x in scope.split("/") if x not in _RECOMPUTING))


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
    """Slowest first. Rows of different source lines or kinds of work always stay apart."""
    wanted = _COVERED_SHARE * sum(row.seconds for row in rows)
    for likeness in _LIKENESSES:
        groups: dict[Hashable, list[Row]] = defaultdict(list)
        for row in rows:
            title, scope, source = _parts(row.label)
            key = likeness(scope) if source else _without_numbers(scope)
            groups[title, key, source, row.kind, row.is_counted_once].append(row)
        rolled = sorted(map(_merged, groups.values()), key=lambda x: -x.row.seconds)
        if sum(x.row.seconds for x in rolled[:_FIRST_ROWS]) >= wanted:
            break
    return rolled


def total_of(rows: Sequence[Row], label: str) -> Row:
    """One row for several. It has the kind of the slowest, and the bound that takes most time."""
    bounds: dict[str, float] = defaultdict(float)
    for row in rows:
        bounds[row.bound] += row.seconds + row.hidden_seconds
    return structs.replace(
        max(rows, key=lambda row: row.seconds),
        label=label,
        seconds=sum(row.seconds for row in rows),
        bytes=sum(row.bytes for row in rows),
        launches=sum(row.launches for row in rows),
        bound=max(bounds, key=bounds.__getitem__),
        hidden_seconds=sum(row.hidden_seconds for row in rows),
    )


def _merged(rows: list[Row]) -> RolledRow:
    if len(rows) == 1:
        return RolledRow(rows[0])
    rows.sort(key=lambda row: -row.seconds)
    title, _, source = _parts(rows[0].label)
    scopes = [_parts(row.label)[1] for row in rows]
    layers = max(Counter(map(_without_numbers, set(scopes))).values())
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
    shown = [*names[:3], "..."] if len(names) > 4 else names
    return names[0] if len(names) == 1 else "{" + ",".join(shown) + "}"
