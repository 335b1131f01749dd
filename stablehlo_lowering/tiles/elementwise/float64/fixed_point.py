"""Numbers between -2 and 2 with 62 binary places, in which the functions are approximated.

A product takes a sixth of the instructions of a float64 one, and keeps nine more bits.
Polynomials interpolate at Chebyshev's nodes, as `mpmath.chebyfit` does, in the ranges given.
"""

from collections.abc import Sequence
from itertools import zip_longest

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise.float64.arithmetic import (
    DIGIT_BITS,
    DIVISOR_WIDTH,
    long_division,
)
from stablehlo_lowering.tiles.elementwise.float64.encoding import WIDTH, Wide, bit_length

PLACES = 62
UNIT = 1 << PLACES
_HALF = PLACES // 2


def product(a: Tile, b: Tile | int) -> Tile:
    """The product, which falls short by up to three units in the last place."""
    mask = (1 << _HALF) - 1
    a_high, a_low, b_high, b_low = a >> _HALF, a & mask, b >> _HALF, b & mask
    return a_high * b_high + (a_high * b_low >> _HALF) + (a_low * b_high >> _HALF)


def times(x: Wide, factor: Tile | int) -> Wide:
    return Wide(product(x.significand, factor), x.exponent)


def joined(head: Wide, tail: Wide) -> Wide:
    """The sum, in about 60 bits. The head must have fewer, and be the larger."""
    head = head.shifted(60 - bit_length(abs(head.significand)))
    return Wide(head.significand + tail.fixed(-head.exponent), head.exponent)


def polynomial(x: Tile, coefficients: Sequence[Tile | int]) -> Tile:
    """The polynomial's value, by Horner's rule. The constant term comes first."""
    total = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        total = product(x, total) + coefficient
    return x.like(total)


def either(condition: Tile, on_true: Sequence[int], on_false: Sequence[int], x: Tile) -> Tile:
    """One of two polynomials, for little more than the cost of one."""
    pairs = zip_longest(on_true, on_false, fillvalue=0)
    return polynomial(x, [condition.select(x.like(a), b) for a, b in pairs])


def from_digits(digits: Sequence[Tile], places: int) -> Tile:
    """What `long_division` gave, in fixed point."""
    counts = (places - DIGIT_BITS * (i + 1) for i in range(len(digits)))
    first, *rest = (d << n if n > 0 else d >> -n for d, n in zip(digits, counts, strict=True))
    return sum(rest, first)


def quotient(a: Wide, b: Wide) -> Wide:
    """Divides numbers that are not negative. The significand is 0, or has 60 or 61 bits."""
    a, b = a.normalised(), b.normalised()
    dividend, divisor = (x.significand >> WIDTH - DIVISOR_WIDTH for x in (a, b))
    digits, _ = long_division(dividend, divisor, 3)
    return Wide(from_digits(digits, DIVISOR_WIDTH), a.exponent - b.exponent - DIVISOR_WIDTH)


def widened(value: Tile, places: int = PLACES) -> Wide:
    return Wide(value, value.like(-places))
