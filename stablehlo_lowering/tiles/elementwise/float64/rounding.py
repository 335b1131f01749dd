"""Rounding to whole numbers and to fewer bits. A carry out of the fraction raises the exponent."""

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise import floats
from stablehlo_lowering.tiles.elementwise.float64.encoding import (
    BIAS,
    FRACTION_BITS,
    INFINITY,
    ONE,
    bits_of,
    clamp,
    is_nan,
    magnitude,
    sign_bit,
)

_EXPONENT_BITS = 11
_HALF = bits_of(0.5)


def _unit(x: Tile) -> Tile:
    """The bit of x that stands for 1, or its last bit if that stands for more."""
    places = BIAS + FRACTION_BITS - (magnitude(x) >> FRACTION_BITS)
    return x.like(1) << clamp(places, 0, FRACTION_BITS)


def _whole(x: Tile, boost: Tile, reaches_one: Tile) -> Tile:
    """Adds `boost` to the bits and cuts the fraction off. Below 1, `reaches_one` decides."""
    small = reaches_one.select(x.like(ONE), 0) | sign_bit(x)
    return (magnitude(x) < ONE).select(small, (x + boost) & -_unit(x))


def _outwards_if(x: Tile, condition: Tile) -> Tile:
    return _whole(x, condition.select(_unit(x) - 1, 0), condition & magnitude(x).ne(0))


def floor(x: Tile) -> Tile:
    return _outwards_if(x, x < 0)


def ceil(x: Tile) -> Tile:
    return _outwards_if(x, x > 0)


def half_away(x: Tile) -> Tile:
    return _whole(x, _unit(x) >> 1, magnitude(x) >= _HALF)


def half_to_even(x: Tile) -> Tile:
    unit = _unit(x)
    return _whole(x, (unit - 1 + (x & unit).minimum(1)) >> 1, magnitude(x) > _HALF)


def reduce_precision(x: Tile, exponent_bits: int = 5, mantissa_bits: int = 10) -> Tile:
    """Rounds to a format without subnormals."""
    size = magnitude(x)
    if (dropped := FRACTION_BITS - mantissa_bits) > 0:
        size = floats.shift_to_nearest(size, dropped) << dropped
    if exponent_bits < _EXPONENT_BITS:
        bias = (1 << exponent_bits - 1) - 1
        size = (size < bits_of(2.0 ** (1 - bias))).select(0, size)
        size = (size >= bits_of(2.0 ** (bias + 1))).select(INFINITY, size)
    return is_nan(x).select(x, size | sign_bit(x))
