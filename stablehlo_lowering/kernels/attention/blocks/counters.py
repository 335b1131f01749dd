"""Keeps dropout's random bits on the vector unit when they are drawn block by block.

JAX numbers the bits with 64-bit integers, for which the chip has no vector instructions, and then
takes their two halves. Along the keys they count in ones, so only the first in each row needs 64.
"""

from __future__ import annotations

from typing import NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.affine import Integers
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.patterns import either, made_by, named
from stablehlo_lowering.kernels.attention.axes import Label, Labelled

_COUNTER = named("counter").where(lambda x: x.dtype == dtypes.U64)
_HIGH = made_by("shift_right_logical", _COUNTER, 32).named("high")
_HALF = made_by("convert", either(_HIGH, _COUNTER)).where(lambda x: x.dtype == dtypes.U32)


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
    if not (found := _HALF.match(x.value)) or (axis := x.axis_of(key)) is None:
        return None
    form = Integers().wrapping(found["counter"])
    counts_keys = form is not None and form.steps.get(axis) == 1
    return Half(Labelled(found["counter"], x.axes), "high" in found) if counts_keys else None
