"""Divide and conquer for real tridiagonal and bidiagonal matrices, from the bottom up.

At first every position is a block that is solved. Each level joins all neighbouring blocks in
pairs, through the element that couples them. Vectors are the rows of a block-diagonal matrix.
"""

from __future__ import annotations

from typing import NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.kernels.linear_algebra import blocks, secular
from stablehlo_lowering.kernels.linear_algebra import matrix as m
from stablehlo_lowering.kernels.linear_algebra.numbers import (
    direction,
    epsilon,
    size,
    sqrt,
    with_sign_of,
)
from stablehlo_lowering.kernels.linear_algebra.routine import Routine, routine


class _Level(NamedTuple):
    """Masks for joining blocks of 2**level positions."""

    together: Value  # Pairs of positions in one joined block.
    is_joint: Value  # The last position of a first half.
    is_after_joint: Value
    is_last: Value


def _level(level: Value, is_present: Value) -> _Level:
    half, place = m.filled(level, 1) << level, m.positions(is_present.size)
    within = place & (half * 2 - 1)
    together = _pairs(is_present, place - within)
    ends = (within.eq(at) & is_present for at in (half - 1, half, half * 2 - 1))
    return _Level(together, *ends)


def _pairs(is_member: Value, group: Value) -> Value:
    shape = (group.size, group.size)
    theirs, own = (ops.select(is_member, group, outside) for outside in (-1, -2))
    return m.across(theirs, shape).eq(m.down(own, shape))


def _coupling(level: _Level, vectors: Value, before: Value, after: Value) -> Value:
    weights = ops.select(level.is_joint, before, m.only(level.is_after_joint, after))
    return m.times_column(vectors, weights)


def _rotation(vectors: Value, together: Value, takes_part: Value) -> Value:
    """Scales each row to length 1. Rows that take no part become the identity's."""
    unit, _ = m.unit_rows(m.only(together, vectors))
    unit = m.only(~(size(unit) < epsilon(unit.dtype) / 256), unit)  # The floors' traces.
    identity = ops.convert(blocks.band(unit.shape).eq(0), unit.dtype)
    return ops.select(m.down(takes_part, unit.shape), unit, identity)


def _sorted(keys: Value, is_present: Value, values: Value, *vectors: Value) -> list[Value]:
    """Orders values and their vectors by `keys`. The vectors come as rows, and go as columns."""
    shape, place = vectors[0].shape, m.positions(keys.size)
    rank = secular.ranks(keys, _pairs(is_present, m.filled(place, 0)))
    rank = ops.select(is_present, ops.convert(rank, dtypes.I32), place)
    goes_to = m.down(rank, shape).eq(m.across(place, shape))
    moves = ops.convert(goes_to, values.dtype)
    values = m.total(m.only(goes_to, m.down(values, shape)), 0)
    return [values, *(m.product(blocks.transposed(x), moves) for x in vectors)]


@routine(tiles=13)
def _merge_symmetric(
    present: Value,
    before: Value,
    after: Value,
    d: Value,
    q: Value,
    *,
    first: m.Index,
    last: m.Index,
) -> list[Value]:
    is_present = present.ne(0)

    def join(number: Value, d: Value, q: Value) -> list[Value]:
        level = _level(number, is_present)
        z, rank = _coupling(level, q, before, after), secular.ranks(d, level.together)
        roots, vectors = secular.solve(d, z, rank, level.together, squares=False)
        rotation = _rotation(vectors, level.together, is_present)
        return [m.only(is_present, roots), m.product(rotation, q)]

    d, q = m.loop(first, last, join, [d, blocks.transposed(q)])
    return _sorted(d, is_present, d, q)


