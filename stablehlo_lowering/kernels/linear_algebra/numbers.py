"""Elementwise helpers that treat real and complex arrays alike."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.complex.planes import flatten, join, split
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.ir.graph import Operand, Value


def on_planes(function: Callable[..., Value], *zs: Value) -> Value:
    """Applies a function of real arrays to the real parts, and then to any imaginary ones."""
    if not dtypes.is_complex(zs[0].dtype):
        return function(*zs)
    return join(*(function(*parts) for parts in zip(*map(split, zs), strict=True)))


def real(z: Value) -> Value:
    return split(z).re


def conjugate(z: Value) -> Value:
    return join(split(z).re, -split(z).im) if dtypes.is_complex(z.dtype) else z


def times(z: Value, factor: Operand) -> Value:
    """Multiplies by a real factor."""
    return on_planes(lambda x: x * factor, z)


def over(z: Value, divisor: Operand) -> Value:
    """Divides by a real divisor."""
    return on_planes(lambda x: x / divisor, z)


def quotient(z: Value, divisor: Value) -> Value:
    """Divides in much less code than a complex `divide`, as it takes no care of infinities."""
    if not dtypes.is_complex(z.dtype):
        return z / divisor
    scale = size(divisor)
    unit = over(divisor, scale)
    return over(z * over(conjugate(unit), squared(unit)), scale)


def size(z: Value) -> Value:
    """|re| + |im|, which is within a factor of 1.5 of the modulus, and needs no square."""
    return functools.reduce(Value.__add__, (ops.apply("abs", x) for x in flatten([z])))


def squared(z: Value) -> Value:
    """The square of the modulus."""
    return functools.reduce(Value.__add__, (x * x for x in flatten([z])))


def sqrt(x: Value) -> Value:
    return ops.apply("sqrt", x)


def with_sign_of(x: Value, model: Value) -> Value:
    return ops.select(model < 0, -x, x)


def nonzero(x: Value) -> Value:
    """Replaces 0 by 1, which makes a safe divisor."""
    return ops.select(x.eq(0), 1, x)


def direction(x: Value, y: Value) -> tuple[Value, Value, Value]:
    """The unit vector along (x, y), or (1, 0) if there is none, and the length."""
    scale = size(x) + size(y)
    x, y = ops.select(scale.eq(0), 1, over(x, nonzero(scale))), over(y, nonzero(scale))
    length = sqrt(squared(x) + squared(y))
    return over(x, length), over(y, length), length * scale


def epsilon(dtype: DType) -> float:
    """The largest relative error of one rounding."""
    return float(np.finfo(dtype).eps) / 2


def tiny(dtype: DType) -> float:
    return float(np.finfo(dtype).tiny)


def bits_of(x: Value) -> Value:
    """Integers in the same order as the positive floats `x`."""
    return ops.bitcast(x, np.dtype(f"int{dtypes.bits(x.dtype)}"))


def power_of_two_below(x: Value) -> Value:
    """A scale that divides without rounding. It is never 0, and is finite only if `x` is."""
    mantissa = int(np.finfo(x.dtype).nmant)
    exponent = (1 << dtypes.bits(x.dtype) - 1) - (1 << mantissa)
    return ops.bitcast(bits_of(x) & exponent, x.dtype).maximum(tiny(x.dtype))


def nan_unless(is_sound: Value, z: Value) -> Value:
    """Fills with NaN where `is_sound`, which has the leading axes of `z`, is false."""
    mask = ops.broadcast(is_sound, z.shape, range(is_sound.rank))
    return on_planes(lambda x: ops.select(mask, x, math.nan), z)
