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

import functools
import math
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stablehlo_lowering.ir.dtypes import F16, F32, DType
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.attention.axes import (
    DOT,
    OTHER,
    REDUCE,
    Label,
    Labelled,
    operands_of,
    reduction_of,
    source,
)
from stablehlo_lowering.kernels.attention.factoring import (
    Factors,
    ancestors,
    is_proportional,
    ungated,
)
from stablehlo_lowering.kernels.attention.logits import FLOATS, UnknownFormError
from stablehlo_lowering.kernels.attention.masks import Mask, as_number
from stablehlo_lowering.kernels.attention.precision import factor_dtype
from stablehlo_lowering.kernels.attention.regions import Region, Users
from stablehlo_lowering.kernels.attention.terms import (
    Array,
    ProductLeaf,
    Scaled,
    TermReader,
    matrix,
)

_MOST_MATRICES = 2  # In one sweep, whose sums must fit the cube's accumulator.


class Reduction(NamedTuple):
    """Of a term along the axis that is not `kept`: "add", "maximum", or a product with a matrix."""

    kept: Label
    term: Value
    by: str | Labelled
    dtype: DType = F32  # In which it is multiplied.


@dataclass(frozen=True)
class Result:
    """`array` is `scale` times its reduction and `factors`, over whichever axes it lacks.

    Where the `gate` shows nothing along the swept axis, it is 0 whatever the factors are.
    """

    array: Labelled
    reduction: Reduction
    kind: str
    scale: float = 1.0
    factors: tuple[Array, ...] = ()
    gate: Mask = Mask()  # noqa: RUF009


class Group(NamedTuple):
    """One sweep. If it is online, `shift` is the leaf that stands for its first reduction."""

    reductions: tuple[Reduction, ...]
    shift: Value | None


def read_results(region: Region, users: Users, reader: TermReader) -> list[Result]:
    members = [Labelled(*x) for x in region.members.items()]
    if not all(set(x.labels) <= set(reader.labels) for x in members if region.key in x.labels):
        raise UnknownFormError("its scores are split or repeated along other axes")
    if any(reader.spans_scores(source(x)) for x in region.escapes):
        raise UnknownFormError("its weights, or the gradient of its bias, are used elsewhere")
    if any(x.name == REDUCE and reader.spans_scores(x) for x in map(source, members)):
        raise UnknownFormError("its bias has a gradient")
    ends, results = {x.value: x for x in region.ends}, []
    sorter = _Sorter(region, users, reader)
    for op, operands in region.operands.items():
        x = ends.get(op.result) or Labelled(op.result, region.members[op.result])
        if op.name in (DOT, REDUCE) and not reader.spans_scores(x):
            if any(map(reader.spans_scores, operands)):
                results.append(sorter.result(x, operands))
    return results


class _Sorter:
    def __init__(self, region: Region, users: Users, reader: TermReader) -> None:
        self._region, self._users, self._reader = region, users, reader
        self._ranks: dict[Value, int] = {}
        self._products: dict[tuple[Value, Labelled], Reduction] = {}  # By `_likeness`, and matrix.

    def result(self, x: Labelled, operands: list[Labelled]) -> Result:
        region, reader = self._region, self._reader
        scores, other = sorted(operands, key=lambda y: not reader.spans_scores(y))
        kind = "add" if x.name == DOT else reduction_of(x.op)
        if set(scores.labels) != set(region.scores.labels) or x.value.dtype not in FLOATS:
            raise UnknownFormError("its scores are split or repeated along other axes")
        kept, swept = (
            (region.key, region.query) if region.key in x.labels else (region.query, region.key)
        )
        if kind == "maximum":
            return Result(x, Reduction(kept, reader.exact(scores), kind), kind)
        if kind != "add":
            raise UnknownFormError("it reduces its scores to other than sums and maxima")
        if x.name != DOT:
            term = reader.read(scores)
            return self._as_inner_product(x, term, kept, swept) or self._sum(x, term, kept, swept)

        by = matrix(other, region)
        if swept not in by.labels or sum(label.axis == OTHER for label in x.labels) != 1:
            raise UnknownFormError("its heads are not vectors")
        dtype = factor_dtype(x, region, self._users)
        result = self._sum(x, reader.read(scores), kept, swept, by, dtype)
        self._products[self._likeness(result.reduction.term), by] = result.reduction
        return result

    def _sum(
        self,
        x: Labelled,
        term: Scaled,
        kept: Label,
        swept: Label,
        by: str | Labelled = "add",
        dtype: DType = F32,
    ) -> Result:
        if dtype == F16:  # It has no range to spare, so it takes just what the program rounds.
            return Result(x, Reduction(kept, term.emit(), by, dtype), "add")
        parts = Factors.of(term.value)
        gate, factors = gate_of(parts.gates, self._reader), []
        if gate is not None and any(map(self._is_bounded_exponential, parts.factors)):
            factors = self._take_constant(parts, swept)
        reduction = Reduction(kept, parts.emit(self._ranks), by, dtype)
        gate = gate if gate is not None and factors else Mask()
        return Result(x, reduction, "add", term.scale, tuple(factors), gate)

    def _as_inner_product(
        self, x: Labelled, term: Scaled, kept: Label, swept: Label
    ) -> Result | None:
        parts, leaves = Factors.of(term.value, inner_gates=True), self._reader.leaves
        products = parts.take(lambda y: isinstance(leaves.get(_stored(y)), ProductLeaf))
        if len(products) != 1 or ungated(term.value)[0]:
            return None
        product, factors = leaves[_stored(products[0])], self._take_constant(parts, swept)
        assert isinstance(product, ProductLeaf)
        beside, by = product if kept == self._region.query else product[::-1]
        if (reduction := self._products.get((parts.emit(self._ranks), by))) is None:
            return None
        return Result(x, reduction, "add", term.scale, (*factors, Array(beside)))

    def _likeness(self, term: Value) -> Value:
        return Factors.of(term, inner_gates=True).emit(self._ranks)

    def _take_constant(self, parts: Factors, swept: Label) -> list[Array]:
        leaves = self._reader.leaves
        taken = parts.take(
            lambda x: isinstance(leaf := leaves.get(x), Array) and swept not in leaf.array.labels
        )
        return [leaf for x in taken if isinstance(leaf := leaves[x], Array)]

    def _is_bounded_exponential(self, term: Value) -> bool:
        """Whether it is exp(logits - max(logits)), or 0 in places."""
        shifted = _shifted(ungated(term)[1], self._reader)
        if shifted is None or shifted.peak.name != REDUCE:
            return False
        operands = self._region.operands.get(shifted.peak.op)
        is_maximum = operands is not None and reduction_of(shifted.peak.op) == "maximum"
        return bool(operands and is_maximum and self._reader.exact(operands[0]) is shifted.logits)


