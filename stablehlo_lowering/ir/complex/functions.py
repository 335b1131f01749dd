"""Elementwise functions of complex numbers, on planes. Branch cuts are C's.

The formulas avoid overflow on the way to a finite result, and cancellation near zero.
"""

import math
from collections.abc import Callable
from functools import partial

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.complex.planes import Planes
from stablehlo_lowering.ir.graph import Operand, Value, full
from stablehlo_lowering.ir.ops import select

_abs, _sqrt, _exp, _expm1, _log, _log1p, _sin, _cos, _atan2 = (
    partial(ops.apply, name)
    for name in (
        "abs", "sqrt", "exponential", "exponential_minus_one", "log", "log_plus_one", "sine",
        "cosine", "atan2",
    )
)  # fmt: skip

_TANH_SATURATES = 20


def _where(mask: Value, on_true: tuple[Operand, Operand], on_false: Planes) -> Planes:
    return Planes(*(select(mask, a, b) for a, b in zip(on_true, on_false, strict=True)))


def _equals(z: Planes, real: float) -> Value:
    return z.re.eq(real) & z.im.eq(0)


def _with_sign_of(magnitude: Value, x: Value) -> Value:
    return select(
        ops.bitcast(x, dtypes.I64 if x.dtype == dtypes.F64 else dtypes.I32) < 0,
        -magnitude,
        magnitude,
    )


def _times_i(z: Planes) -> Planes:
    return Planes(-z.im, z.re)


def _over_i(z: Planes) -> Planes:
    return Planes(z.im, -z.re)


def add(z: Planes, w: Planes) -> Planes:
    return Planes(z.re + w.re, z.im + w.im)


def subtract(z: Planes, w: Planes) -> Planes:
    return Planes(z.re - w.re, z.im - w.im)


def negate(z: Planes) -> Planes:
    return Planes(-z.re, -z.im)


def multiply(z: Planes, w: Planes) -> Planes:
    return Planes(z.re * w.re - z.im * w.im, z.re * w.im + z.im * w.re)


def divide(z: Planes, w: Planes) -> Planes:
    """Smith's method: both numbers are turned so that the divisor's real part is the larger."""
    is_steep = _abs(w.re) < _abs(w.im)
    (a, b), (c, d) = (_where(is_steep, _over_i(x), x) for x in (z, w))
    ratio = select(_abs(c).eq(_abs(d)), ops.apply("sign", c) * ops.apply("sign", d), d / c)
    norm = c + d * ratio
    return _where(c.eq(0), (a / c, b / c), Planes((a + b * ratio) / norm, (b - a * ratio) / norm))


def _sides(z: Planes) -> tuple[Value, Value, Value]:
    """The larger and the smaller magnitude of the parts, and the square of their ratio."""
    a, b = _abs(z.re), _abs(z.im)
    larger, smaller = (
        select(b.eq(math.inf), b, select(a.eq(math.inf), a, a.maximum(b))),
        a.minimum(b),
    )
    ratio = select(larger.eq(0) | larger.eq(math.inf), 0, smaller / larger)
    return larger, smaller, ratio * ratio


def magnitude(z: Planes) -> Value:
    larger, _, square = _sides(z)
    return larger * _sqrt(square + 1)


def sign(z: Planes) -> Planes:
    length = magnitude(z)
    return _where(length.eq(0), (0, 0), Planes(z.re / length, z.im / length))


def sqrt(z: Planes) -> Planes:
    is_huge = _sides(z)[0] > 2.0**64
    a, b = _where(is_huge, (z.re * 0.25, z.im * 0.25), z)
    major = _sqrt((_abs(a) + magnitude(Planes(a, b))) * 0.5)
    major = select(_abs(b).eq(math.inf), math.inf, select(is_huge, major * 2, major))
    minor = select(major.eq(0) | _abs(b).eq(math.inf), major, _abs(z.im) / major * 0.5)
    re, im = _where(a < 0, (minor, major), Planes(major, minor))
    return Planes(re, _with_sign_of(im, z.im))


def rsqrt(z: Planes) -> Planes:
    root = sqrt(z)
    length = magnitude(root)
    result = Planes(root.re / length / length, -root.im / length / length)
    return _where(length.eq(math.inf), (0, 0), _where(length.eq(0), (math.inf, math.nan), result))


def _times_exp(factor: Value, x: Value) -> Value:
    """factor * e^x, which may be finite where e^x is not."""
    whole, root = _exp(x), _exp(x * 0.5)
    product = select(whole.eq(math.inf), factor * root * root, factor * whole)
    return select(factor.eq(0), factor, product)


def exp(z: Planes) -> Planes:
    return Planes(_times_exp(_cos(z.im), z.re), _times_exp(_sin(z.im), z.re))


def exp2(z: Planes) -> Planes:
    return exp(Planes(z.re * math.log(2), z.im * math.log(2)))


