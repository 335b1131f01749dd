"""The bits of a float64, and the wider numbers that are unpacked from them and rounded to them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise import floats

FRACTION_BITS = 52
PRECISION = FRACTION_BITS + 1
BIAS = 1023
LOWEST_EXPONENT = -1074  # Of the last place of a subnormal.
SIGN_BIT = 1 << 63
INFINITY = 0x7FF << FRACTION_BITS
NAN = INFINITY | 1 << FRACTION_BITS - 1
ONE = BIAS << FRACTION_BITS

WIDTH = 62  # Of a normalised significand, which leaves room for a carry and a sign.
SPARE_BITS = WIDTH - PRECISION
_HIGHEST_SCALE = 0x7FF - 2


def bits_of(value: float) -> int:
    return int(np.float64(value).view(np.int64))


def magnitude(x: Tile) -> Tile:
    return x & SIGN_BIT - 1


def sign_bit(x: Tile) -> Tile:
    return x & SIGN_BIT


def is_nan(x: Tile) -> Tile:
    return magnitude(x) > INFINITY


def is_finite(x: Tile) -> Tile:
    return magnitude(x) < INFINITY


def bit_length(n: Tile) -> Tile:
    """The number of bits in an integer that is not negative, and 1 for 0.

    It is the exponent of the nearest f32, once the second bit is cleared so that none carries.
    """
    sparse = (n & ~(n >> 1)) | 1
    return (sparse.to("f32").bitcast("i32").to("i64") >> floats.FRACTION_BITS) - (floats.BIAS - 1)


def clamp(n: Tile, low: int, high: int) -> Tile:
    return n.maximum(low).minimum(high)


def shift_sticky(n: Tile, count: Tile | int) -> Tile:
    """n >> count, made odd if bits are lost. That rounds later as the exact quotient would."""
    kept = n >> count
    return kept | (n - (kept << count)).minimum(1)


class Wide(NamedTuple):
    """significand * 2^exponent. It has no limit of range, no infinity and no NaN."""

    significand: Tile
    exponent: Tile

    def shifted(self, count: Tile | int) -> Wide:
        """The same number, with `count` more bits."""
        # A special case that is set aside later, such as 0 / 0, may bring any count here.
        within = count & 63 if isinstance(count, Tile) else count
        return Wide(self.significand << within, self.exponent - count)

    def normalised(self, width: int = WIDTH) -> Wide:
        """The same number in exactly `width` bits. It must not be negative, or have more."""
        return self.shifted(width - bit_length(self.significand))

    def topped_up(self) -> Wide:
        """Normalises a significand that lacks at most one bit."""
        return self.shifted(1 - (self.significand >> WIDTH - 1))

    def with_sign_of(self, x: Tile) -> Wide:
        return Wide(self.significand * ((x >> 63) | 1), self.exponent)

    def fixed(self, places: Tile | int) -> Tile:
        """The number times 2^places, rounded down. It wraps, unless it would lose every bit."""
        count = self.exponent + places
        return (self.significand << clamp(count, 0, 63)) >> clamp(-count, 0, 63)


def choose(condition: Tile, on_true: Wide, on_false: Wide) -> Wide:
    return Wide(*map(condition.select, on_true, on_false))


def split(size: Tile) -> tuple[Tile, Tile]:
    """A magnitude's significand, and its scale: how far its last place is above the lowest."""
    scale = (size >> FRACTION_BITS).maximum(1) - 1
    return size - (scale << FRACTION_BITS), scale


def unpack(size: Tile) -> Wide:
    """A magnitude, with at most 53 bits. Infinity gives 2^1024."""
    significand, scale = split(size)
    return Wide(significand, scale + LOWEST_EXPONENT)


def nearest(x: Wide) -> Tile:
    """The magnitude that a normalised number rounds to."""
    scale = x.exponent + (SPARE_BITS - LOWEST_EXPONENT)
    count = (SPARE_BITS - scale.minimum(0)).minimum(63)
    size = (scale.maximum(0) << FRACTION_BITS) + floats.shift_to_nearest(x.significand, count)
    return (scale > _HIGHEST_SCALE).select(INFINITY, size)


def pack(x: Wide) -> Tile:
    """The float64 that is nearest to a number with a significand of either sign, below 2^62."""
    size = nearest(Wide(abs(x.significand), x.exponent).normalised())
    return x.significand.eq(0).select(0, size | sign_bit(x.significand))
