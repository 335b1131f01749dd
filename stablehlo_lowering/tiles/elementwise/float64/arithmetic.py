"""The operations that IEEE 754 rounds correctly: to nearest, with ties to even."""

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise import floats
from stablehlo_lowering.tiles.elementwise.float64.encoding import (
    FRACTION_BITS,
    INFINITY,
    NAN,
    ONE,
    PRECISION,
    SIGN_BIT,
    SPARE_BITS,
    WIDTH,
    Wide,
    bit_length,
    clamp,
    is_finite,
    magnitude,
    nearest,
    pack,
    shift_sticky,
    sign_bit,
    split,
    unpack,
)
from stablehlo_lowering.tiles.loops import loop

LOW_BITS = 54  # Of the lower word of a product.
DIGIT_BITS = 28  # That one step of a long division gives.
DIVISOR_WIDTH = 60


def negate(x: Tile) -> Tile:
    return x ^ SIGN_BIT


def _by_size(x: Tile, y: Tile) -> tuple[Tile, Tile]:
    """The larger magnitude and the smaller. NaN is larger than any other."""
    return magnitude(x).maximum(magnitude(y)), magnitude(x).minimum(magnitude(y))


def add(x: Tile, y: Tile) -> Tile:
    larger, smaller = _by_size(x, y)
    sign, cancels = sign_bit(larger.eq(magnitude(x)).select(x, y)), (x ^ y) < 0
    (a, scale), (b, lower_scale) = split(larger), split(smaller)
    guard = SPARE_BITS - 1
    a, b = a << guard, shift_sticky(b << guard, (scale - lower_scale).minimum(63))
    total, scale = cancels.select(a - b, a + b), scale + 1

    count = (WIDTH - bit_length(total)).minimum(scale)  # A subnormal is not normalised.
    size = ((scale - count) << FRACTION_BITS) + floats.shift_to_nearest(total << count, SPARE_BITS)
    finite = total.eq(0).select(sign_bit(x & y), size.minimum(INFINITY) | sign)
    special = (cancels & smaller.eq(INFINITY)).select(NAN, larger | sign)
    return (larger < INFINITY).select(finite, special)


def subtract(x: Tile, y: Tile) -> Tile:
    return add(x, negate(y))


