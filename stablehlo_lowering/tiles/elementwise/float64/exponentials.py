"""exp, log and their relatives. Each works in wider numbers, and rounds once at the end."""

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise.float64 import rounding
from stablehlo_lowering.tiles.elementwise.float64.arithmetic import (
    DIGIT_BITS,
    LOW_BITS,
    exact_product,
    long_division,
    negate,
)
from stablehlo_lowering.tiles.elementwise.float64.encoding import (
    INFINITY,
    NAN,
    ONE,
    PRECISION,
    SIGN_BIT,
    SPARE_BITS,
    Wide,
    bit_length,
    bits_of,
    choose,
    clamp,
    is_finite,
    is_nan,
    magnitude,
    nearest,
    pack,
    sign_bit,
    unpack,
)
from stablehlo_lowering.tiles.elementwise.float64.fixed_point import (
    PLACES,
    UNIT,
    either,
    from_digits,
    joined,
    polynomial,
    product,
    quotient,
    times,
    widened,
)

_LN2, _LN2_PLACES = 0xB17217F7D1CF79ABC9E3B398, 96
_LOG2_E = (UNIT << _LN2_PLACES) // _LN2
_EXP_RANGE = 1100.0  # Past this, exp and exp2 are 0 or infinite.
_ERF_SATURATES = 6.0
_HEAD_PLACES, _TAIL_PLACES = 40, 68  # Of the two parts of a logarithm.

# fmt: off
# (e^r - 1) / r, for |r| < 0.35.
_EXPM1 = (
    4611686018427387903, 2305843009213693952, 768614336404565370, 192153584101141214,
    38430716820159713, 6405119470033146, 915017069534599, 114377133563953, 12708532814598,
    1270854355158, 115804923669, 9647164005,
)
# (atanh(s) - s) / s^3 in 16 s^2, up to 0.472.
_ATANH = (
    1537228672809129301, 57646075230342349, 2573485501354563, 125099989649356, 6397158559193,
    338311289107, 18325102631, 1010850236, 56033118, 3661712,
)
# erf(x) / x in x^2, up to 1.
_ERF = (
    5203730428379116614, -1734576809459705335, 520373042837900267, -123898343532584964,
    24091344572950752, -3942220001845679, 555954019350754, -68832159008751, 7591296578195,
    -754025084804, 67606280665, -5244800806, 274726259,
)
# erfc(x) exp(x^2) in (x - 2.5) / (x + 2.5), for x from 1 to 6.
_SCALED_ERFC = (
    972172761736289653, -1714333098488340310, 1160822213814620081, -576613179497154524,
    184110215274444067, -18417695801916613, -12185762115546687, 4039446285047651, 1053216683758387,
    -594330257856504, -157607685006337, 85762361499940, 34586423275515, -10297210743623,
    -7321669027317,
)
# fmt: on


def _ln2(places: int, further: int) -> tuple[int, int]:
    """The first `places` bits of ln 2, and the `further` ones after them."""
    return divmod(_LN2 >> _LN2_PLACES - places - further, 1 << further)


def _bounded(x: Tile) -> Wide:
    """An argument of exp, with a significand of 61 bits unless it is subnormal."""
    return unpack(magnitude(x).minimum(bits_of(_EXP_RANGE))).shifted(8).with_sign_of(x)


def _reduced(*terms: Wide) -> tuple[Tile, Tile]:
    """(n, r) with n ln 2 + r equal to the sum of the terms, which must be below 2^13.

    r is small, so it comes out right although the numbers that it is the difference of wrap.
    """
    rough, fine = (sum((x.fixed(n) for x in terms[1:]), terms[0].fixed(n)) for n in (16, PLACES))
    n = (rough * (_LOG2_E >> PLACES - 24) + (1 << 39)) >> 40
    high, low = _ln2(PLACES, 32)
    return n, fine - n * high - (n * low >> 32)