def gate_of(gates: Sequence[Value], reader: TermReader) -> Mask | None:
    """The mask that they make together, unless it depends on the scores."""
    if not all(x in reader.gates for x in gates):
        return None
    return functools.reduce(operator.and_, (reader.gates[x] for x in gates), Mask())


class _Shifted(NamedTuple):
    """The parts of exp(logits - shift), where the shift is a leaf that stands for `peak`."""

    logits: Value
    shift: Value
    peak: Labelled


def _shifted(term: Value, reader: TermReader) -> _Shifted | None:
    if (op := term.made_by("exponential")) and (difference := op.operands[0].made_by("subtract")):
        logits, shift = difference.operands
        if isinstance(leaf := reader.leaves.get(shift), Array) and not leaf.is_inverted:
            return _Shifted(logits, shift, _unguarded(leaf.array))
    return None


def _stored(term: Value) -> Value:
    return op.operands[0] if (op := term.made_by("convert")) else term


def grouped(
    results: list[Result], region: Region, reader: TermReader, stages: Mapping[Value, int]
) -> dict[Reduction, Group]:
    """Reductions share a sweep if as many others come before them, in the region and outside."""
    stage: dict[Reduction, int] = {}
    for first in sorted(results, key=lambda x: stages[x.array.value]):
        stage.setdefault(first.reduction, stages[first.array.value])
    by_value = {x.array.value: x for x in results}
    depths: dict[Value, int] = defaultdict(int)  # How many sweeps a member waits for.
    places: dict[Reduction, tuple[float, Reduction | None]] = {}
    shifts: dict[Reduction | None, Value] = {}

    def depth_of(term: Value, without: Value | None = None) -> int:
        leaves = (reader.leaves.get(x) for x in ancestors(term) if x is not without)
        return max((depths[x.array.value] for x in leaves if isinstance(x, Array)), default=0)

    def place(x: Reduction) -> tuple[float, Reduction | None]:
        if x.kept == region.key:  # Nothing in the region waits for these.
            return math.inf, None
        if x.by == "maximum":
            return depth_of(x.term), x
        for peak, shift in _peaks(x.term, reader, by_value):
            depth = places[peak][0]
            if stage[peak] == stage[x] and depth_of(x.term, shift) <= depth:
                if shifts.setdefault(peak, shift) is shift:
                    return depth, peak
        return depth_of(x.term), None

    for op in region.operands:
        depths[op.result] = max(depths[x] for x in op.operands) if op.operands else 0
        if result := by_value.get(op.result):
            depth, _ = places.setdefault(result.reduction, place(result.reduction))
            waits = [depths[x.array.value] for x in result.factors]
            depths[op.result] = max([0 if depth == math.inf else int(depth) + 1, *waits])

    members = defaultdict(list)
    for x, (depth, peak) in places.items():
        members[stage[x], depth, peak if peak in shifts else None].append(x)
    groups: dict[Reduction, Group] = {}
    for (_, _, peak), reductions in members.items():
        rows = [x for x in reductions if isinstance(x.by, str)]
        matrices = [x for x in reductions if x not in rows]
        for i in range(0, len(matrices) or 1, _MOST_MATRICES):
            together = rows if i == 0 else [peak] if peak else []
            group = Group((*together, *matrices[i : i + _MOST_MATRICES]), shifts.get(peak))
            groups = dict.fromkeys(group.reductions, group) | groups
    return groups


def _peaks(
    term: Value, reader: TermReader, results: Mapping[Value, Result]
) -> list[tuple[Reduction, Value]]:
    """The maximum and its leaf, if `term` is proportional to exp(logits - max(logits))."""
    found, (gates, inner) = [], ungated(term)
    for x in ancestors(inner) if gate_of(gates, reader) is not None else ():
        if (shifted := _shifted(x, reader)) and (peak := results.get(shifted.peak.value)):
            is_own = peak.reduction[1:3] == (shifted.logits, "maximum")
            is_by_rows = len(shifted.peak.labels) + 1 == len(reader.labels)
            if is_own and is_by_rows and peak.array == shifted.peak:
                if is_proportional(inner, x, shifted.shift):
                    found.append((peak.reduction, shifted.shift))
    return found


def _unguarded(x: Labelled) -> Labelled:
    """Looks through the maximum with minus infinity that JAX takes of a row's maximum."""
    x = source(x, widenings=True)
    if x.name == "maximum":
        rest = [y for y in operands_of(x) or [] if as_number(y) != -math.inf]
        return _unguarded(rest[0]) if len(rest) == 1 else x
    return x