def exact_product(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """(high, low) with a * b = high * 2^54 + low, for integers of up to 58 bits and a sign."""
    half = LOW_BITS // 2
    (a_high, a_low), (b_high, b_low) = ((n >> half, n & (1 << half) - 1) for n in (a, b))
    middle = a_high * b_low + a_low * b_high + (a_low * b_low >> half)
    return a_high * b_high + (middle >> half), a * b & (1 << LOW_BITS) - 1


def multiply(x: Tile, y: Tile) -> Tile:
    larger, smaller = _by_size(x, y)
    # If the larger one is subnormal too, the product is 0 whatever its bits are.
    width = (WIDTH + LOW_BITS) // 2
    a, b = unpack(larger).shifted(width - PRECISION), unpack(smaller).normalised(width)
    high, low = exact_product(a.significand, b.significand)
    size = nearest(Wide(high | low.minimum(1), a.exponent + b.exponent + LOW_BITS).topped_up())
    is_zero = smaller.eq(0)
    size = (larger < INFINITY).select(is_zero.select(0, size), is_zero.select(NAN, larger))
    return size | sign_bit(x ^ y)


def long_division(dividend: Tile, divisor: Tile, count: int) -> tuple[list[Tile], Tile]:
    """The quotient's first digits after the point, and what is left to divide.

    The divisor has 60 or 61 bits, and the quotient must be below 2. A digit is estimated from the
    divisor's first bits and may fall short by one, which the next makes up for.
    """
    leading, rest, digits = (divisor >> DIGIT_BITS) + 1, dividend, []
    for _ in range(count):
        digits.append(rest // leading)
        rest = (rest << DIGIT_BITS) - digits[-1] * divisor  # Both wrap, but their difference fits.
    return digits, rest


def divide(x: Tile, y: Tile) -> Tile:
    top, bottom = magnitude(x), magnitude(y)
    a, b = (unpack(size).normalised(DIVISOR_WIDTH) for size in (top, bottom))
    (first, second), rest = long_division(a.significand, b.significand, 2)
    is_short = rest >= b.significand
    rest = is_short.select(rest - b.significand, rest)
    quotient = (first << DIGIT_BITS) + is_short.select(second + 1, second)
    whole = Wide(quotient, a.exponent - b.exponent - 2 * DIGIT_BITS).shifted(61 - 2 * DIGIT_BITS)
    size = nearest(Wide(whole.significand | rest.minimum(1), whole.exponent).topped_up())

    vanishes, explodes = top.eq(0) | bottom.eq(INFINITY), top.eq(INFINITY) | bottom.eq(0)
    is_undefined = (vanishes & explodes) | (top.maximum(bottom) > INFINITY)
    size = vanishes.select(0, explodes.select(INFINITY, size))
    return is_undefined.select(NAN, size) | sign_bit(x ^ y)


def sqrt(x: Tile) -> Tile:
    """Two of Newton's steps from the f32 root, and then the remainder settles the last bit."""
    a = unpack(magnitude(x)).normalised(59)
    square, exponent = a.shifted(a.exponent & 1)
    square = square.maximum(1)  # So that no root is 0, which would be a divisor.
    root = square.to("f32").sqrt().to("i64")
    root = (root + square // root) >> 1  # Of 30 bits, and less than one unit off.
    extra = 26
    root = (root << extra) + (((square - root * root) << extra) // root >> 1)  # Or one too large.
    rest = (square << 2 * extra) - root * root
    root, rest = (rest < 0).select(root - 1, root), (rest < 0).select(rest + 2 * root - 1, rest)
    size = nearest(Wide(root << 6 | rest.minimum(1), (exponent >> 1) - (extra + 6)))
    return (magnitude(x).eq(0) | (x >= INFINITY)).select(x, (x < 0).select(NAN, size))


def rsqrt(x: Tile) -> Tile:
    """1 / sqrt(x), which is rounded twice."""
    return divide(x.like(ONE), sqrt(x))


def remainder(x: Tile, y: Tile) -> Tile:
    """C's fmod, by long division of the significands."""
    top, bottom = magnitude(x), magnitude(y)
    a, b = unpack(top), unpack(bottom)
    modulus, stride = b.significand.maximum(1), 63 - PRECISION
    gap = (a.exponent - b.exponent).maximum(0)

    def step(done: Tile, rest: Tile) -> list[Tile]:
        return [(rest << (gap - done.to("i64")).minimum(stride)) % modulus]

    (rest,) = loop(x.writer, (0, gap + 1, stride), step, [a.significand])
    result = (top < bottom).select(x, pack(Wide(rest, b.exponent)) | sign_bit(x))
    return ((top >= INFINITY) | bottom.eq(0) | (bottom > INFINITY)).select(NAN, result)


def fma(x: Tile, y: Tile, z: Tile) -> Tile:
    """Adds in two words, which hold the whole product unless z is far larger."""
    a, b, c = (unpack(magnitude(v)).normalised(57) for v in (x, y, z))
    product = exact_product(a.significand, b.significand)
    addend = c.significand << 3, z.like(0)
    scales = a.exponent + b.exponent + LOW_BITS, c.exponent - 3  # Of the high words, of 60 bits.
    scale = c.significand.eq(0).select(scales[0], scales[0].maximum(scales[1]))
    terms = [
        _shift_words(*n, scale - own) for n, own in zip((product, addend), scales, strict=True)
    ]

    def signed_sum(*signs: Tile) -> tuple[Tile, Tile]:
        first, second = ((sign >> 63) | 1 for sign in signs)
        high, low = (u * first + v * second for u, v in zip(*terms, strict=True))
        return high + (low >> LOW_BITS), low & (1 << LOW_BITS) - 1

    sign = sign_bit(signed_sum(x ^ y, z)[0])
    high, low = signed_sum(x ^ y ^ sign, z ^ sign)
    count = (WIDTH - bit_length(high)).minimum(LOW_BITS)
    size = pack(Wide(high << count | shift_sticky(low, LOW_BITS - count), scale - count))
    fused = (high | low).eq(0).select(0, size | sign)

    # A product with a zero, an infinity or a NaN is exact, and a finite one cannot change those.
    larger, smaller = _by_size(x, y)
    is_exact = smaller.eq(0) | (larger >= INFINITY)
    exact = (larger < INFINITY).select(0, smaller.eq(0).select(NAN, larger)) | sign_bit(x ^ y)
    return is_exact.select(add(exact, z), is_finite(z).select(fused, z))


def _shift_words(high: Tile, low: Tile, count: Tile) -> tuple[Tile, Tile]:
    """`shift_sticky` for the two words of `exact_product`."""
    count = clamp(count, 0, LOW_BITS + 63)
    within, beyond = count.minimum(LOW_BITS), (count - LOW_BITS).maximum(0)
    moved = (high << LOW_BITS - within) & (1 << LOW_BITS) - 1
    near = moved | shift_sticky(low, within)
    far = shift_sticky(high, beyond) | low.minimum(1)
    return high >> count.minimum(63), (count > LOW_BITS).select(far & (1 << LOW_BITS) - 1, near)
