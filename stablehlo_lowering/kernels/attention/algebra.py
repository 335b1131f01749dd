"""The algebra on terms, in which different spellings of the same thing become equal.

`Factors` takes a product apart, and `Polynomial` multiplies out a product of sums. Both ignore
roundings.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from typing import Any

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import F32
from stablehlo_lowering.ir.graph import Type, Value, emit, full
from stablehlo_lowering.ir.patterns import named
from stablehlo_lowering.kernels.attention.axes import FLOATS

_GATED = named("gate").select(named("kept"), 0)


def number_of(term: Value) -> float | None:
    return None if (known := ops.splat_value(term)) is None else float(known)


def is_moderate(scale: float) -> bool:
    """Whether a constant factor may be applied earlier or later than the program applies it."""
    return 1e-6 < abs(scale) < 1e6


def unrounded(term: Value) -> Value:
    while (made := term.made_by("convert")) and {term.dtype, made.operands[0].dtype} <= {*FLOATS}:
        term = made.operands[0]
    return term


def ancestors(*terms: Value) -> dict[Value, None]:
    """The terms and all that they are made from, each after its operands."""
    found: dict[Value, None] = {}

    def visit(x: Value) -> None:
        if x not in found:
            for operand in x.op.operands if x.op else ():
                visit(operand)
            found[x] = None

    for term in terms:
        visit(term)
    return found


@dataclass
class Factors:
    """A term as `scale` times the `factors` where all `gates` hold, and as 0 elsewhere."""

    scale: float = 1.0
    factors: list[Value] = field(default_factory=list)
    gates: list[Value] = field(default_factory=list)

    @staticmethod
    def of(term: Value, *, inner_gates: bool = False) -> Factors:
        """A gate on one factor differs from one on the product, where another factor is NaN."""
        found = Factors()
        found._include(term)
        while inner_gates or len(found.factors) == 1:
            if (gated := next(filter(None, map(_GATED.match, found.factors)), None)) is None:
                break
            found.factors.remove(gated["whole"])
            found.gates.append(gated["gate"])
            found._include(gated["kept"])
        return found

    def _include(self, term: Value) -> None:
        x = unrounded(term)
        made = x.made_by("negate", "multiply", "divide") if x.dtype in FLOATS else None
        if (number := number_of(x)) and is_moderate(self.scale * number):
            self.scale *= number
        elif made is None or (made.name == "divide" and not _is_plain_divisor(made.operands[1])):
            self.factors.append(x)
        elif made.name == "divide":
            self._include_reciprocal(made.operands[1])
            self._include(made.operands[0])
        else:
            self.scale *= -1 if made.name == "negate" else 1
            for operand in reversed(made.operands):
                self._include(operand)

    def _include_reciprocal(self, x: Value) -> None:
        if (number := number_of(x)) and is_moderate(self.scale / number):
            self.scale /= number
        else:
            self.factors.append(_in_float32("divide", full((), 1, F32), x))

    def take(self, is_wanted: Callable[[Value], object]) -> list[Value]:
        taken = list(filter(is_wanted, self.factors))
        self.factors = [x for x in self.factors if x not in taken]
        return taken

    def emit(self, ranks: dict[Value, int]) -> Value:
        """The term without its scale. Equal factors give one term, as `ranks` keeps their order."""
        factors, gates = (
            sorted(xs, key=lambda x: ranks.setdefault(x, len(ranks)))
            for xs in (self.factors, dict.fromkeys(self.gates))
        )
        multiply = functools.partial(_in_float32, "multiply")
        term = functools.reduce(multiply, factors or [full((), 1, F32)])
        return ops.select(functools.reduce(operator.and_, gates), term, 0) if gates else term


def _is_plain_divisor(term: Value) -> bool:
    """Whether it is a number or a leaf. A quotient by anything else stays one factor."""
    return term.op is None or number_of(term) is not None


def _in_float32(name: str, *operands: Value) -> Value:
    return emit(name, operands, Type((), F32))


class Powers(dict[Any, int]):
    """A product of unknowns, each to a power that may be negative, but is not 0."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def __mul__(self, other: Powers) -> Powers:
        powers = ((x, self.get(x, 0) + other.get(x, 0)) for x in self | other)
        return Powers((x, power) for x, power in powers if power)

    def __truediv__(self, other: Powers) -> Powers:
        return self * Powers((x, -power) for x, power in other.items())

    def only(self, is_wanted: Callable[[Any], bool]) -> Powers:
        return Powers((x, power) for x, power in self.items() if is_wanted(x))


class Polynomial(dict[Powers, float]):
    """A sum of products of unknowns, each with a coefficient that is not 0."""

    @staticmethod
    def sum(products: Iterable[tuple[Powers, float]]) -> Polynomial:
        totals: dict[Powers, float] = {}
        for powers, coefficient in products:
            totals[powers] = totals.get(powers, 0) + coefficient
        return Polynomial((powers, total) for powers, total in totals.items() if total)

    @staticmethod
    def number(value: float) -> Polynomial:
        return Polynomial.sum([(Powers(), value)])

    @staticmethod
    def unknown(name: Hashable, power: int = 1) -> Polynomial:
        return Polynomial({Powers({name: power}): 1})

    @property
    def unknowns(self) -> list[Any]:
        return [x for powers in self for x in powers]

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.sum([*self.items(), *other.items()])

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial.sum((a * b, x * y) for a, x in self.items() for b, y in other.items())

    def changed(self, change: Callable[[Powers], Powers]) -> Polynomial:
        return Polynomial.sum((change(powers), x) for powers, x in self.items())
