"""Sorts all that a region reduces its scores to into as few sweeps as their order allows.

Arithmetic on rows stays in the graph, between the sweeps. Nothing here needs to know which form of
attention, or which derivative, it has before it. Three rewrites bring the usual ones down to one
sweep forward and two backward:

- Factors that are constant along the swept axis, such as 1 / sum(E), are applied afterwards, if
  what is left has an E, which is at most 1, and is not rounded to float16.
- sum(X * (A B')) in a row is the inner product of A and X B, if the forward pass has made that.
- Sums that are proportional to E = exp(logits - max) run in the sweep that finds the maximum.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from stablehlo_lowering.ir.dtypes import F16, F32, DType
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.patterns import made_by, named
from stablehlo_lowering.kernels.attention.algebra import Factors, ancestors
from stablehlo_lowering.kernels.attention.axes import FLOATS, Labelled, source
from stablehlo_lowering.kernels.attention.masks import Mask
from stablehlo_lowering.kernels.attention.precision import factor_dtype
from stablehlo_lowering.kernels.attention.regions import UnknownFormError
from stablehlo_lowering.kernels.attention.sweeps.lowering import Input
from stablehlo_lowering.kernels.attention.terms import InnerProduct, Reduction, Terms

_MOST_MATRICES = 2  # In one sweep, whose sums must fit the cube's accumulator.
_RECIPROCAL = made_by("divide", 1, named("divisor"))


class Total(NamedTuple):
    """One result of a sweep: a reduction, and the type in which the cube multiplies its term."""

    reduction: Reduction
    dtype: DType = F32


@dataclass(frozen=True)
class Result:
    """`array` is `scale` times the total and the `factors`, reduced over the axes that it lacks.

    Where the `gate` shows nothing along the swept axis, it is 0 whatever the factors are.
    """

    array: Labelled
    total: Total
    scale: float = 1.0
    factors: tuple[Input, ...] = ()
    gate: Mask = Mask()  # noqa: RUF009


class Group(NamedTuple):
    """One sweep. If it is online, `shift` is the array that stands for its first total."""

    totals: tuple[Total, ...]
    shift: Labelled | None


def read_results(terms: Terms) -> list[Result]:
    region = terms.region
    if any(region.spans(source(x)) for x in region.escapes):
        raise UnknownFormError("its weights, or the gradient of its bias, are used elsewhere")
    rewriter = _Rewriter(terms)
    return [rewriter.result(x, reduction) for x, reduction in terms.reductions.items()]


class _Rewriter:
    def __init__(self, terms: Terms) -> None:
        self._terms, self._region = terms, terms.region
        self._ranks: dict[Value, int] = {}
        # The products so far, with the scale within each, by their factors and their matrix.
        self._products: dict[tuple[Value, Labelled], tuple[Total, float]] = {}

    def result(self, x: Labelled, reduction: Reduction) -> Result:
        if x.value.dtype not in FLOATS:
            raise UnknownFormError(f"it reduces its scores to {x.value.dtype}")
        if reduction.by == "maximum":
            return Result(x, Total(reduction))
        if reduction.by == "add":
            return self._as_inner_product(x, reduction) or self._sum(x, reduction, F32)
        if isinstance(reduction.by, str):
            raise UnknownFormError("it reduces its scores to other than sums and maxima")
        if reduction.kept in reduction.by.labels or not x.is_matrix:
            raise UnknownFormError("its heads are not vectors")
        result = self._sum(x, reduction, factor_dtype(x, self._terms))
        parts = Factors.of(result.total.reduction.term, inner_gates=True)
        self._products[parts.emit(self._ranks), reduction.by] = result.total, parts.scale
        return result

    def _sum(self, x: Labelled, reduction: Reduction, dtype: DType) -> Result:
        if dtype == F16:  # It has no range to spare, so it takes just what the program rounds.
            return Result(x, Total(reduction, dtype))
        parts = Factors.of(reduction.term)
        gate, factors = self._terms.mask_of(*parts.gates), []
        if gate is not None and any(map(self._is_bounded_exponential, parts.factors)):
            factors = self._take_constant(parts, reduction)
        total = Total(reduction._replace(term=parts.emit(self._ranks)), dtype)
        return Result(x, total, parts.scale, tuple(factors), gate if gate and factors else Mask())

    def _as_inner_product(self, x: Labelled, reduction: Reduction) -> Result | None:
        parts, leaves = Factors.of(reduction.term, inner_gates=True), self._terms.leaves
        products = parts.take(lambda y: isinstance(leaves.get(y), InnerProduct))
        if len(products) != 1 or Factors.of(reduction.term).gates:
            return None
        product, factors = leaves[products[0]], self._take_constant(parts, reduction)
        assert isinstance(product, InnerProduct)
        beside, by = product[:2] if reduction.kept == self._region.query else product[1::-1]
        if (found := self._products.get((parts.emit(self._ranks), by))) is None:
            return None
        return Result(x, found[0], parts.scale / found[1], (*factors, Input(beside)))

    def _take_constant(self, parts: Factors, reduction: Reduction) -> list[Input]:
        """Takes the arrays, and the reciprocals of arrays, that lack the swept axis."""
        swept, constants = self._region.across(reduction.kept), {}
        for x in parts.factors:
            reciprocal = _RECIPROCAL.match(x)
            array = self._terms.leaves.get(reciprocal["divisor"] if reciprocal else x)
            if isinstance(array, Labelled) and swept not in array.labels:
                constants[x] = Input(array, is_inverted=bool(reciprocal))
        return [constants[x] for x in parts.take(constants.get)]

    def _is_bounded_exponential(self, term: Value) -> bool:
        """Whether it is exp(logits - max(logits)), or 0 in places."""
        first, *others = Factors.of(term).factors or [term]
        shifted = self._terms.shifted(first)
        return not others and shifted is not None and shifted.maximum is not None


def grouped(results: list[Result], terms: Terms, stages: Mapping[Value, int]) -> dict[Total, Group]:
    """Totals share a sweep if as many others come before them, in the region and outside."""
    stage: dict[Total, int] = {}
    for first in sorted(results, key=lambda x: stages[x.array.value]):
        stage.setdefault(first.total, stages[first.array.value])
    by_value = {x.array.value: x for x in results}
    depths: dict[Value, int] = defaultdict(int)  # How many sweeps a member waits for.
    places: dict[Total, tuple[float, Total | None]] = {}
    shifts: dict[Total | None, Labelled] = {}

    def depth_of(term: Value, without: Labelled | None = None) -> int:
        leaves = (terms.leaves.get(x) for x in ancestors(term))
        arrays = (x for x in leaves if isinstance(x, Labelled) and x != without)
        return max((depths[x.value] for x in arrays), default=0)

    def place(x: Total) -> tuple[float, Total | None]:
        kept, term, by = x.reduction
        if kept == terms.region.key:  # Nothing in the region waits for these.
            return math.inf, None
        if by == "maximum":
            return depth_of(term), x
        for peak, shift in _peaks(term, terms):
            depth = places[peak][0]
            if stage[peak] == stage[x] and depth_of(term, shift) <= depth:
                if shifts.setdefault(peak, shift) == shift:
                    return depth, peak
        return depth_of(term), None

    for op in terms.region.operands:
        depths[op.result] = max(depths[x] for x in op.operands) if op.operands else 0
        if result := by_value.get(op.result):
            depth, _ = places.setdefault(result.total, place(result.total))
            waits = [depths[x.value] for factor in result.factors for x in factor.arrays]
            depths[op.result] = max([0 if depth == math.inf else int(depth) + 1, *waits])

    members = defaultdict(list)
    for x, (depth, peak) in places.items():
        members[stage[x], depth, peak if peak in shifts else None].append(x)
    groups: dict[Total, Group] = {}
    for (_, _, peak), totals in members.items():
        rows = [x for x in totals if isinstance(x.reduction.by, str)]
        matrices = [x for x in totals if x not in rows]
        for i in range(0, len(matrices) or 1, _MOST_MATRICES):
            together = rows if i == 0 else [peak] if peak else []
            group = Group((*together, *matrices[i : i + _MOST_MATRICES]), shifts.get(peak))
            groups = dict.fromkeys(group.totals, group) | groups
    return groups


def _peaks(term: Value, terms: Terms) -> list[tuple[Total, Labelled]]:
    """The maximum and the array for it, if `term` is proportional to exp(logits - max(logits))."""
    found, parts = [], Factors.of(term)
    ungated = replace(parts, gates=[])
    for x in ancestors(term) if terms.mask_of(*parts.gates) else ():
        shifted = terms.shifted(x)
        if shifted and shifted.maximum and terms.region.is_row(shifted.maximum):
            peak = terms.reductions[shifted.maximum]
            if peak.term is shifted.logits and _is_proportional(ungated, x, shifted.shift):
                found.append((Total(peak), terms.arrays[shifted.shift]))
    return found


def _is_proportional(parts: Factors, exponential: Value, shift: Value) -> bool:
    """Whether they make `exponential` times something that does not depend on its `shift`."""
    users = [x for x in parts.factors if shift in ancestors(x)]
    if parts.gates or len(users) != 1:
        return False
    if op := users[0].made_by("add", "subtract"):
        return all(_is_proportional(Factors.of(x), exponential, shift) for x in op.operands)
    if (op := users[0].made_by("divide")) and shift not in ancestors(op.operands[1]):
        return _is_proportional(Factors.of(op.operands[0]), exponential, shift)
    return users[0] is exponential
