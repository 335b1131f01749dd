"""Makes 0 larger than -0 in maxima and minima, wherever the program could tell.

The vector unit gives either zero. But the extreme of floats has the sign of the same extreme of
their bits, read as integers. That takes more work, so it is left out where the zero only goes into
such things as an exponential or a product of matrices, as in a softmax or after a ReLU.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from stablehlo_lowering.ir import constants, dtypes, ops
from stablehlo_lowering.ir.dtypes import F32, I32
from stablehlo_lowering.ir.graph import Graph, Op, Type, Value, replay, transform

_EXTREMES = ("maximum", "minimum", "clamp")
_COMBINING = ("stablehlo.reduce", "stablehlo.reduce_window", "stablehlo.scatter")
# These give the same for both zeros.
_BLIND = {
    *("abs", "cosine", "exp2", "exponential", "is_finite", "log", "log2", "logistic"),
    *("stablehlo.convolution", "stablehlo.dot_general"),
}
# With these, the sign of a zero changes at most the sign of a zero.
_PASSING = {
    *("add", "convert", "multiply", "negate", "select", "sqrt", "subtract", "tanh", *_EXTREMES),
    *("reshape", "view", "lookup", "update", "join", "stablehlo.pad", "stablehlo.gather"),
    *("stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"),
}
# Likewise, from each operand to its own result.
_PASSING_EACH = {
    *("stablehlo.all_gather", "stablehlo.all_reduce", "stablehlo.all_to_all"),
    *("stablehlo.collective_permute", "stablehlo.reduce_scatter", "stablehlo.optimization_barrier"),
}
# How many parameters of a loop's regions come before those for its operands.
_NUMBERS_BEFORE_OPERANDS = {"while": 0, "repeat": 1}


def order_zeros(graph: Graph) -> Graph:
    """Rewrites the extremes whose zeros can be told apart. The graph is not yet legalized."""
    extremes = [op for op in graph.walk() if _may_choose_between_zeros(op)]
    seen = _seen_signs(graph) if extremes else set()
    chosen = {op for op in extremes if op.result in seen}

    def change(op: Op, operands: list[Value]) -> Sequence[Value]:
        if op in chosen:
            return [_with_ordered_zeros(op, operands)]
        return replay(op, operands, regions=[transform(x, change) for x in op.regions])

    return transform(graph, change) if chosen else graph


def _kind(op: Op) -> str | None:
    return ops.reduction_kind(op.regions[0]) if op.name in _COMBINING else op.name


def _known(x: Value) -> Any:
    """The real number in every element, if that is known."""
    return constants.evaluate(x, is_exact=False)


def _is_not_zero(x: Value) -> bool:
    return bool(_known(x))


def _is_never_minus_zero(x: Value) -> bool:
    if op := x.made_by("log_plus_one"):
        return _is_never_minus_zero(op.operands[0])
    return _is_not_zero(x) or x.made_by("abs", "exponential", "log") is not None


def _may_choose_between_zeros(op: Op) -> bool:
    """The software that computes float64 orders them by itself."""
    if _kind(op) not in _EXTREMES or not dtypes.is_float(op.result.dtype):
        return False
    candidates = sum(not _is_not_zero(x) for x in op.operands)
    return op.result.dtype != dtypes.F64 and (op.name in _COMBINING or candidates > 1)


def _with_ordered_zeros(op: Op, operands: Sequence[Value]) -> Value:
    (extreme,), (shape, dtype) = replay(op, operands), op.result.type
    zeros = [x for x in map(_known, operands) if x == 0 and not np.signbit(float(x))]
    if op.name == "maximum" and zeros:
        return ops.apply("abs", extreme)
    bits = [
        ops.bitcast(ops.convert(x, F32), I32) if dtypes.is_float(x.dtype) else x for x in operands
    ]
    kind = str(_kind(op))
    regions = [ops.scalar_function(lambda a, b: [ops.apply(kind, a, b)], [I32] * 2)]
    (signed,) = replay(op, bits, [Type(shape, I32)], regions if op.regions else ())
    zero = ops.convert(ops.bitcast(signed & dtypes.lowest(I32), F32), dtype)
    return ops.select(extreme.eq(0), zero, extreme)


def _seen_signs(graph: Graph) -> set[Value]:
    """The values in which the sign of a zero may change the program's results."""
    sources: dict[Value | None, list[Value]] = defaultdict(list, {None: [*graph.results]})
    for op in graph.walk():
        for shown_by, value in _ways_to_show(op):
            sources[shown_by].append(value)
    seen, pending = set(), sources[None]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            pending += sources[value]
    return seen


def _ways_to_show(op: Op) -> Iterator[tuple[Value | None, Value]]:
    """Pairs in which the second's sign is seen if the first's is, or always if that is None."""
    if op.name == "case" or op.name in _NUMBERS_BEFORE_OPERANDS:
        yield from _through_control(op)
    elif op.name in _PASSING_EACH:
        yield from zip(op.results, op.operands, strict=True)
    elif op.name == "divide":
        yield from ((op.result, op.operands[0]), (None, op.operands[1]))
    elif _tells_zeros(op):
        passes = op.name in _PASSING or (op.name in _COMBINING and _kind(op) in _PASSING)
        yield from ((op.result if passes else None, x) for x in op.operands)
        own = (region for region in op.regions if not ops.reduction_kind(region))
        yield from ((None, x) for region in own for x in region.results)


def _tells_zeros(op: Op) -> bool:
    if op.name == "compare":
        return bool(op["total_order"])
    if op.name == "convert":
        return dtypes.is_float(op.result.dtype) or dtypes.is_complex(op.result.dtype)
    if op.name == "add":
        is_whole = dtypes.is_integer(op.result.dtype)
        return is_whole or not any(map(_is_never_minus_zero, op.operands))
    if op.name == "stablehlo.select_and_scatter":  # A pooling's gradient is a sum from 0.
        select, scatter = op.regions
        return any(map(_tells_zeros, select.ops)) or ops.reduction_kind(scatter) != "add"
    is_sum = op.name == "stablehlo.reduce" and _kind(op) == "add"  # It starts from 0.
    return not (is_sum or op.name in _BLIND)


def _through_control(op: Op) -> Iterator[tuple[Value, Value]]:
    for region in op.regions:
        yield from zip(region.parameters[::-1], op.operands[::-1], strict=False)
    for region in op.regions if op.name == "case" else op.regions[-1:]:
        yield from zip(op.results, region.results, strict=True)
    if op.name != "case":  # A carry comes from its operand, or from the trip before.
        yield from zip(op.results, op.operands, strict=False)
        for region in op.regions:
            carries = region.parameters[_NUMBERS_BEFORE_OPERANDS[op.name] :]
            yield from zip(carries, op.regions[-1].results, strict=False)
