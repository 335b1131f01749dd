"""The terms in which a routine works on one matrix, and on its vectors and scalars.

Beside elementwise operations and reductions, they are the operations "spread", "transposed",
"take", "put", "product" and "loop". Only `batched.py` and the routine's kernel ever see those.

Shapes are fixed, so a routine picks the part that it works on with masks. On chip, every axis is
padded with zeros, and true lengths are only known at run time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.complex.planes import flat_types, flatten, unflatten
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.ir.graph import Operand, Type, Value, emit, emit_many, full
from stablehlo_lowering.kernels.linear_algebra.numbers import (
    nonzero,
    on_planes,
    over,
    size,
    sqrt,
    squared,
)

Index = Value | int
Shape = tuple[int, ...]

_LARGE = 1 << 16  # Elements of a matrix from which the library may be the faster with a vector.


def _index(index: Index) -> Value:
    return full((), index, dtypes.I32)


def zeros(length: int, dtype: DType) -> Value:
    return full((length,), 0, dtype)


def positions(length: int) -> Value:
    return ops.iota((length,), 0)


def _spread(vector: Value, shape: Shape, axis: int) -> Value:
    return on_planes(lambda x: emit("spread", [x], Type(shape, x.dtype), axis=axis), vector)


def down(vector: Value, shape: Shape) -> Value:
    """A matrix in which every column is `vector`."""
    return _spread(vector, shape, 0)


def across(vector: Value, shape: Shape) -> Value:
    """A matrix in which every row is `vector`."""
    return _spread(vector, shape, 1)


def band(shape: Shape) -> Value:
    """The number of each element's diagonal: 0 for the main one, and 1 for that above."""
    return across(positions(shape[1]), shape) - down(positions(shape[0]), shape)


def transposed(a: Value) -> Value:
    return on_planes(lambda x: emit("transposed", [x], Type(x.shape[::-1], x.dtype)), a)


def take(a: Value, axis: int, index: Index, length: int | None = None) -> Value:
    """A row, a column or a vector's element. The index is clamped.

    With a `length`, that many rows or columns. Only a matrix too large for the chip may ask so.
    """
    shape = (*a.shape[:axis], *([length] if length else []), *a.shape[axis + 1 :])
    return on_planes(lambda x: emit("take", [x, _index(index)], Type(shape, x.dtype), axis=axis), a)


def put(a: Value, axis: int, index: Index, piece: Value) -> Value:
    """`a` with what `take` would give replaced. The index of a single piece must be in range."""
    return on_planes(lambda x, y: emit("put", [x, _index(index), y], x.type, axis=axis), a, piece)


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
    return product(a, v) if a.size >= _LARGE else total(a * across(v, a.shape), 1)


def row_times(v: Value, a: Value) -> Value:
    return product(v, a) if a.size >= _LARGE else total(down(v, a.shape) * a, 0)


def product(a: Value, b: Value) -> Value:
    """One of them may be a vector if the other is too large for the chip."""
    type_ = Type((*a.shape[:-1], *b.shape[1:]), a.dtype)

    def of_reals(x: Value, y: Value) -> Value:
        return emit("product", [x, y], Type(type_.shape, x.dtype))

    if not dtypes.is_complex(a.dtype):
        return of_reals(a, b)
    p, q, r, s = flatten([a, b])
    planes = [of_reals(p, r) - of_reals(q, s), of_reals(p, s) + of_reals(q, r)]
    return unflatten(planes, [type_])[0]


def loop(
    start: Index, stop: Index, body: Callable[..., Iterable[Value]], carries: Sequence[Value]
) -> list[Value]:
    """Runs `carries = body(i, *carries)` for i in range(start, stop).

    If the bounds depend on the matrix, it may be taken through further trips for the sake of others
    in its batch, and these must do it no harm. Masks cannot be carried.
    """
    types = [x.type for x in carries]

    def on_reals(i: Value, *planes: Value) -> list[Value]:
        return flatten(body(i, *unflatten(planes, types)))

    regions, captured = ops.close_over([on_reals], [ops.COUNTER, *flat_types(types)])
    operands = [_index(start), _index(stop), *flatten(carries), *captured]
    return unflatten(emit_many("loop", operands, flat_types(types), regions=regions), types)


def filled(model: Value, number: Operand) -> Value:
    return full(model.shape, number, model.dtype)
