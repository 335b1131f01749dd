"""Exact operations on f32 tiles: signs, exponents, rounding and the remainder."""

import math
from collections.abc import Sequence

import numpy as np

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.loops import loop
from stablehlo_lowering.tiles.tile import Operand

FRACTION_BITS = 23
BIAS = 127
SIGN_BIT = 1 << 31

# The sum of this and a number below 2^22 has no bits left for a fraction.
ROUNDER = 1.5 * 2**FRACTION_BITS

# The bits of a quotient that one f32 division gives with an error below 1.
_QUOTIENT_BITS = 20


def bits_of(value: float) -> int:
    return int(np.float32(value).view(np.int32))


def polynomial(x: Tile, coefficients: Sequence[float]) -> Tile:
    """The polynomial's value, by Horner's rule. The constant term comes first."""
    *lower, leading = coefficients
    total = x if leading == 1 else x * leading
    for coefficient in lower[:0:-1]:
        total = (total + coefficient) * x
    return total + lower[0]


def flip_sign(x: Tile, bits: Tile) -> Tile:
    """Negates the lanes in which the i32 `bits` has its top bit set."""
    return (x.bitcast("i32") + (bits & SIGN_BIT)).bitcast("f32")


def negate(x: Tile) -> Tile:
    """Unlike a product with -1, this changes the sign of NaN too, which a total order sees."""
    return (x.bitcast("i32") + SIGN_BIT).bitcast("f32")


def with_sign_of(magnitude: Tile, x: Tile) -> Tile:
    return flip_sign(magnitude, x.bitcast("i32"))


def sign(x: Tile) -> Tile:
    return (x > 0).select(1, (x < 0).select(-1, x))


def is_finite(x: Tile) -> Tile:
    return abs(x) < math.inf


def total_order_key(bits: Tile) -> Tile:
    """Maps a float's bits to an integer that sorts -NaN < -inf < -0 < 0 < inf < NaN."""
    return (bits < 0).select((1 << bits.bits - 1) - 1 - bits, bits)


def nearest_integer(x: Tile) -> tuple[Tile, Tile]:
    """The nearest integer to an x below 2^22, as f32 and as i32. Zero comes out positive."""
    shifted = x + ROUNDER
    return shifted - ROUNDER, shifted.bitcast("i32") - bits_of(ROUNDER)


def round_half_away(x: Tile) -> Tile:
    return with_sign_of((abs(x) + (0.5 - 2**-25)).floor(), x)


def shift_to_nearest(x: Tile, count: Operand) -> Tile:
    """x / 2^count for an integer x, with ties to even. The count must be positive."""
    half = x.like(1) << count - 1 if isinstance(count, Tile) else 1 << int(count) - 1
    return (x + (half - 1) + ((x >> count) & 1)) >> count


def leading_half(x: Tile) -> Tile:
    """The first 12 significant bits. The product of two such numbers is exact."""
    return (x.bitcast("i32") & -1 << 12).bitcast("f32")


def power_of_two(exponent: Tile) -> Tile:
    return ((exponent + BIAS) << FRACTION_BITS).bitcast("f32")


def scale(x: Tile, exponent: Tile) -> Tile:
    """x * 2^exponent, for exponents up to twice as large as those of f32."""
    half = exponent >> 1
    return x * power_of_two(half) * power_of_two(exponent - half)


def decompose(x: Tile, lowest: float = 1.0) -> tuple[Tile, Tile]:
    """(m, e) with m * 2^e = x and lowest <= m < 2 * lowest, for a positive, finite x."""
    is_subnormal = x < 2.0 ** (1 - BIAS)
    bits = is_subnormal.select(x * 2.0**FRACTION_BITS, x).bitcast("i32")
    exponent = (bits - bits_of(lowest)) >> FRACTION_BITS
    significand = (bits - (exponent << FRACTION_BITS)).bitcast("f32")
    return significand, is_subnormal.select(exponent - FRACTION_BITS, exponent)


def remainder(x: Tile, y: Tile) -> Tile:
    """C's fmod, by long division of the significands. It runs as long as its slowest lane needs."""
    shape = x.shape or y.shape
    x, y = x.splat(shape), y.splat(shape)
    is_defined = is_finite(x) & (abs(y) > 0)
    is_done = abs(x) < abs(y)
    (dividend, x_exponent), (divisor, y_exponent) = (
        decompose((is_defined & ~is_done).select(abs(v), 1)) for v in (x, y)
    )
    rest, modulus = ((m * 2.0**FRACTION_BITS).to("i32") for m in (dividend, divisor))

    def step(_: Tile, rest: Tile, gap: Tile) -> list[Tile]:
        count = gap.minimum(_QUOTIENT_BITS)
        factor = power_of_two(count)
        quotient = nearest_integer(rest.to("f32") * factor / modulus.to("f32"))[1]
        # Both products wrap, but their difference is smaller than the modulus.
        return [rest * factor.to("i32") - quotient * modulus, gap - count]

    gap = x_exponent - y_exponent
    widest = gap.reshape((math.prod(shape),)).reduce("maximum", 0)
    rest, _ = loop(x.writer, (0, widest + 1, _QUOTIENT_BITS), step, [rest, gap])
    rest = rest + ((rest >> 31) & modulus)
    result = with_sign_of(scale(rest.to("f32") * 2.0**-FRACTION_BITS, y_exponent), x)
    return is_defined.select(is_done.select(x, result), math.nan)


def reduce_precision(x: Tile, exponent_bits: int, fraction_bits: int, own_bits: int) -> Tile:
    """Rounds to a format without subnormals. `own_bits` is the exponent width of x's type."""
    result = x
    if (dropped := FRACTION_BITS - fraction_bits) > 0:
        result = (shift_to_nearest(x.bitcast("i32"), dropped) << dropped).bitcast("f32")
    if exponent_bits < own_bits:
        bias = (1 << exponent_bits - 1) - 1
        magnitude = abs(result)
        magnitude = (magnitude < 2.0 ** (1 - bias)).select(0, magnitude)
        result = with_sign_of((magnitude >= 2.0 ** (bias + 1)).select(math.inf, magnitude), x)
    return x.eq(x).select(result, x)