@routine(tiles=13)
def _merge_singular(
    present: Value,
    before: Value,
    after: Value,
    d: Value,
    u: Value,
    v: Value,
    *,
    first: m.Index,
    last: m.Index,
) -> list[Value]:
    """Joins bidiagonal blocks. Each lacks its last row, so its last position holds a null vector.

    A join brings in the first half's last row. A rotation of the two null vectors leaves one that
    this row does not touch, and the other becomes the pole at 0.
    """
    is_present, shape = present.ne(0), u.shape

    def join(number: Value, d: Value, u: Value, v: Value) -> list[Value]:
        level = _level(number, is_present)

        def in_block(mask: Value, x: Value) -> Value:
            return m.total(m.only(level.together, m.across(m.only(mask, x), shape)), 1)

        z = _coupling(level, v, before, after)
        cos, sin, length = direction(in_block(level.is_joint, z), in_block(level.is_last, z))
        takes_part = in_block(level.is_joint, m.filled(d, 1)).ne(0) & ~level.is_last
        together = _pairs(takes_part, m.positions(d.size) >> (number + 1))
        rank = secular.ranks(ops.select(level.is_joint, -1, d), together)
        z = ops.select(level.is_joint, length, z)
        roots, vectors = secular.solve(d, z, rank, together, squares=True)

        at_joint, at_last = (m.across(x, shape) for x in (level.is_joint, level.is_last))
        poles = d + rank * secular.sliver(d.dtype, squares=True)
        left = _rotation(
            ops.select(at_joint, 1, vectors * m.across(poles, shape)), together, takes_part
        )
        right = _rotation(vectors, together, takes_part)
        shared = m.total(m.only(at_joint, right), 1)
        for at, of_pole, of_null in ((at_joint, cos, -sin), (at_last, sin, cos)):
            turned = ops.select(level.is_last, of_null, of_pole * shared)
            right = ops.select(level.together & at, m.down(turned, shape), right)
        return [ops.select(takes_part, roots, d), m.product(left, u), m.product(right, v)]

    d, u, v = m.loop(first, last, join, [d, blocks.transposed(u), blocks.transposed(v)])
    return _sorted(-d, is_present, d, u, v)


def _merge_all(
    merge: Routine, before: Value, after: Value, d: Value, bases: int, levels: int
) -> list[Value]:
    """Joins blocks at every level. The low levels run on chip, on the diagonal blocks alone."""
    (batch, n), leaf = d.shape, merge.panel(d.dtype)
    vectors = [ops.full(d.shape, 1, dtypes.I32), before, after, d]
    if n <= leaf:
        identity = blocks.identity((batch, n, n), d.dtype)
        return merge(*vectors, *[identity] * bases, first=0, last=levels)
    count, low = ceil_divide(n, leaf), leaf.bit_length() - 1
    pieces = [ops.reshape(blocks.padded(x, count * leaf), (batch * count, leaf)) for x in vectors]
    identity = blocks.identity((batch * count, leaf, leaf), d.dtype)
    d, *leaves = merge(*pieces, *[identity] * bases, first=0, last=low)

    def on_diagonal(x: Value) -> Value:
        shape = (batch, count * leaf, count, leaf)
        is_own = (ops.iota(shape, 1) >> low).eq(ops.iota(shape, 2))
        rows = ops.broadcast(ops.reshape(x, (batch, count * leaf, leaf)), shape, (0, 1, 3))
        whole = ops.reshape(ops.select(is_own, rows, 0), (batch, count * leaf, count * leaf))
        return ops.slice_(whole, (0, 0, 0), (batch, n, n))

    d = ops.slice_axis(ops.reshape(d, (batch, count * leaf)), 1, 0, n)
    return merge(*vectors[:3], d, *map(on_diagonal, leaves), first=low, last=levels)


def _delayed(x: Value) -> Value:
    return ops.pad(x, 0, (0, 1), (0, -1))


def tridiagonal_eigh(main: Value, side: Value) -> list[Value]:
    """Gives rising eigenvalues, and vectors. The elements must be near 1, and `side` end in 0."""
    earlier = _delayed(side)
    before, after = sqrt(size(side)), with_sign_of(sqrt(size(earlier)), earlier)
    torn = main - size(side) - size(earlier)
    return _merge_all(_merge_symmetric, before, after, torn, 1, (main.shape[1] - 1).bit_length())


def bidiagonal_svd(main: Value, side: Value) -> list[Value]:
    """Gives falling singular values, U and V. The elements must be near 1, and `side` end in 0."""
    before, after = (x * secular.SINGULAR_SCALE for x in (main, _delayed(side)))
    none, levels = ops.full(main.shape, 0, main.dtype), main.shape[1].bit_length()
    values, u, v = _merge_all(_merge_singular, before, after, none, 2, levels)
    return [values / secular.SINGULAR_SCALE, u, v]
