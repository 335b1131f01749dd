"""Finds the positions of a mask's set elements directly, where a program counts its way to them.

JAX spells `nonzero`, and so `where`, `argwhere` and `unique` with a size, as
`cumsum(bincount(cumsum(mask)))`. That is a scalar update for every element of the mask.
"""

from __future__ import annotations

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import BOOL, I32
from stablehlo_lowering.ir.graph import Op, Value
from stablehlo_lowering.kernels.compact import set_positions
from stablehlo_lowering.passes.idioms.constants import changes_only_negatives, whole_number
from stablehlo_lowering.target import Target


def replace(target: Target, op: Op) -> Value | None:
    mask = mask_of(op)
    return None if mask is None else set_positions(mask, op.result.type, target)


def mask_of(op: Op) -> Value | None:
    """The mask, if `op` is the whole idiom along the last axis."""
    histogram = _summed(op)
    scatter = histogram.made_by("stablehlo.scatter") if histogram else None
    if scatter is None or not _counts_indices(scatter):
        return None
    indices = _unchanged_if_positive(scatter.operands[1])
    mask = _summed(indices.op) if indices.op else None
    if mask is None or not (conversion := mask.made_by("convert")):
        return None
    (mask,) = conversion.operands
    is_alike = mask.shape == scatter.operands[2].shape and 0 < mask.size <= dtypes.highest(I32)
    return mask if mask.dtype == BOOL and is_alike and op.result.size else None


def _summed(op: Op) -> Value | None:
    """The operand, if `op` gives its running sums along the last axis, in i32 or i64."""
    if op.name != "stablehlo.reduce_window" or ops.reduction_kind(op.regions[0]) != "add":
        return None
    x, init = op.operands
    if not x.rank or not _is_wide_integer(x) or whole_number(init) != 0:
        return None
    others, length = x.rank - 1, x.shape[-1]
    spacings = ("window_strides", "base_dilations", "window_dilations")
    is_running = (
        tuple(op["window_dimensions"]) == (1,) * others + (length,)
        and [*map(tuple, op.attrs.get("padding") or ())] == [(0, 0)] * others + [(length - 1, 0)]
        and all(n == 1 for name in spacings for n in op.attrs.get(name) or ())
    )
    return x if is_running else None


def _counts_indices(scatter: Op) -> bool:
    """Whether it makes a histogram of each row of its indices."""
    if ops.reduction_kind(scatter.regions[0]) != "add":
        return False
    (zeros, _, ones), numbers = scatter.operands, scatter["scatter_dimension_numbers"]
    batch, last = tuple(range(zeros.rank - 1)), (zeros.rank - 1,)
    expected = {
        "input_batching_dims": batch,
        "scatter_indices_batching_dims": batch,
        "inserted_window_dims": last,
        "scattered_dims_to_operand_dims": last,
        "index_vector_dim": zeros.rank,
    }
    is_by_row = all(numbers[name] == value for name, value in expected.items())
    return (
        is_by_row
        and ones.rank == zeros.rank
        and (whole_number(zeros), whole_number(ones)) == (0, 1)
    )


def _unchanged_if_positive(x: Value) -> Value:
    """Looks through what JAX does to an index, none of which changes one that is not negative."""
    while (op := x.op) is not None and op.operands:
        first, last = op.operands[0], op.operands[-1]
        if op.name == "stablehlo.broadcast_in_dim":
            is_same = x.shape == (*first.shape, 1)
            source = (
                first
                if is_same and op["broadcast_dimensions"] == tuple(range(first.rank))
                else None
            )
        elif op.name == "maximum":
            source = (
                last if whole_number(first) == 0 else first if whole_number(last) == 0 else None
            )
        elif op.name == "select":
            source = last if changes_only_negatives(op) else None
        else:
            source = first if op.name == "convert" and _is_wide_integer(x) else None
        if source is None:
            break
        x = source
    return x


def _is_wide_integer(x: Value) -> bool:
    return x.dtype in (I32, dtypes.I64)
