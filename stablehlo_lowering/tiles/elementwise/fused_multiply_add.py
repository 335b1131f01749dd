"""`a * b + c` on f32 tiles with one rounding, by Boldo and Melquiond's way.

That way needs room at both ends of the range, so the terms are first scaled by a power of two.
"""

import math

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise.floats import is_finite, leading_half, with_sign_of

_HUGE, _SHRINK = 2.0**125, 2.0**-2
_TINY_PRODUCT, _GROW = 2.0**-100, 2.0**64  # The error of a smaller product would underflow.
_TINY_ADDEND = 2.0**-50  # Beside a larger one, such a product changes nothing.
_LEAST = 2.0**-149


def fma(a: Tile, b: Tile, c: Tile, *, to_odd: bool) -> Tile:
    """A result that is rounded `to_odd` can be rounded to a narrower type as if it were exact."""
    product = a * b
    is_huge = abs(product).maximum(abs(c)) > _HUGE
    is_tiny = (abs(product) < _TINY_PRODUCT) & (abs(c) < _TINY_ADDEND)
    scale = is_huge.select(_SHRINK, is_tiny.select(_GROW, c.like(1)))
    # The larger factor has room to shrink, and the smaller to grow. A tiny addend only breaks ties.
    scales_a = (abs(a) < abs(b)) ^ is_huge
    first, second = scales_a.select(a, b) * scale, scales_a.select(b, a)
    addend = (is_huge & (abs(c) < _TINY_ADDEND)).select(c, c * scale)

    high, low = _sum_in_two_parts(first, second, addend)
    result = _to_odd(high, low) / scale if to_odd else _scaled_back(high, low, scale)
    is_addend_idle = c.eq(0) & a.ne(0) & b.ne(0) & product.eq(0)  # The underflow keeps its sign.
    is_product_idle = abs(c).eq(math.inf) & is_finite(a) & is_finite(b)
    return is_addend_idle.select(product, is_product_idle.select(c, result))


def _two_sum(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """The rounded sum and its error."""
    total = a + b
    seen = total - a
    return total, (a - (total - seen)) + (b - seen)


def _to_odd(high: Tile, low: Tile) -> Tile:
    """Of the two floats around `high + low`, the one whose last bit is set, unless it is exact."""
    bits = high.bitcast("i32")
    odd = ((bits + ((bits ^ low.bitcast("i32")) >> 31)) | 1).bitcast("f32")
    return (abs(low) > 0).select(odd, high)


def _sum_in_two_parts(a: Tile, b: Tile, c: Tile) -> tuple[Tile, Tile]:
    """`a * b + c` correctly rounded, and a number with the sign of what that leaves out."""
    product, a_high, b_high = a * b, leading_half(a), leading_half(b)
    a_low, b_low = a - a_high, b - b_high
    product_error = a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low
    total, sum_error = _two_sum(product, c)
    error = _to_odd(*_two_sum(sum_error, product_error))
    high, low = _two_sum(total, error)
    return (abs(error) > 0).select(high, total), low


def _scaled_back(high: Tile, low: Tile, scale: Tile) -> Tile:
    """A subnormal result is rounded again, so `low` has to break its tie."""
    result = high / scale
    lost = high - result * scale
    is_past_tie = abs(lost).eq(_LEAST * _GROW / 2) & (
        with_sign_of(abs(low), lost).eq(low) & low.ne(0)
    )
    return is_past_tie.select((high + lost) / scale, result)
