"""Keeps dropout's random bits on the vector unit when they are drawn block by block.

JAX numbers the bits with 64-bit integers, for which the chip has no vector instructions, and then
takes their two halves. Along the keys they count in ones, so only the first in each row needs 64.
"""

from __future__ import annotations

from typing import NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.attention.axes import IOTA, Label, Labelled, operands_of, source
from stablehlo_lowering.kernels.attention.masks import as_number

_DEPTH = 16


class Half(NamedTuple):
    """The high or the low 32 bits of `counter`."""

    counter: Labelled
    is_high: bool

    def emit(self, counters: Value, key_axis: int) -> Value:
        shape, axes = counters.shape, range(counters.rank)
        first = ops.slice_axis(counters, key_axis, 0, 1)
        low, high = (
            ops.broadcast(ops.convert(x, dtypes.U32), shape, axes) for x in (first, first >> 32)
        )
        counted = low + ops.iota(shape, key_axis, dtypes.U32)
        return high + ops.convert(counted < low, dtypes.U32) if self.is_high else counted


def as_half(x: Labelled, key: Label) -> Half | None:
    if x.name != "convert" or (x.op.operands[0].dtype, x.value.dtype) != (dtypes.U64, dtypes.U32):
        return None
    half = Half((operands_of(x) or [])[0], is_high=False)
    if half.counter.name == "shift_right_logical":
        counter, bits = operands_of(half.counter) or []
        half = Half(counter, is_high=True) if as_number(bits) == 32 else half
    return half if _slope(half.counter, key) == 1 else None


def _slope(x: Labelled, key: Label, depth: int = _DEPTH) -> float | None:
    """How much `x` grows from each key to the next, if that is constant."""
    x = source(x)
    along = x.axes[x.op["iota_dimension"]] if x.name == IOTA else x.labels
    if all(label.axis != key.axis for label in along):
        return 0
    if x.name == IOTA:
        return 1 if along == (key,) else None
    if x.name not in ("add", "multiply") or not depth:
        return None
    a, b = operands_of(x) or []
    slope_a, slope_b = (_slope(y, key, depth - 1) for y in (a, b))
    if slope_a is None or slope_b is None:
        return None
    if x.name == "add" or slope_a == slope_b == 0:
        return slope_a + slope_b
    factor = as_number(b if slope_a else a)
    return None if factor is None else factor * (slope_a + slope_b)
