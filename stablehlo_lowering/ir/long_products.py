"""Products of many floats, in any order.

A part of a product may overflow where no running product does, and 0 times that is NaN. So each
factor is split into a fraction near 1 and a power of two, whose exponents are added as integers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import F64, I32, I64, DType
from stablehlo_lowering.ir.graph import Graph, Value
from stablehlo_lowering.ir.patterns import named, returns

Combine = Callable[[Sequence[Value], Sequence[Value], Graph], Sequence[Value]]

_MOST_IN_ORDER = 16  # So few factors are multiplied one after the other.
_MOST_FRACTIONS = 64  # Each is below 2, so their product is far from overflowing.
_A, _B, _C, _D = map(named, "abcd")
_COMPLEX_PRODUCT = _A * _C - _B * _D, _A * _D + _B * _C  # Of a + bi and c + di.


def is_product(body: Graph) -> bool:
    """Whether it multiplies two floats, or two complex numbers that are given as planes."""
    if not dtypes.is_float(body.results[0].dtype):
        return False
    return ops.reduction_kind(body) == "multiply" or returns(body, "abcd", _COMPLEX_PRODUCT)


def reduce_in_range(x: Value, kind: str, axes: Iterable[int]) -> Value:
    """Reduces as `ops.reduce` does, but a product leaves the range only if one in order would."""
    axes = sorted(axes)
    count = math.prod(x.shape[axis] for axis in axes)
    if kind != "multiply" or not dtypes.is_float(x.dtype) or count <= 2:
        return ops.reduce(x, kind, axes)
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape, last = [x.shape[axis] for axis in kept], len(kept)
    rows = ops.widen(ops.reshape(ops.transpose(x, [*kept, *axes]), [*shape, count]))
    if count <= _MOST_IN_ORDER:
        return ops.convert(reduce(Value.__mul__, ops.unstack(rows, last)), x.dtype)

    exponent = ops.full(shape, 0, _exponent_type(rows.dtype, count))
    while (length := rows.shape[last]) > 1:
        run = min(length, _MOST_FRACTIONS)
        rows = ops.pad(rows, 1, [0] * rows.rank, [*[0] * last, -length % run])
        rows, exponents = _split([rows], exponent.dtype)
        exponent += ops.reduce(exponents, "add", [last])
        runs = ops.reshape(rows, [*shape, rows.shape[last] // run, run])
        rows = ops.reduce(runs, "multiply", [last + 1])
    return ops.convert(_joined(_normalised([ops.reshape(rows, shape)], exponent))[0], x.dtype)


def combine_in_range(
    combine: Combine, xs: Sequence[Value], inits: Sequence[Value], body: Graph, count: int
) -> Sequence[Value]:
    """`combine(xs, inits, body)`, which may bracket its `count` elements in any way."""
    if not is_product(body):
        return combine(xs, inits, body)
    wide = dtypes.total_type(xs[0].dtype)
    exponent_type = _exponent_type(wide, count)

    def multiply(*parts: Value) -> list[Value]:
        (*a, first), (*b, second) = parts[: len(xs) + 1], parts[len(xs) + 1 :]
        return _normalised(body(*a, *b) if len(xs) == 2 else [a[0] * b[0]], first + second)

    factors, ones = (_split([*map(ops.widen, planes)], exponent_type) for planes in (xs, inits))
    region = ops.scalar_function(multiply, [x.dtype for x in factors] * 2)
    return [ops.convert(x, xs[0].dtype) for x in _joined(combine(factors, ones, region))]


def _exponent_type(dtype: DType, count: int) -> DType:
    return I32 if 2 * np.finfo(dtype).maxexp * count <= dtypes.highest(I32) else I64


def _split(planes: Sequence[Value], exponent_type: DType) -> list[Value]:
    """The fraction's planes, and then the exponent. A subnormal number takes both steps."""
    *fraction, exponent = _normalised(planes, ops.full(planes[0].shape, 0, exponent_type))
    return _normalised(fraction, exponent)


def _normalised(planes: Sequence[Value], exponent: Value) -> list[Value]:
    """Moves the larger plane's exponent into `exponent`. Zero, infinity and NaN stay such."""
    dtype = planes[0].dtype
    form, size = np.finfo(dtype), reduce(Value.maximum, (ops.apply("abs", x) for x in planes))
    field = ops.convert(ops.bitcast(size, I64 if dtype == F64 else I32) >> form.nmant, I32)
    own = (field - (form.maxexp - 1)).maximum(form.minexp).minimum(-form.minexp)
    scale = _power_of_two(-own, dtype)
    return [*(x * scale for x in planes), exponent + ops.convert(own, exponent.dtype)]


def _joined(parts: Sequence[Value]) -> list[Value]:
    """Two factors reach past both ends of the type's range."""
    *fraction, exponent = parts
    dtype = fraction[0].dtype
    reach = -2 * np.finfo(dtype).minexp
    exponent = ops.convert(exponent.maximum(-reach).minimum(reach), I32)
    half = ops.apply("shift_right_arithmetic", exponent, 1)
    first, second = (_power_of_two(x, dtype) for x in (half, exponent - half))
    return [x * first * second for x in fraction]


def _power_of_two(exponent: Value, dtype: DType) -> Value:
    form = np.finfo(dtype)
    field = ops.convert(exponent + (form.maxexp - 1), I64 if dtype == F64 else I32)
    return ops.bitcast(field << form.nmant, dtype)
