"""What sort and top-k work on: rows of integers that are in the order of the elements."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import F32, I32, I64, DType
from stablehlo_lowering.ir.errors import LimitError
from stablehlo_lowering.ir.graph import Value

_MAX_LENGTH = int(dtypes.highest(I32))  # The kernels hold positions in i32.


def as_rows(x: Value, axis: int) -> Value:
    length = x.shape[axis]
    if length > _MAX_LENGTH:
        raise LimitError(f"jax-npu sorts at most {_MAX_LENGTH} elements in a row, not {length}")
    order = [*range(axis), *range(axis + 1, x.rank), axis]
    return ops.reshape(ops.transpose(x, order), (x.size // length, length))


def from_rows(x: Value, shape: Sequence[int], axis: int) -> Value:
    """Undoes `as_rows` of an array of `shape`. The rows may have become shorter."""
    last = len(shape) - 1
    x = ops.reshape(x, (*shape[:axis], *shape[axis + 1 :], x.shape[1]))
    return ops.transpose(x, [*range(axis), last, *range(axis, last)])


def take(x: Value, positions: Value, axis: int) -> Value:
    """The elements at `positions`, which are laid out as `as_rows` gives."""
    positions = from_rows(positions, x.shape, axis)
    if is_iota(x, axis):
        return ops.convert(positions, x.dtype)
    steps = [None if a == axis else (a, 1) for a in range(x.rank)]
    return ops.lookup(x, positions.shape, steps, {axis: (positions, x.shape[axis] - 1)})


def is_iota(x: Value, axis: int) -> bool:
    # Emitting an operation again finds its twin.
    return dtypes.is_integer(x.dtype) and x is ops.iota(x.shape, axis, x.dtype)


def encode(x: Value) -> Value:
    """An i32 or i64 in the order of `x`, which for floats is the total order."""
    if x.dtype.itemsize < 4:
        x = ops.convert(x, F32 if dtypes.is_float(x.dtype) else I32)
    return _reordered(ops.bitcast(x, I64 if x.dtype.itemsize == 8 else I32), x.dtype)


def decode(key: Value, dtype: DType) -> Value:
    wide = dtype if dtype.itemsize >= 4 else F32 if dtypes.is_float(dtype) else I32
    return ops.convert(ops.bitcast(_reordered(key, wide), wide), dtype)


def _reordered(bits: Value, dtype: DType) -> Value:
    """Turns the bits of a `dtype` into a signed integer of the same order, and back."""
    if dtypes.is_float(dtype):
        # `bits < 0` and an xor would take the vector unit several calls each.
        sign = ops.apply("shift_right_arithmetic", bits, dtypes.bits(bits.dtype) - 1)
        return ops.select(sign.eq(0), bits, dtypes.highest(bits.dtype) - bits)
    return bits ^ dtypes.lowest(bits.dtype) if dtypes.is_unsigned(dtype) else bits