def expm1(z: Planes) -> Planes:
    plain, half_sine = exp(z), _sin(z.im * 0.5)
    near_zero = _expm1(z.re) * _cos(z.im) - half_sine * half_sine * 2
    return Planes(select(z.re < 1, near_zero, plain.re - 1), plain.im)


def log(z: Planes) -> Planes:
    larger, smaller, square = _sides(z)
    is_near_one = (larger > 0.5) & (larger < 2)
    excess = select(is_near_one, (larger - 1) * (larger + 1) + smaller * smaller, square)
    return Planes(select(is_near_one, 0, _log(larger)) + _log1p(excess) * 0.5, _atan2(z.im, z.re))


def log2(z: Planes) -> Planes:
    return Planes(*(part / math.log(2) for part in log(z)))


def log1p(z: Planes) -> Planes:
    plain = log(Planes(z.re + 1, z.im))
    near_zero = _log1p(z.re * (z.re + 2) + z.im * z.im) * 0.5
    return Planes(select(_sides(z)[0] < 0.5, near_zero, plain.re), plain.im)


def power(z: Planes, w: Planes) -> Planes:
    result = _where(_equals(z, 0) & (w.re > 0) & w.im.eq(0), (0, 0), exp(multiply(w, log(z))))
    return _where(_equals(w, 0) | _equals(z, 1), (1, 0), result)


def cbrt(z: Planes) -> Planes:
    length, angle = ops.apply("cbrt", magnitude(z)), _atan2(z.im, z.re) / 3
    return Planes(length * _cos(angle), length * _sin(angle))


def logistic(z: Planes) -> Planes:
    one = Planes(*(full(z.re.shape, part, z.re.dtype) for part in (1, 0)))
    return divide(one, add(one, exp(negate(z))))


def _hyperbolic(with_cosh: Value, with_sinh: Value, x: Value) -> Planes:
    """(with_cosh * cosh x, with_sinh * sinh x)."""
    size = _abs(x)
    deficit = _expm1(size * -2) * 0.5
    odd = with_sinh * _with_sign_of(-deficit, x)
    return Planes(_times_exp(with_cosh * (deficit + 1), size), _times_exp(odd, size))


def sine(z: Planes) -> Planes:
    return _hyperbolic(_sin(z.re), _cos(z.re), z.im)


def cosine(z: Planes) -> Planes:
    return _hyperbolic(_cos(z.re), -_sin(z.re), z.im)


def tanh(z: Planes) -> Planes:
    sin, cos, size = _sin(z.im), _cos(z.im), _abs(z.re)
    one = full(size.shape, 1, size.dtype)
    cosh, sinh = _hyperbolic(one, one, z.re)
    norm = sinh * sinh + cos * cos
    saturated = _with_sign_of(one, z.re), sin * cos * 4 * _exp(size * -2)
    plain = Planes(sinh * cosh / norm, sin * cos / norm)
    result = _where((size > _TANH_SATURATES) & sin.eq(sin), saturated, plain)
    return _where(size.eq(math.inf) & sin.ne(sin), (saturated[0], 0), result)


def tangent(z: Planes) -> Planes:
    return _over_i(tanh(_times_i(z)))


def atan2(y: Planes, x: Planes) -> Planes:
    return _over_i(log(divide(add(x, _times_i(y)), sqrt(add(multiply(x, x), multiply(y, y))))))


def compare(z: Planes, w: Planes, direction: str) -> Value:
    """The order is lexicographic."""
    if direction in ("EQ", "NE"):
        equal = z.re.eq(w.re) & z.im.eq(w.im)
        return equal if direction == "EQ" else ~equal
    re, im = (
        ops.apply("compare", a, b, dtype=dtypes.BOOL, direction=direction, total_order=False)
        for a, b in zip(z, w, strict=True)
    )
    return select(z.re.eq(w.re), im, re)


def maximum(z: Planes, w: Planes) -> Planes:
    return _where(compare(z, w, "GE"), z, w)


def minimum(z: Planes, w: Planes) -> Planes:
    return _where(compare(z, w, "LE"), z, w)


# The operations from complex numbers to a complex number.
FUNCTIONS: dict[str, Callable[..., Planes]] = {
    "add": add,
    "subtract": subtract,
    "multiply": multiply,
    "divide": divide,
    "power": power,
    "negate": negate,
    "sign": sign,
    "maximum": maximum,
    "minimum": minimum,
    "clamp": lambda low, z, high: minimum(maximum(z, low), high),
    "sqrt": sqrt,
    "rsqrt": rsqrt,
    "cbrt": cbrt,
    "exponential": exp,
    "exp2": exp2,
    "exponential_minus_one": expm1,
    "log": log,
    "log2": log2,
    "log_plus_one": log1p,
    "logistic": logistic,
    "tanh": tanh,
    "sine": sine,
    "cosine": cosine,
    "tan": tangent,
    "atan2": atan2,
}
