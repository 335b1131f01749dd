"""The terms in which a routine works on one matrix, and on its vectors and scalars.

Shapes are fixed, so a routine picks the part that it works on with masks. On chip, every axis is
padded with zeros, and true lengths are only known at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from stablehlo_lowering.ir import dtypes, in_kernel, ops
from stablehlo_lowering.ir.complex.planes import flatten, join, unflatten
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.ir.graph import Operand, Value, full
from stablehlo_lowering.kernels.linear_algebra.blocks import band
from stablehlo_lowering.kernels.linear_algebra.numbers import (
    nonzero,
    over,
    size,
    sqrt,
    squared,
)

Index = Value | int
Shape = tuple[int, ...]

_LARGE = 1 << 16  # Elements of a matrix from which the library may be the faster with a vector.


def zeros(length: int, dtype: DType) -> Value:
    return full((length,), 0, dtype)


def positions(length: int) -> Value:
    return ops.iota((length,), 0)


def down(vector: Value, shape: Shape) -> Value:
    """A matrix in which every column is `vector`."""
    return ops.broadcast(vector, shape, [0])


def across(vector: Value, shape: Shape) -> Value:
    """A matrix in which every row is `vector`."""
    return ops.broadcast(vector, shape, [1])


def take(a: Value, axis: int, index: Index, length: int | None = None) -> Value:
    """A row, a column or a vector's element. The index is clamped.

    With a `length`, that many rows or columns. Only a matrix too large for the chip may ask so.
    """
    kept = [x for x in range(a.rank) if x != axis or length]
    shape = [length if x == axis and length else a.shape[x] for x in kept]
    start = full((), index, dtypes.I32), a.shape[axis] - (length or 1)
    return ops.lookup(a, shape, [(x, 1) for x in kept], {axis: start})


def put(a: Value, axis: int, index: Index, piece: Value) -> Value:
    """Replaces the part of `a` that `take` would give. The index must be in range."""
    if piece.rank < a.rank:
        piece = ops.reshape(piece, (*a.shape[:axis], 1, *a.shape[axis + 1 :]))
    return ops.update(
        a, piece, [full((), index, dtypes.I32) if x == axis else 0 for x in range(a.rank)]
    )


def row(a: Value, index: Index) -> Value:
    return take(a, 0, index)


def column(a: Value, index: Index) -> Value:
    return take(a, 1, index)


def element(vector: Value, index: Index) -> Value:
    return take(vector, 0, index)


def swapped(a: Value, axis: int, i: Index, j: Index) -> Value:
    return put(put(a, axis, i, take(a, axis, j)), axis, j, take(a, axis, i))


def only(mask: Value, a: Value) -> Value:
    return ops.select(mask, a, 0)


def total(a: Value, axis: int = 0) -> Value:
    return ops.reduce(a, "add", [axis])


def largest(a: Value, axis: int = 0) -> Value:
    return ops.reduce(a, "maximum", [axis])


def smallest(a: Value, axis: int = 0) -> Value:
    return ops.reduce(a, "minimum", [axis])


def diagonal(a: Value, number: int = 0) -> Value:
    """Each row's element on that diagonal, or 0."""
    return total(only(band(a.shape).eq(number), a), 1)


def first_largest(scores: Value, start: Index) -> Value:
    """The first position from `start` on with the highest score. No score is negative."""
    place = positions(scores.size)
    is_open = place >= start
    is_best = is_open & ~(scores < largest(only(is_open, scores)))
    return smallest(ops.select(is_best, place, scores.size - 1))


def unit_rows(a: Value) -> tuple[Value, Value]:
    """The rows divided by their lengths, and those lengths. No square overflows."""
    scale = largest(size(a), 1)
    a = over(a, down(nonzero(scale), a.shape))
    length = sqrt(total(squared(a), 1))
    return over(a, down(nonzero(length), a.shape)), length * scale


def outer(u: Value, v: Value) -> Value:
    shape = (u.size, v.size)
    return down(u, shape) * across(v, shape)


def times_column(a: Value, v: Value) -> Value:
    if a.size < _LARGE:
        return total(a * across(v, a.shape), 1)
    return ops.reshape(product(a, down(v, (v.size, 1))), a.shape[:1])


def row_times(v: Value, a: Value) -> Value:
    if a.size < _LARGE:
        return total(down(v, a.shape) * a, 0)
    return ops.reshape(product(across(v, (1, v.size)), a), a.shape[1:])


def product(a: Value, b: Value) -> Value:
    times = in_kernel.product
    if not dtypes.is_complex(a.dtype):
        return times(a, b)
    p, q, r, s = flatten([a, b])
    return join(times(p, r) - times(q, s), times(p, s) + times(q, r))


def loop(
    start: Index, stop: Index, body: Callable[..., Iterable[Value]], carries: Sequence[Value]
) -> list[Value]:
    """Runs `carries = body(i, *carries)` for i in range(start, stop).

    If the bounds depend on the matrix, it may be taken through further trips for the sake of others
    in its batch, and these must do it no harm. No carry may become equal to another.
    """
    types = [x.type for x in carries]

    def on_reals(i: Value, *planes: Value) -> list[Value]:
        return flatten(body(i, *unflatten(planes, types)))

    # Bounds that depend on the matrix are taken to lead once along its longest side.
    marks = {"likely_trips": max(n for x in types for n in x.shape), "needs_no_copies": True}
    return unflatten(in_kernel.loop((start, stop, 1), on_reals, flatten(carries), **marks), types)


def filled(model: Value, number: Operand) -> Value:
    return full(model.shape, number, model.dtype)
