"""Sine, cosine, tangent and atan2, for arguments of any size."""

from collections.abc import Sequence
from itertools import pairwise

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise.float64.encoding import (
    INFINITY,
    NAN,
    PRECISION,
    Wide,
    bits_of,
    choose,
    is_finite,
    magnitude,
    pack,
    sign_bit,
    unpack,
)
from stablehlo_lowering.tiles.elementwise.float64.fixed_point import (
    PLACES,
    UNIT,
    either,
    joined,
    polynomial,
    product,
    quotient,
    times,
    widened,
)

# fmt: off
# sin(r) / r and cos(r) in r^2, up to 0.617.
_SINE = (
    4611686018427387904, -768614336404564649, 38430716820228174, -915017067147536, 12708570372248,
    -115532441330, 740560778, -3494770,
)
_COSINE = (
    4611686018427387904, -2305843009213693923, 192153584101140173, -6405119470025205,
    114377133311802, -1270856754980, 9627162877, -52358091,
)
# atan(t) / t in t^2, up to 0.172.
_ARCTANGENT = (
    4611686018427387898, -1537228672809119267, 922337203682688928, -658812288042559331,
    512409540411816455, -419243608325209158, 354732821767813936, -307272610928297995,
    269626381959101296, -232142581585101906, 174928356440262258, -81940794488875956,
)
# fmt: on

_LIMB_BITS = 27
_WORD_BITS = 2 * _LIMB_BITS
_LIMBS = 7  # Of 2 / pi that matter for any one argument, which may cancel 62 bits.
_TABLE_WORDS = 23


