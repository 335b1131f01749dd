"""Conversions to and from float64."""

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise import floats
from stablehlo_lowering.tiles.elementwise.float64.encoding import (
    BIAS,
    FRACTION_BITS,
    INFINITY,
    LOWEST_EXPONENT,
    PRECISION,
    Wide,
    choose,
    is_nan,
    magnitude,
    pack,
    shift_sticky,
    sign_bit,
    unpack,
)

_F32_INFINITY = 0xFF << floats.FRACTION_BITS
_F32_LOWEST_EXPONENT = 1 - floats.BIAS - floats.FRACTION_BITS
_EXTRA_BITS = FRACTION_BITS - floats.FRACTION_BITS


def _exactly(x: Wide) -> Tile:
    """The magnitude of a number that needs no rounding, and is not subnormal."""
    significand, exponent = x.normalised(PRECISION)
    size = ((exponent - LOWEST_EXPONENT) << FRACTION_BITS) + significand
    return x.significand.eq(0).select(0, size)


def from_integer(n: Tile, dtype: DType) -> Tile:
    """`n` is the integer, extended to i64."""
    if dtypes.bits(dtype) < 64:
        return _exactly(Wide(abs(n), n.like(0))) | sign_bit(n)
    size = abs(n) if dtypes.is_signed(dtype) else n
    quarter = size.shift_right_logical(2)
    shortened = Wide(quarter | (size & 3).minimum(1), n.like(2))
    result = pack(choose((size >> 62).eq(0), Wide(size, n.like(0)), shortened))
    return result | sign_bit(n) if dtypes.is_signed(dtype) else result


def from_f32(x: Tile) -> Tile:
    bits = x.bitcast("i32").to("i64")
    size = bits & floats.SIGN_BIT - 1
    scale = (size >> floats.FRACTION_BITS).maximum(1) - 1
    finite = _exactly(Wide(size - (scale << floats.FRACTION_BITS), scale + _F32_LOWEST_EXPONENT))
    return (size < _F32_INFINITY).select(finite, size << _EXTRA_BITS | INFINITY) | sign_bit(bits)


def to_f32(x: Tile, to_odd: bool) -> Tile:
    """Rounding `to_odd` lets a narrower type be rounded from the result as if from the original."""
    significand, exponent = unpack(magnitude(x))
    scale = exponent + (_EXTRA_BITS - _F32_LOWEST_EXPONENT)
    count = (_EXTRA_BITS - scale.minimum(0)).minimum(PRECISION + 2)
    rounded = (shift_sticky if to_odd else floats.shift_to_nearest)(significand, count)
    size = ((scale.maximum(0) << floats.FRACTION_BITS) + rounded).minimum(_F32_INFINITY)
    size = is_nan(x).select(floats.bits_of(float("nan")), size)
    return (size | (x >> 32) & floats.SIGN_BIT).to("i32").bitcast("f32")


def to_integer(x: Tile, dtype: DType) -> Tile:
    """Truncates and saturates. NaN gives 0."""
    whole = unpack(magnitude(x)).fixed(0)
    overflows = (
        magnitude(x) >= (BIAS + dtypes.bits(dtype) - dtypes.is_signed(dtype)) << FRACTION_BITS
    )
    positive = overflows.select(dtypes.highest(dtype), whole)
    negative = overflows.select(dtypes.lowest(dtype), -whole) if dtypes.is_signed(dtype) else 0
    return is_nan(x).select(0, (x < 0).select(negative, positive))
