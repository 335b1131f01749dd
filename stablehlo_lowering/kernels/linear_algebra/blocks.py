"""Cutting, joining and multiplying batches of matrices, [batch, rows, columns].

`transposed`, `adjoint`, `band` and `identity` also serve a routine's one matrix.
"""

from __future__ import annotations

import functools
import math

from stablehlo_lowering.frontend.importer import Attributes
from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.complex.planes import flatten
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.ir.graph import Type, Value, emit
from stablehlo_lowering.ir.sizes import round_up
from stablehlo_lowering.kernels.linear_algebra.numbers import (
    conjugate,
    over,
    power_of_two_below,
    size,
    times,
)

_BATCHED_PRODUCT = Attributes(
    lhs_batching_dimensions=(0,),
    rhs_batching_dimensions=(0,),
    lhs_contracting_dimensions=(2,),
    rhs_contracting_dimensions=(1,),
)

transposed = ops.swap_last_axes


def product(a: Value, b: Value) -> Value:
    return emit(
        "stablehlo.dot_general",
        [a, b],
        Type((*a.shape[:2], b.shape[2]), a.dtype),
        dot_dimension_numbers=_BATCHED_PRODUCT,
        precision_config=("HIGHEST", "HIGHEST"),
    )


def adjoint(a: Value) -> Value:
    return conjugate(transposed(a))


def band(shape: tuple[int, ...]) -> Value:
    """The number of each element's diagonal: 0 for the main one, and 1 for that above."""
    return ops.iota(shape, len(shape) - 1) - ops.iota(shape, len(shape) - 2)


def identity(shape: tuple[int, ...], dtype: DType) -> Value:
    return ops.select(band(shape).eq(0), ops.full(shape, 1, dtype), 0)


def cut(a: Value, axis: int, at: int) -> tuple[Value, Value]:
    return ops.slice_axis(a, axis, 0, at), ops.slice_axis(a, axis, at, a.shape[axis])


def middle(length: int, panel: int) -> int:
    """Where to halve more than one panel, so that only the last panel falls short."""
    return round_up(length // 2, panel)


def padded(a: Value, *lengths: int) -> Value:
    """Pads the axes after the batch with zeros, to these lengths."""
    extra = [0, *(new - old for new, old in zip(lengths, a.shape[1:], strict=True))]
    return ops.pad(a, 0, [0] * a.rank, extra)


def rows_at(a: Value, indices: Value) -> Value:
    """The rows of each matrix, or the elements of each vector, in the order of `indices`."""
    steps = [None if axis == 1 else (axis, 1) for axis in range(a.rank)]
    starts = {1: (ops.broadcast(indices, a.shape, (0, 1)), a.shape[1] - 1)}
    return ops.lookup(a, a.shape, steps, starts)


class Scale:
    """Holds a power of two for each matrix, near its largest element."""

    def __init__(self, a: Value) -> None:
        largest = functools.reduce(Value.maximum, map(size, flatten([a])))
        self._factor = power_of_two_below(ops.reduce(largest, "maximum", (1, 2)))
        self.is_finite = self._factor < math.inf

    def remove(self, x: Value) -> Value:
        return over(x, ops.broadcast(self._factor, x.shape, [0]))

    def restore(self, x: Value) -> Value:
        return times(x, ops.broadcast(self._factor, x.shape, [0]))
