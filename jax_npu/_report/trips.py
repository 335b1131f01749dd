"""Finds the `while` loops that a user's `trips` speak of."""

from __future__ import annotations

import numbers
import re
from collections.abc import Mapping, Sequence
from typing import Any

from stablehlo_lowering.program import While
from stablehlo_lowering.program.timeline import Timed

Trips = int | Mapping[Any, int] | None  # Keys are strings or integers.

_MOST_TRIPS = 2**63 - 1


def while_loops(steps: Sequence[Timed]) -> list[Timed]:
    """In the order of their numbers, which start at 1."""
    return [x for step in steps for x in step.walk() if isinstance(x.step, While)]


def trips_of_loops(loops: Sequence[Timed], trips: Trips) -> dict[Timed, int]:
    if trips is None:
        return {}
    if not isinstance(trips, Mapping):
        count = _count(trips, "trips must be an integer, or a dict of them by loop")
        if not loops:
            raise ValueError(f"trips were given. {_listing(loops)}")
        return dict.fromkeys(loops, count)
    found: dict[Timed, int] = {}
    keys: dict[Timed, object] = {}
    for key, given in trips.items():
        count = _count(given, f"trips[{key!r}] must be an integer")
        if not (named := _named(loops, key)):
            raise ValueError(f"trips names {key!r}, which is no while loop. {_listing(loops)}")
        for loop in named:
            if found.setdefault(loop, count) != count:
                raise ValueError(
                    f"trips gives two counts for one loop, as {keys[loop]!r} and as {key!r}."
                    f" {_listing(loops)}"
                )
            keys[loop] = key
    return found


def _count(given: object, rule: str) -> int:
    if isinstance(given, bool) or not isinstance(given, numbers.Integral):
        raise TypeError(f"{rule}, not {given!r}")
    if not 0 <= (count := int(given)) <= _MOST_TRIPS:
        raise ValueError(f"a loop takes from 0 to 2**63 - 1 trips, not {count}")
    return count


def _named(loops: Sequence[Timed], key: object) -> list[Timed]:
    """A scope or a line names the outermost loops that have it, as inner ones inherit scopes."""
    if isinstance(key, numbers.Integral) and not isinstance(key, bool):
        return [x for number, x in enumerate(loops, 1) if number == int(key)]
    if not isinstance(key, str):
        raise TypeError(f"a key of trips is a scope, a source line or a loop's number, not {key!r}")
    whole_words = re.compile(rf"(?<![^/( ]){re.escape(key)}(?![^/) ])")
    matching = [x for x in loops if key and whole_words.search(x.cost.label)]
    inner = {y for x in matching for y in x.walk() if y is not x}
    return [x for x in matching if x not in inner]


def _listing(loops: Sequence[Timed]) -> str:
    if not loops:
        return "This program has no while loop whose trips are unknown."
    lines = (f"\n  {number}: {x.cost.label}" for number, x in enumerate(loops, 1))
    return "Name a loop by a scope, by its file.py:line, or by its number:" + "".join(lines)
