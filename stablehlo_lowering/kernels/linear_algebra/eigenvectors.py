"""`eig`: reorder, balance, find the Schur form, and substitute back for its eigenvectors."""

from __future__ import annotations

import math

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.complex.planes import join, split
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.linear_algebra import blocks, schur
from stablehlo_lowering.kernels.linear_algebra import matrix as m
from stablehlo_lowering.kernels.linear_algebra.numbers import (
    conjugate,
    epsilon,
    nan_unless,
    over,
    power_of_two_below,
    quotient,
    real,
    size,
    sqrt,
    squared,
    times,
    tiny,
)
from stablehlo_lowering.kernels.linear_algebra.reordering import Reordering
from stablehlo_lowering.kernels.linear_algebra.routine import routine

_BALANCING_ROUNDS = 48
_WIDEST_STRETCH = 2.0**60


@routine(tiles=7)
def _balance(a: Value, block_numbers: Value) -> list[Value]:
    """D^-1 a D and the diagonal of D, whose powers of two make each row as large as its column.

    Only the blocks on the diagonal count, since they alone have a say in the eigenvalues. Balancing
    helps those and may harm the vectors, so it must shrink a block to be kept.
    """

    def stretched(a: Value, d: Value) -> Value:
        return times(a, m.across(d, a.shape) / m.down(d, a.shape))

    def within_blocks(x: Value) -> Value:
        return m.only(m.down(block_numbers, a.shape).eq(m.across(block_numbers, a.shape)), x)

    def improve(_: Value, d: Value) -> list[Value]:
        sizes = stretched(own, d)
        rows, columns = m.total(sizes, 1), m.total(sizes, 0)
        # All move at once, so each goes only half the way.
        step = power_of_two_below(sqrt(sqrt(rows) / sqrt(columns)) * math.sqrt(2))
        d = ops.select(rows.minimum(columns) > 0, d * step, d)
        return [d.minimum(_WIDEST_STRETCH).maximum(1 / _WIDEST_STRETCH)]

    own = within_blocks(size(a))
    (d,) = m.loop(0, _BALANCING_ROUNDS, improve, [m.filled(m.zeros(a.shape[0], own.dtype), 1)])
    surplus = m.total(stretched(own, d) * 4 - own, 1)
    d = ops.select(m.total(within_blocks(m.down(surplus, a.shape))) < 0, d, 1)
    return [stretched(a, d), d]


@routine(tiles=6)
def _vectors(t: Value, zh: Value, stretch: Value, *, n: m.Index) -> list[Value]:
    """The eigenvectors of D Z T Z^H D^-1, as rows of length 1 whose largest element is real."""
    shape, place, values = t.shape, m.positions(t.shape[0]), m.diagonal(t)
    least = (size(values) * epsilon(t.dtype)).maximum(tiny(t.dtype) / epsilon(t.dtype))

    def step(i: Value, x: Value) -> list[Value]:
        j = n - 1 - i
        gaps = values - m.element(values, j)
        gaps = ops.select(size(gaps) < least, ops.convert(least, t.dtype), gaps)
        found = m.only(place > j, quotient(m.row_times(m.row(t, j), x), gaps))
        found = ops.select(place.eq(j), 1, found)
        return [over(m.put(x, 0, j, found), m.across(size(found).maximum(1), shape))]

    (x,) = m.loop(0, n, step, [m.filled(t, 0)])
    rows, _ = m.unit_rows(
        times(m.product(blocks.transposed(x), conjugate(zh)), m.across(stretch, shape))
    )
    moduli, places = squared(rows), m.across(place, shape)
    is_largest = moduli.eq(m.down(m.largest(moduli, 1), shape))
    is_chosen = places.eq(m.down(m.smallest(ops.select(is_largest, places, place.size), 1), shape))
    chosen = m.total(m.only(is_chosen, rows), 1)
    rows *= m.down(over(conjugate(chosen), sqrt(squared(chosen))), shape)
    return [ops.select(is_chosen, ops.convert(real(rows), t.dtype), rows)]


def _with_real_symmetry(rows: Value, values: Value) -> Value:
    """Makes a real matrix's vectors real for real values, and conjugate for each pair."""
    (re, im), side = split(rows), ops.broadcast(split(values).im, rows.shape, (0, 1))
    partners = conjugate(ops.pad(rows, 0, (0, 1, 0), (0, -1, 0)))
    rows = ops.select(side < 0, partners, join(re, ops.select(side.eq(0), 0, im)))
    # At a repeated real value, the imaginary part that went may have been large.
    lengths = sqrt(ops.reduce(squared(rows), "add", [2]))
    return over(rows, ops.broadcast(lengths, rows.shape, (0, 1)))


def eig(a: Value) -> list[Value]:
    """Gives the eigenvalues, and the left and the right eigenvectors."""
    (batch, n, _), is_real = a.shape, not dtypes.is_complex(a.dtype)
    scale = blocks.Scale(a)
    a = schur.finite_part(a, scale)
    order = Reordering(a)
    a, stretch = _balance(order.apply(a), order.block_numbers)
    balanced_scale = blocks.Scale(a)
    t, zh, is_found = schur.scaled_schur(balanced_scale.remove(a))
    if is_real:
        t, zh = schur.split_pairs(join(*split(t)), join(*split(zh)))
    values = ops.slice_axis(ops.reshape(t, (batch, n * n)), 1, 0, n * n, n + 1)

    (right,) = _vectors(t, zh, stretch, n=n)
    # With its axes reversed, the adjoint of T is upper triangular too.
    (left,) = _vectors(
        ops.reverse(blocks.adjoint(t), (1, 2)), ops.reverse(zh, [1]), 1 / stretch, n=n
    )
    sides = [ops.reverse(left, [1]), right]
    if is_real:
        sides = [_with_real_symmetry(x, values) for x in sides]
    vectors = [order.restore_rows(blocks.transposed(x)) for x in sides]
    results = [scale.restore(balanced_scale.restore(values)), *vectors]
    return [nan_unless(is_found & scale.is_finite, x) for x in results]