def _quarter_pi(places: int) -> int:
    """pi / 4 in fixed point, by Machin's formula."""

    def arccotangent(n: int) -> int:
        return sum(
            (-1) ** k * ((1 << places + 16) // n ** (2 * k + 1) // (2 * k + 1)) for k in terms
        )

    terms = range(places // 4)
    return (4 * arccotangent(5) - arccotangent(239)) >> 16


_TABLE_PLACES = _TABLE_WORDS * _WORD_BITS - (PRECISION + 2)  # Zeros lead, for the least argument.
_LONG_QUARTER_PI = _quarter_pi(_TABLE_PLACES + 8)
_QUARTER_PI = _LONG_QUARTER_PI >> _TABLE_PLACES + 8 - PLACES
_TWO_OVER_PI = [
    ((1 << 2 * _TABLE_PLACES + 7) // _LONG_QUARTER_PI >> _WORD_BITS * i) % (1 << _WORD_BITS)
    for i in reversed(range(_TABLE_WORDS))
]


def _run_of(table: Sequence[int], start: Tile, count: int) -> list[Tile]:
    """`table[start : start + count]`, moved into place by one bit of `start` at a time."""
    words = [start.like(word) for word in table]
    for bit in reversed(range((len(table) - count).bit_length())):
        is_set, step = (start & 1 << bit).ne(0), 1 << bit
        moved = [is_set.select(far, near) for near, far in zip(words, words[step:], strict=False)]
        words = (moved + words[len(moved) :])[: count + step - 1]
    return words


def _quarter_turns(x: Wide) -> list[Tile]:
    """The limbs of x * 2 / pi modulo 4, lowest first, by Payne and Hanek's way. x is at least 1/2.

    Earlier bits of 2 / pi only add whole turns, and later ones are too small to matter.
    """
    first = (x.exponent + PRECISION).maximum(0)
    words, offset = _run_of(_TWO_OVER_PI, first // _WORD_BITS, 5), first % _WORD_BITS
    aligned = [a << offset | b >> _WORD_BITS - offset for a, b in pairwise(words)]
    mask = (1 << _LIMB_BITS) - 1
    window = [limb & mask for word in aligned for limb in (word >> _LIMB_BITS, word)][
        _LIMBS - 1 :: -1
    ]
    high, low = x.significand >> _LIMB_BITS, x.significand & mask
    sums = [low * window[0]]
    for below, limb in pairwise(window):
        sums.append((sums[-1] >> _LIMB_BITS) + high * below + low * limb)
    return [n & mask for n in sums]


def _reduced(size: Tile) -> tuple[Tile, Wide]:
    """(n, r) with n pi / 2 + r equal to a magnitude modulo 2 pi, and |r| at most pi / 4."""
    x = unpack(size)
    _, *limbs = _quarter_turns(x)
    low, middle, high = (b << _LIMB_BITS | a for a, b in zip(limbs[::2], limbs[1::2], strict=True))
    places = _WORD_BITS - 2
    n = (high + (1 << places - 1)) >> places
    high -= n << places
    cancels = high.eq(0) | high.eq(-1)
    head = choose(
        cancels, widened((high << _WORD_BITS) + middle, places + _WORD_BITS), widened(high, places)
    )
    turns = joined(head, Wide(cancels.select(low, middle), head.exponent - _WORD_BITS))
    is_small = size < bits_of(0.785)
    return is_small.select(0, n), choose(is_small, x.shifted(8), times(turns, _QUARTER_PI * 2))


def _square(r: Wide) -> Tile:
    return product(r.fixed(PLACES), r.fixed(PLACES))


def _sine(n: Tile, r: Wide) -> Tile:
    """The sine of n pi / 2 + r."""
    is_even = (n & 1).eq(0)
    factor = either(is_even, _SINE, _COSINE, _square(r))
    result = choose(is_even, times(r, factor), widened(factor >> 1, PLACES - 1))
    return pack(result) ^ sign_bit(n << 62)


def sine(x: Tile) -> Tile:
    return is_finite(x).select(_sine(*_reduced(magnitude(x))) ^ sign_bit(x), NAN)


def cosine(x: Tile) -> Tile:
    n, r = _reduced(magnitude(x))
    return is_finite(x).select(_sine(n + 1, r), NAN)


def tangent(x: Tile) -> Tile:
    n, r = _reduced(magnitude(x))
    is_even = (n & 1).eq(0)
    sin = times(Wide(abs(r.significand), r.exponent), polynomial(_square(r), _SINE))
    cos = widened(polynomial(_square(r), _COSINE) >> 1, PLACES - 1)
    size = pack(quotient(choose(is_even, sin, cos), choose(is_even, cos, sin)))
    return is_finite(x).select(size | sign_bit(x ^ r.significand ^ n << 63), NAN)


def atan2(y: Tile, x: Tile) -> Tile:
    """A multiple of pi / 4, plus or minus an angle of at most pi / 8."""
    larger, smaller = magnitude(x).maximum(magnitude(y)), magnitude(x).minimum(magnitude(y))
    smaller = (larger.eq(INFINITY) & (smaller < INFINITY)).select(0, smaller)
    a, b = unpack(smaller), unpack(larger).normalised(60)
    near, far = a.fixed(-b.exponent), b.significand
    is_diagonal = near > product(far, int((2**0.5 - 1) * UNIT))
    top = choose(is_diagonal, widened(far - near), a)
    t = quotient(top, choose(is_diagonal, widened(far + near), b))
    angle = times(t, polynomial(_square(t), _ARCTANGENT))

    # Reflect in the first octant's middle, in the diagonal, and in the y axis.
    eighths, sign = is_diagonal.select(x.like(1), 0), is_diagonal.select(x.like(-1), 1)
    for is_mirrored, whole in (magnitude(y) > magnitude(x), 2), (x < 0, 4):
        eighths, sign = (
            is_mirrored.select(whole - eighths, eighths),
            is_mirrored.select(-sign, sign),
        )
    total = widened(eighths * (_QUARTER_PI >> 2) + sign * angle.fixed(PLACES - 2), PLACES - 2)
    size = pack(choose(eighths.eq(0), angle, total))
    return (larger > INFINITY).select(NAN, size | sign_bit(y))
