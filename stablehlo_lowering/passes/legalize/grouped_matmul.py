"""The two products of `ragged_dot`: the library's grouped matmul, or else a loop over the groups.

In both, `ends` holds the row at which each group ends. It never falls, nor passes the last row.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Rules, Type, Value
from stablehlo_lowering.program import LibraryCall, Output
from stablehlo_lowering.target import Target, current_target

RULES = Rules()

_MAX_GROUPS = 1024
_MAX_STORED_ROW = 65_535

# The values of the operator's arguments.
_ONE_RESULT = 3
_GROUPS_OF_ROWS, _GROUPS_OF_DEPTH = 0, 2
_RUNNING_TOTALS = 0
_NO_ACTIVATION = 0


@RULES.rule("@npu_grouped_rows")
def _grouped_rows(op: Op) -> Value:
    """Multiplies each group's rows of x [M, K] by its [K, N] weights. Other rows are undefined."""
    target = current_target()
    x, weights, ends = op.operands
    stored, swapped = _as_stored(weights)
    if _suits_library(target, x, stored, ends):
        return _call(_GROUPS_OF_ROWS, (x, stored, ends), (False, swapped), op.result.type)

    def fill_rows(group: Value, keep: Callable[[Value, Value | int], Value], out: Value) -> Value:
        own = ops.lookup(weights, weights.shape[1:], [(1, 1), (2, 1)], {0: (group, ends.size - 1)})
        return keep(ops.matmul(x, own, x.dtype), out)

    return _for_each_group(ends, op.result.type, fill_rows)


@RULES.rule("@npu_grouped_depth")
def _grouped_depth(op: Op) -> Value:
    """Multiplies each group's rows of x [M, K], transposed, by its rows of y [M, N]."""
    target = current_target()
    x, y, ends = op.operands
    if _suits_library(target, x, y, ends):
        return _call(_GROUPS_OF_DEPTH, op.operands, (True, False), op.result.type)

    def fill_matrix(group: Value, keep: Callable[[Value, Value | int], Value], out: Value) -> Value:
        product = ops.matmul(ops.transpose(keep(x, 0), (1, 0)), keep(y, 0), x.dtype)
        return ops.update(out, ops.reshape(product, (1, *product.shape)), [group, 0, 0])

    return _for_each_group(ends, op.result.type, fill_matrix)


def _as_stored(weights: Value) -> tuple[Value, bool]:
    """Undoes swaps of the last two axes, which the library reads for free."""
    view = weights.made_by("view")
    source = view.operands[0] if view else weights
    # Emitting an operation again finds its twin.
    if source is weights or source.rank != 3 or ops.swap_last_axes(source) is not weights:
        return weights, False
    stored, swapped = _as_stored(source)
    return stored, not swapped


def _suits_library(target: Target, lhs: Value, rhs: Value, ends: Value) -> bool:
    return (
        "grouped_matmul" not in target.disabled
        and ends.size <= _MAX_GROUPS
        and max(lhs.shape[-1], rhs.shape[-1]) <= _MAX_STORED_ROW
        # It tells a transposed view by its strides, which say nothing for a vector.
        and min(*lhs.shape, *rhs.shape[-2:]) > 1
    )


def _call(
    group_type: int, operands: Sequence[Value], swapped: tuple[bool, bool], result: Type
) -> Value:
    operands = *operands[:2], ops.convert(operands[2], dtypes.I64)
    lhs, rhs, ends = (
        ops.dense_tensor(ops.operand_address(i), x.type, swap)
        for i, (x, swap) in enumerate(zip(operands, (*swapped, False), strict=True))
    )
    out = Output(ops.dense_tensor(ops.result_address(0), result))
    # What is null serves a bias, quantisation, activations and tuning.
    inputs = (lhs,), (rhs,), *[None] * 6, ends, *[None] * 3
    options = _ONE_RESULT, group_type, _RUNNING_TOTALS, _NO_ACTIVATION, None
    step = LibraryCall("grouped matmul", "GroupedMatmulV5", (*inputs, *options, (out,), None, None))
    return ops.call_step(step, operands, [result])[0]


def _for_each_group(ends: Value, result: Type, update: Callable[..., Value]) -> Value:
    """Runs `out = update(group, keep, out)`, which takes a whole product for each group.

    `keep(x, other)` is `x` in the group's rows, and `other` elsewhere.
    """
    bounds = ops.pad(ends, 0, [1], [0])

    def body(group: Value, out: Value) -> list[Value]:
        start, end = (ops.lookup(bounds, (), [], {0: (i, ends.size)}) for i in (group, group + 1))

        def keep(x: Value, other: Value | int) -> Value:
            row = ops.iota(x.shape, 0)
            return ops.select((row >= start) & (row < end), x, other)

        return [update(group, keep, out)]

    return ops.repeat(ends.size, body, [ops.full(result.shape, 0, result.dtype)])[0]
