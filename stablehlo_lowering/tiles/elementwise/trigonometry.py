"""sin, cos, tan and atan2 in f32, accurate for every argument.

Coefficients are minimax fits for relative error, on the ranges that they are used in.
"""

import math
from fractions import Fraction

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise import floats
from stablehlo_lowering.tiles.elementwise.floats import polynomial
from stablehlo_lowering.tiles.loops import loop

_TWO_OVER_PI = Fraction(0xA2F9836E4E441529FC2757D1F534DDC0DB6295993C439041FE5163ABDEBBC561, 2**256)
_HUGE = 2.0**20
_LARGEST_EXPONENT = floats.BIAS - floats.FRACTION_BITS  # Of an f32 with an integer significand.

# In x^2: sin(x) / x and cos(x) for |x| < 0.92, and atan(x) / x for |x| <= 1.
_SINE = (1, -0.166666361, 8.33114865e-3, -1.93961667e-4)
_COSINE = (1, -0.49999999, 0.0416665538, -1.38848695e-3, 2.42366931e-5)
_ARCTANGENT = (
    1, -0.33333167, 0.199941371, -0.142142082, 0.106789364, -0.0758056921, 0.0435534263,
    -0.0165811099, 2.97457078e-3,
)  # fmt: skip


def sine(x: Tile) -> Tile:
    return _shifted_sine(*_reduce(x))


def cosine(x: Tile) -> Tile:
    angle, quadrant = _reduce(x)
    return _shifted_sine(angle, quadrant + 1)


def tangent(x: Tile) -> Tile:
    angle, quadrant = _reduce(x)
    sin, cos = _sine_and_cosine(angle)
    return (quadrant & 1).eq(0).select(sin / cos, -cos / sin)


def atan2(y: Tile, x: Tile) -> Tile:
    across, up = abs(x), abs(y)
    larger = across.maximum(up)
    slope = across.eq(up).select((larger > 0).to("f32"), across.minimum(up) / larger)
    angle = slope * polynomial(slope * slope, _ARCTANGENT)
    angle = (up > across).select(math.pi / 2 - angle, angle)
    angle = (x.bitcast("i32") < 0).select(math.pi - angle, angle)
    return floats.with_sign_of(angle, y)


def _sine_and_cosine(angle: Tile) -> tuple[Tile, Tile]:
    square = angle * angle
    return angle * polynomial(square, _SINE), polynomial(square, _COSINE)


def _shifted_sine(angle: Tile, quadrant: Tile) -> Tile:
    return floats.flip_sign((quadrant & 1).eq(0).select(*_sine_and_cosine(angle)), quadrant << 30)


def _reduce(x: Tile) -> tuple[Tile, Tile]:
    """(r, q) with x = r + q pi/2 modulo 2 pi, and r about pi/4 at most.

    Huge arguments are rare, so only a tile that holds one runs the scalar loop that mends them.
    """
    count = math.prod(x.shape)
    flat = x.reshape((count,))

    def mend(lane: Tile, angles: Tile, quadrants: Tile) -> list[Tile]:
        value = flat[lane]
        is_huge = (abs(value) >= _HUGE) & floats.is_finite(value)
        return [
            tile.updated(lane, is_huge.select(mended, tile[lane]))
            for tile, mended in zip((angles, quadrants), _reduce_huge(value), strict=True)
        ]

    largest = floats.is_finite(flat).select(abs(flat), 0).reduce("maximum", 0)
    lanes = ((largest >= _HUGE).to("i32") * count).to("index").likely(0)
    angles, quadrants = loop(x.writer, (0, lanes, 1), mend, _reduce_moderate(flat))
    return angles.reshape(x.shape), quadrants.reshape(x.shape)


def _reduce_moderate(x: Tile) -> tuple[Tile, Tile]:
    """Cody and Waite's way: both q and pi/2 are cut into pieces whose products are exact."""
    whole, quadrant = floats.nearest_integer(x * float(_TWO_OVER_PI))
    high = (whole + floats.ROUNDER * 1024) - floats.ROUNDER * 1024
    low, rest = whole - high, 1 / _TWO_OVER_PI
    for bits in 11, 23, 35, 47:
        piece = Fraction(math.floor(rest * 2**bits), 2**bits)
        x, rest = x - high * float(piece) - low * float(piece), rest - piece
    return x - whole * float(rest), quadrant


def _reduce_huge(x: Tile) -> tuple[Tile, Tile]:
    """Payne and Hanek's way, on a scalar: only 96 bits of 2/pi matter, found by x's exponent."""
    bits = abs(x).bitcast("i32").to("i64")
    leading_one = 1 << floats.FRACTION_BITS
    significand = bits & leading_one - 1 | leading_one
    skipped = 2 * _LARGEST_EXPONENT + 2 * floats.FRACTION_BITS - (bits >> floats.FRACTION_BITS)
    digits = math.floor(_TWO_OVER_PI * 2 ** (_LARGEST_EXPONENT + 94))

    def product(word: int) -> Tile:
        pair = bits.like(digits >> 32 * word)
        for start in 1, 2, 3:
            pair = (skipped >= 32 * start).select(digits >> 32 * (word + start), pair)
        return significand * ((pair >> (skipped & 31)) & 0xFFFFFFFF)

    turns = (product(2) << 32) + product(1) + (product(0) >> 32)  # In units of 2^-64.
    turns = (x < 0).select(-turns, turns)
    quadrant = (turns + (1 << 61)) >> 62
    return (turns - (quadrant << 62)).to("f32") * (math.pi * 2**-63), quadrant.to("i32")
