"""The algebra on terms that lets several reductions share one sweep, or skip hidden tiles."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import F32
from stablehlo_lowering.ir.graph import Value, full, replay
from stablehlo_lowering.kernels.attention.terms import number_of


@dataclass
class Factors:
    """A term as the product of `factors` where all `gates` hold, and 0 elsewhere."""

    factors: list[Value] = field(default_factory=list)
    gates: list[Value] = field(default_factory=list)

    @staticmethod
    def of(term: Value, *, inner_gates: bool = False) -> Factors:
        """A gate on one factor differs from one on the product, where another factor is NaN."""
        gates, inner = ungated(term)
        found, waiting = Factors([], gates), [inner]
        while waiting:
            x = waiting.pop()
            gates, inner = ungated(x)
            if op := x.made_by("multiply"):
                waiting += op.operands
            elif gates and inner_gates:
                found.gates += gates
                waiting.append(inner)
            else:
                found.factors.append(x)
        return found

    def take(self, is_wanted: Callable[[Value], bool]) -> list[Value]:
        taken = list(filter(is_wanted, self.factors))
        self.factors = [x for x in self.factors if x not in taken]
        return taken

    def emit(self, ranks: dict[Value, int]) -> Value:
        """Equal factors give the same term, since `ranks` remembers their order."""
        factors, gates = (
            sorted(xs, key=lambda x: ranks.setdefault(x, len(ranks)))
            for xs in (self.factors, dict.fromkeys(self.gates))
        )
        term = functools.reduce(operator.mul, factors) if factors else full((), 1, F32)
        return ops.select(functools.reduce(operator.and_, gates), term, 0) if gates else term


def ungated(term: Value) -> tuple[list[Value], Value]:
    """The conditions of its last selects that give 0 otherwise, and what they select."""
    gates = []
    while (op := term.made_by("select")) and number_of(op.operands[2]) == 0:
        gates.append(op.operands[0])
        term = op.operands[1]
    return gates, term


def ancestors(*terms: Value) -> dict[Value, None]:
    """The terms and all that they are made from."""
    found = list(dict.fromkeys(terms))
    for x in found:
        found += (y for y in dict.fromkeys(x.op.operands if x.op else ()) if y not in found)
    return dict.fromkeys(found)


def is_proportional(term: Value, exponential: Value, shift: Value) -> bool:
    """Whether `term` is `exponential` times something that does not depend on its `shift`."""
    if term is exponential:
        return True
    if term.op is None:
        return False
    users = [x for x in term.op.operands if shift in ancestors(x)]
    others = [x for x in term.op.operands if x not in users]
    match term.op.name:
        case "multiply":
            fits = len(users) == 1
        case "divide":
            fits = others == [term.op.operands[1]]
        case "add" | "subtract":
            fits = not others
        case _:
            fits = False
    return fits and bool(users) and all(is_proportional(x, exponential, shift) for x in users)


def vanishing(
    exponentials: Collection[Value], logits: Collection[Value]
) -> Callable[[Value], bool]:
    """Tells which terms are 0 at a hidden key, where the exponentials are 0 and the logits low."""

    @functools.cache
    def vanishes(x: Value) -> bool:
        if x.op is None:
            return False
        if x in exponentials or number_of(x) == 0:
            return True
        first, *rest = operands = x.op.operands or (x,)
        match x.op.name:
            case "multiply" | "and":
                return any(map(vanishes, operands))
            case "divide" | "convert":
                return vanishes(first)
            case "add" | "subtract":
                return all(map(vanishes, operands))
            case "select":
                return vanishes(rest[1]) and (vanishes(first) or vanishes(rest[0]))
            case "compare":  # With the row's maximum, as its derivative has.
                return x.op["direction"] == "EQ" and first in logits and rest[0].op is None
        return False

    return vanishes


def copier(given: Mapping[Value, Value]) -> Callable[[Value], Value]:
    """Emits terms again from the `given` values, and drops masks that are then always true."""

    @functools.cache
    def copy(x: Value) -> Value:
        if x in given:
            return given[x]
        assert x.op is not None
        if x.op.name == "select" and number_of(copy(x.op.operands[0])) == 1:
            return copy(x.op.operands[1])
        operands = [*map(copy, x.op.operands)]
        neutral = {"and": 1, "add": 0, "multiply": 1}.get(x.op.name)
        if neutral is not None and neutral in (numbers := [*map(number_of, operands)]):
            return operands[1 - numbers.index(neutral)]
        return replay(x.op, operands)[0]

    return copy