def _exp(n: Tile, r: Tile) -> Wide:
    """2^n e^r, with a significand of 61 or 62 bits."""
    return Wide((product(r, polynomial(r, _EXPM1)) + UNIT) >> 1, n - (PLACES - 1))


def _expm1(x: Wide) -> Wide:
    n, r = _reduced(x)
    significand = _exp(n, r).significand >> clamp(-n, 0, 63)
    one = n.like(UNIT >> 1) >> clamp(n, 0, 63)
    far = Wide(significand - one, n.maximum(0) - (PLACES - 1))
    return choose(n.eq(0), times(x, polynomial(r, _EXPM1)), far)


def exp(x: Tile) -> Tile:
    return is_nan(x).select(x, nearest(_exp(*_reduced(_bounded(x))).topped_up()))


def exp2(x: Tile) -> Tile:
    a = _bounded(x)
    n = (a.fixed(1) + 1) >> 1
    r = product(a.fixed(PLACES) - (n << PLACES), _ln2(PLACES, 0)[0])
    return is_nan(x).select(x, nearest(_exp(n, r).topped_up()))


def expm1(x: Tile) -> Tile:
    return is_nan(x).select(x, pack(_expm1(_bounded(x))) | sign_bit(x))


def tanh(x: Tile) -> Tile:
    """-t / (2 + t), where t = expm1(-2 |x|)."""
    a = _bounded(x | SIGN_BIT)
    t = _expm1(Wide(a.significand, a.exponent + 1))
    size = quotient(Wide(-t.significand, t.exponent), widened(t.fixed(60) + (2 << 60), 60))
    return is_nan(x).select(x, pack(size) | sign_bit(x))


def logistic(x: Tile) -> Tile:
    small = _exp(*_reduced(_bounded(x | SIGN_BIT)))
    top = choose(x < 0, small, widened(x.like(1), 0))
    return is_nan(x).select(x, pack(quotient(top, widened(small.fixed(60) + (1 << 60), 60))))


def erf(x: Tile) -> Tile:
    a = unpack(magnitude(x).minimum(bits_of(_ERF_SATURATES)))
    high, low = exact_product(a.significand, a.significand)
    square = Wide(high, a.exponent * 2 + LOW_BITS), Wide(low, a.exponent * 2)
    is_small = magnitude(x) < ONE

    size, centre = a.fixed(58), 5 << 57
    offset = quotient(widened(abs(size - centre)), widened(size + centre)).fixed(PLACES)
    variable = is_small.select(
        square[0].fixed(PLACES) + square[1].fixed(PLACES), (size < centre).select(-offset, offset)
    )
    factor = either(is_small, _ERF, _SCALED_ERFC, variable)
    bell = _exp(*_reduced(*(Wide(-part.significand, part.exponent) for part in square)))
    large = widened((UNIT >> 1) - times(bell, factor).fixed(PLACES - 1), PLACES - 1)
    result = pack(choose(is_small, times(a.shifted(8), factor), large))
    return is_nan(x).select(x, result | sign_bit(x))


def _near_one(x: Wide) -> tuple[Tile, Wide]:
    """(n, f) with 2^n (1 + f) = x, and 1 + f between the roots of 1/2 and 2."""
    significand, exponent = x.normalised(61)
    is_high = significand > int(2**60.5)
    fraction = is_high.select(significand, significand << 1) - (1 << 61)
    return is_high.select(exponent + 61, exponent + 60), widened(fraction, 61)


