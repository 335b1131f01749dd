"""Bitcasts between types of different widths. The first narrow element holds the lowest bits."""

import math

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Rules, Value, base

RULES = Rules()


@RULES.rule("stablehlo.bitcast_convert")
def _bitcast(op: Op) -> Value:
    (x,), (shape, dtype) = op.operands, op.result.type
    if min(dtypes.bits(x.dtype), dtypes.bits(dtype)) >= 8:
        return ops.reinterpret(x, shape, dtype)

    # Elements narrower than a byte are stored one to a byte, so their bits have to move.
    source, target = (np.dtype(f"uint{dtypes.bits(t)}") for t in (x.dtype, dtype))
    x = ops.bitcast(x, source)
    if x.rank < len(shape):
        return _unpacked(x, dtype)
    places = ops.iota(x.shape, x.rank - 1, target) * dtypes.bits(source)
    return ops.bitcast(ops.reduce(ops.convert(x, target) << places, "add", [x.rank - 1]), dtype)


def _unpacked(x: Value, dtype: dtypes.DType) -> Value:
    """The narrow elements in each unsigned one of `x`, along a new last axis."""
    width = dtypes.bits(dtype)
    shape = (*x.shape, dtypes.bits(x.dtype) // width)
    places = ops.iota(shape, x.rank, x.dtype) * width
    shifted = ops.broadcast(x, shape, range(x.rank)) >> places
    return ops.bitcast(ops.convert(shifted, np.dtype(f"uint{width}")), dtype)


def packed_source(x: Value) -> Value | None:
    """The array of whole bytes that `x` is a bitcast of, if there is one."""
    source = x
    for name in "bitcast_convert", "convert", "shift_right_logical", "view":
        if (op := base(source).made_by(name)) is None:
            return None
        source = op.operands[0]
    is_packed = dtypes.is_unsigned(source.dtype) and dtypes.bits(source.dtype) >= 8
    if not is_packed or source.size != math.prod(x.shape[:-1]):
        return None
    # Emitting an operation again finds its twin.
    if _unpacked(ops.reshape(source, x.shape[:-1]), x.dtype) is not x:
        return None
    cast = base(source).made_by("bitcast_convert")
    return source if cast is None else cast.operands[0]
