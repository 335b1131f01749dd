"""Finds the positions of a mask's set elements directly, where a program counts its way to them.

JAX spells `nonzero`, and so `where`, `argwhere` and `unique` with a size, as
`cumsum(bincount(cumsum(mask)))`. That is a scalar update for every element of the mask.
"""

from __future__ import annotations

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import BOOL, I32
from stablehlo_lowering.ir.graph import Op, Value
from stablehlo_lowering.ir.indexing import Indexing
from stablehlo_lowering.ir.patterns import ANY, either, made_by, named
from stablehlo_lowering.ir.windows import Window, windows_of
from stablehlo_lowering.kernels.compact import set_positions
from stablehlo_lowering.target import Target

_X, _WIDE = named("x"), (I32, dtypes.I64)
# What JAX does to an index. None of it changes one that is not negative.
_HARMLESS = either(
    made_by("reshape", _X),
    made_by("maximum", _X, 0),
    (_X < 0).select(ANY, _X),
    made_by("convert", _X).where(lambda x: x.dtype in _WIDE),
)


def replace(target: Target, op: Op) -> Value | None:
    mask = mask_of(op)
    return None if mask is None else set_positions(mask, op.result.type, target)


def mask_of(op: Op) -> Value | None:
    """The mask, if `op` is the whole idiom along the last axis."""
    histogram = _summed(op)
    scatter = histogram.made_by("stablehlo.scatter") if histogram else None
    if scatter is None or not _counts_indices(scatter):
        return None
    indices = scatter.operands[1]
    while found := _HARMLESS.match(indices):
        indices = found["x"]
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
    if not x.rank or x.dtype not in _WIDE or ops.splat_value(init) != 0:
        return None
    running = Window(x.shape[-1], low=x.shape[-1] - 1)
    return x if windows_of(op) == [*[Window()] * (x.rank - 1), running] else None


def _counts_indices(scatter: Op) -> bool:
    """Whether it makes a histogram of each row of its indices."""
    if ops.reduction_kind(scatter.regions[0]) != "add":
        return False
    zeros, _, ones = scatter.operands
    last, batching = (zeros.rank - 1,), tuple((axis, axis) for axis in range(zeros.rank - 1))
    is_by_row = scatter["indexing"] == Indexing((), last, last, zeros.rank, batching)
    counts = (ops.splat_value(zeros), ops.splat_value(ones)) == (0, 1)
    return is_by_row and ones.rank == zeros.rank and counts