def _log(n: Tile, f: Wide) -> tuple[Wide, Wide]:
    """The head and tail of n ln 2 + log(1 + f). They have the 63 bits that `power` needs.

    log(1 + f) is 2 atanh(s), where s = f / (2 + f). If n is 0, s is scaled up to keep its bits.
    """
    size = Wide(abs(f.significand), f.exponent)
    boost = n.eq(0).select(-1 - size.exponent - bit_length(size.significand), 0)
    digits, _ = long_division(size.fixed(boost + 59), f.fixed(59) + (2 << 59), 3)
    four_s = from_digits(digits, PLACES + 2)
    square = product(four_s, four_s) >> (boost * 2).minimum(63)
    excess = product(four_s, product(square, polynomial(square, _ATANH)))  # Of atanh(s) over s.

    twice = ((f.significand >> 63) | 1) * 2
    high, low = _ln2(_HEAD_PLACES, _TAIL_PLACES - _HEAD_PLACES)
    head = n * high + twice * from_digits(digits[:1], _HEAD_PLACES)
    tail = n * low + twice * (from_digits(digits[1:], _TAIL_PLACES - DIGIT_BITS) + excess)
    return Wide(head, -_HEAD_PLACES - boost), Wide(tail, -_TAIL_PLACES - boost)


def _log_of(x: Tile) -> tuple[Wide, Wide]:
    return _log(*_near_one(unpack(magnitude(x))))


def _within_domain(x: Tile, logarithm: Wide) -> Tile:
    result = (x < 0).select(NAN, (x < INFINITY).select(pack(logarithm), x))
    return magnitude(x).eq(0).select(INFINITY | SIGN_BIT, result)


def log(x: Tile) -> Tile:
    return _within_domain(x, joined(*_log_of(x)))


def log2(x: Tile) -> Tile:
    return _within_domain(x, times(joined(*_log_of(x)), _LOG2_E))


def log1p(x: Tile) -> Tile:
    a = unpack(magnitude(x)).with_sign_of(x)
    places = (7 - a.exponent).minimum(59)
    total = a.fixed(places) + widened(x.like(1), 0).fixed(places)
    n, f = _near_one(Wide(total.maximum(1), -places))
    is_small = magnitude(x) < bits_of(0.25)
    result = pack(joined(*_log(is_small.select(0, n), choose(is_small, a, f)))) | sign_bit(x)
    result = ((x < 0) & (magnitude(x) > ONE)).select(NAN, (x < INFINITY).select(result, x))
    return x.eq(bits_of(-1)).select(negate(x.like(INFINITY)), result)


def cbrt(x: Tile) -> Tile:
    head, tail = _log_of(x)
    carried = head.significand % 3 << _TAIL_PLACES - _HEAD_PLACES
    thirds = (
        Wide(head.significand // 3, head.exponent),
        Wide((tail.significand + carried) // 3, tail.exponent),
    )
    root = nearest(_exp(*_reduced(*thirds)).topped_up()) | sign_bit(x)
    return (is_finite(x) & magnitude(x).ne(0)).select(root, x)


def power(x: Tile, y: Tile) -> Tile:
    """x^y, with C's answers at zero, at infinity and for a negative base."""
    base, count = magnitude(x), magnitude(y)
    head, tail = _log_of(x)
    a = unpack(count).with_sign_of(y)
    # A product this large overflows or underflows, so a larger one need not be told from it.
    limit = 13 - PRECISION - head.exponent - bit_length(abs(head.significand))
    exponent = a.exponent.minimum(limit)
    high, low = exact_product(a.significand, head.significand)
    rest = product(a.significand << SPARE_BITS, tail.significand)
    terms = (
        Wide(high, exponent + head.exponent + LOW_BITS),
        Wide(low, exponent + head.exponent),
        Wide(rest, exponent + tail.exponent + (PLACES - SPARE_BITS)),
    )
    size = nearest(_exp(*_reduced(*terms)).topped_up())

    is_extreme = base.eq(0) | base.eq(INFINITY)
    size = is_extreme.select((base.eq(0) ^ (y < 0)).select(0, x.like(INFINITY)), size)
    is_whole = rounding.floor(count).eq(count)
    result = size | is_whole.select(x & unpack(count).fixed(0) << 63, 0)
    is_undefined = is_nan(x) | is_nan(y) | ((x < 0) & ~is_extreme & ~is_whole)
    return (x.eq(ONE) | count.eq(0)).select(ONE, is_undefined.select(NAN, result))
