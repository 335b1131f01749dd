"""Relatives of exp and log in f32, built on the vendor's exp, log, square root and division.

The vendor's own forms of these lose all accuracy near zero, or mishandle infinities. Coefficients
are minimax fits for relative error, on the ranges that they are used in.
"""

import math
from functools import partial

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise import floats
from stablehlo_lowering.tiles.elementwise.floats import leading_half, polynomial
from stablehlo_lowering.tiles.elementwise.integers import constant_power
from stablehlo_lowering.tiles.elementwise.lanes import Lanes

_LN2 = math.log(2)
_LN2_HIGH = round(_LN2 * 2**15) / 2**15  # Short enough to multiply by an exponent exactly.
_LN2_LOW = _LN2 - _LN2_HIGH
_EXP_RANGE = 110  # Past this, exp is 0 or infinite.

# tanh(x) / x = a / (x^2 + b) + 1 - a / b, for |x| < 0.4.
_TANH_A, _TANH_B = 2.08772546, 2.50265923
# (2 atanh(s) - 2s) / s^3 in s^2, for |s| < 0.172.
_ATANH = (0.666667771, 0.399774433, 0.298746021)
# erf(x) / x as a ratio in x^2, for |x| < 4.
_ERF_NUMERATOR = (
    1.12837914,
    0.193547476,
    0.0531020257,
    3.88343129e-3,
    2.84565237e-4,
    1.98673357e-6,
)
_ERF_DENOMINATOR = (1.0, 0.504859541, 0.115350961, 0.0152074351, 1.18558695e-3, 3.74196248e-5)
_ERF_SATURATES = 3.8325069  # From here on, erf rounds to 1.


def exp2(x: Tile) -> Tile:
    x = x.maximum(-_EXP_RANGE / _LN2).minimum(_EXP_RANGE / _LN2)
    whole, exponent = floats.nearest_integer(x)
    return floats.scale(((x - whole) * _LN2).exp(), exponent)


def log2(x: Tile) -> Tile:
    """The result is exact for powers of two."""
    rough = x.log()
    m, exponent = floats.decompose(x, math.sqrt(0.5))
    return floats.is_finite(rough).select(m.log() * (1 / _LN2) + exponent.to("f32"), rough)


def log1p(x: Tile) -> Tile:
    """Kahan's way: the rounding error of 1 + x cancels in log(u) / (u - 1)."""
    u = x + 1
    log, seen = u.log(), u - 1
    return log.eq(seen).select(x, log * (x / seen))  # Equal only near 0 and at infinity.


def expm1(x: Tile) -> Tile:
    u = x.exp()
    plain = u - 1
    corrected = plain.eq(0).select(x, plain * (x / u.log()))
    return (abs(x) < 1).select(corrected, plain)


def logistic(x: Tile) -> Tile:
    return 1 / ((-x).exp() + 1)


def tanh(x: Tile) -> Tile:
    square = x * x
    small = (_TANH_A / (square + _TANH_B) + (1 - _TANH_A / _TANH_B)) * x
    return (square < 0.4**2).select(small, _tanh_from_exp(x))


def narrow_tanh(x: Tile) -> Tile:
    """In 16 bits or fewer, tanh x rounds to x before the plain formula cancels much."""
    return (abs(x) < 2**-6).select(x, _tanh_from_exp(x))


def _tanh_from_exp(x: Tile) -> Tile:
    return -2 / ((x * 2).exp() + 1) + 1


def erf(x: Tile) -> Tile:
    square = x * x
    ratio = polynomial(square, _ERF_NUMERATOR) / polynomial(square, _ERF_DENOMINATOR)
    return (square > _ERF_SATURATES**2).select(x, ratio * x).maximum(-1).minimum(1)


def cbrt(x: Tile) -> Tile:
    magnitude = abs(x)
    guess = (magnitude.log() * (1 / 3)).exp()
    refined = guess + (magnitude / (guess * guess) - guess) * (1 / 3)
    return floats.with_sign_of(guess.eq(magnitude).select(magnitude, refined), x)


def power(base: Lanes, exponent: Lanes) -> Tile:
    x = base.tile
    known = None if exponent.constant is None else float(exponent.constant)
    if known in (1, 2, 3, 4):
        return constant_power(x, int(known))
    if known == -1:
        return 1 / x
    if known in (0.5, -0.5):
        root = x.eq(-math.inf).select(math.inf, x.eq(0).select(0, x.sqrt()))
        return root if known > 0 else 1 / root
    if base.constant is not None and 0 < float(base.constant) < math.inf and base.constant != 1:
        return Tile.on_vector_unit(partial(_power_of, float(base.constant)), exponent.tile)
    return Tile.on_vector_unit(_power, x, exponent.tile)


def _power_of(base: float, y: Tile) -> Tile:
    """A known base, such as an optimiser's decay, has its logarithm worked out here."""
    fraction, octaves = math.frexp(log := math.log(base))
    high = math.ldexp(round(fraction * 2**12), octaves - 12)
    rough = y * log
    return (abs(rough) < _EXP_RANGE).select(_exp_of_product(y, high, log - high), rough.exp())


def _power(x: Tile, y: Tile) -> Tile:
    """C's pow."""
    magnitude = abs(x)
    rough = y * magnitude.log()
    precise = _exp_of_product(y, *_extended_log(magnitude))
    result = (abs(rough) < _EXP_RANGE).select(precise, rough.exp())
    is_whole, half = y.floor().eq(y), y * 0.5
    result = (is_whole & half.floor().ne(half)).select(floats.with_sign_of(result, x), result)
    result = (~is_whole & (x < 0) & (x > -math.inf)).select(math.nan, result)
    return (y.eq(0) | x.eq(1) | (x.eq(-1) & abs(y).eq(math.inf))).select(1, result)


def _exp_of_product(y: Tile, log_high: Tile | float, log_low: Tile | float) -> Tile:
    """y log x is carried as a sum, as exp turns its absolute error into a relative one."""
    y_high = leading_half(y)
    high, low = y_high * log_high, (y - y_high) * log_high + y * log_low
    whole, exponent = floats.nearest_integer((high + low) * (1 / _LN2))
    return floats.scale(((high - whole * _LN2_HIGH) + (low - whole * _LN2_LOW)).exp(), exponent)


def _extended_log(x: Tile) -> tuple[Tile, Tile]:
    """log x to 29 bits, as 12 bits and the rest: log m = 2 atanh s, for s = (m - 1) / (m + 1)."""
    m, exponent = floats.decompose(x, math.sqrt(0.5))
    f = m - 1
    s = f / (m + 1)
    s_high, f_high = leading_half(s), leading_half(f)
    head = s_high * 2
    s_low = (f - head - s_high * f_high - s_high * (f - f_high)) / (m + 1)
    octaves, square = exponent.to("f32"), s * s
    tail = s * square * polynomial(square, _ATANH) + (s_low * 2 + octaves * _LN2_LOW)
    high = leading_half(octaves * _LN2_HIGH + head + tail)
    return high, (octaves * _LN2_HIGH - high) + head + tail
