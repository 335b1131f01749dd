"""Patterns, which describe how a value is computed and name its parts.

    X, Y = named("x"), named("y")
    if found := (X < 0).select(X + Y, X).match(index):
        length = found["y"]

A name that appears twice stands for one value, and a number for an array filled with it. Operands
that commute match in either order, and `a < b` also matches `b > a`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Graph, Value

Captures = dict[str, Value]

_COMMUTATIVE = {"add", "multiply", "maximum", "minimum", "and", "or", "xor"}
_MIRRORED = {"LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE", "EQ": "EQ", "NE": "NE"}


def _operator(name: str) -> Callable[[Pattern, Pattern | float], Pattern]:
    return lambda a, b: made_by(name, a, b)


def _comparison(direction: str) -> Callable[[Pattern, Pattern | float], Pattern]:
    return lambda a, b: either(
        made_by("compare", a, b, direction=direction, total_order=False),
        made_by("compare", b, a, direction=_MIRRORED[direction], total_order=False),
    )


@dataclass(frozen=True)
class Pattern:
    """`ways` adds to the captures so far, once for each way in which a value matches."""

    ways: Callable[[Value, Captures], Iterator[Captures]]

    def match(self, value: Value, /, **given: Value) -> Captures | None:
        """The captures of the first way, which include those `given`, and the value as "whole"."""
        return next(self.ways(value, {**given, "whole": value}), None)

    def named(self, name: str) -> Pattern:
        def ways(value: Value, found: Captures) -> Iterator[Captures]:
            if found.get(name, value) is value:
                yield from self.ways(value, {**found, name: value})

        return Pattern(ways)

    def where(self, test: Callable[[Value], object]) -> Pattern:
        return Pattern(lambda x, found: (way for way in self.ways(x, found) if test(x)))

    def select(self, on_true: Pattern | float, on_false: Pattern | float) -> Pattern:
        return made_by("select", self, on_true, on_false)

    __add__, __sub__, __mul__ = map(_operator, ("add", "subtract", "multiply"))
    __truediv__, __and__, __or__ = map(_operator, ("divide", "and", "or"))
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_comparison, _MIRRORED)


ANY = Pattern(lambda _, found: iter([found]))
named = ANY.named


def made_by(name: str, /, *operands: Pattern | float, **attrs: Any) -> Pattern:
    """A result of an operation with these attributes. With no operands given, any will do."""
    patterns = [x if isinstance(x, Pattern) else _filled_with(x) for x in operands]
    orders = [patterns, patterns[::-1]] if patterns and name in _COMMUTATIVE else [patterns]

    def ways(value: Value, found: Captures) -> Iterator[Captures]:
        made = value.made_by(name)
        if made is None or len(patterns) not in (0, len(made.operands)):
            return
        if all(made.attrs.get(key) == wanted for key, wanted in attrs.items()):
            for order in orders:
                yield from _in_turn(order, made.operands, found)

    return Pattern(ways)


def either(*patterns: Pattern) -> Pattern:
    return Pattern(lambda x, found: (way for each in patterns for way in each.ways(x, found)))


def returns(region: Graph, names: Sequence[str], patterns: Sequence[Pattern]) -> bool:
    """Whether the results match the patterns, in which the parameters have these names."""
    if (len(names), len(patterns)) != (len(region.parameters), len(region.results)):
        return False
    return any(_in_turn(patterns, region.results, dict(zip(names, region.parameters, strict=True))))


def _filled_with(number: float) -> Pattern:
    return ANY.where(lambda x: (known := ops.splat_value(x)) is not None and known.item() == number)


def _in_turn(
    patterns: Sequence[Pattern], values: Sequence[Value], found: Captures
) -> Iterator[Captures]:
    if not patterns:
        yield found
        return
    for way in patterns[0].ways(values[0], found):
        yield from _in_turn(patterns[1:], values[1:], way)
