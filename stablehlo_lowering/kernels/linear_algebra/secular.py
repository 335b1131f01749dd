"""The eigenproblem of D + z z^T with a diagonal D, for many diagonal blocks at once.

The eigenvalues are the roots of 1 + sum(z^2 / (d - x)), one above each pole d. Following Gu and
Eisenstat, z is then computed anew from the roots, which makes the vectors orthogonal however close
the roots are.

LAPACK first deflates: it takes out equal poles and tiny weights, so that its shapes depend on the
data. Here each pole is instead moved up by a sliver for each pole below it, and each weight has a
floor. Both are far below a rounding error. The slivers only ever enter differences of poles.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.linear_algebra import blocks
from stablehlo_lowering.kernels.linear_algebra import matrix as m
from stablehlo_lowering.kernels.linear_algebra.numbers import (
    bits_of,
    epsilon,
    size,
    sqrt,
    tiny,
    with_sign_of,
)

# A singular value problem must be scaled to this, so that the squares of slivers stay normal.
SINGULAR_SCALE = 2.0**32
_BEYOND_ROOTS = 2.0**110


class Solution(NamedTuple):
    """Root i belongs to pole i, and row i of `vectors` to it. Rows are not yet of length 1."""

    roots: Value
    vectors: Value


def sliver(dtype: DType, *, squares: bool) -> float:
    return float(epsilon(dtype) ** 1.5) / 4 * (SINGULAR_SCALE if squares else 1)


def ranks(keys: Value, together: Value) -> Value:
    """How many of the keys that each is `together` with sort before it. Ties keep their order."""
    theirs, own = m.across(keys, together.shape), m.down(keys, together.shape)
    is_before = (theirs < own) | (theirs.eq(own) & (blocks.band(together.shape) < 0))
    return m.total(ops.convert(together & is_before, keys.dtype), 1)


def solve(d: Value, z: Value, rank: Value, together: Value, *, squares: bool) -> Solution:
    """Finds the roots. `together` pairs the poles of a block. `squares` squares D and the roots."""
    shape = together.shape
    step = sliver(d.dtype, squares=squares)
    floor = 4 * step
    weights = size(z).maximum(floor)
    weights *= weights

    def gaps_from(origin: Value, origin_rank: Value) -> Value:
        """Each pole less each root's origin, to full relative precision."""
        gaps = m.across(d, shape) - m.down(origin, shape)
        gaps += (m.across(rank, shape) - m.down(origin_rank, shape)) * step
        if squares:
            gaps *= m.across(d + rank * step, shape) + m.down(origin + origin_rank * step, shape)
        return ops.select(together, gaps, math.inf)

    def secular(gaps: Value, offset: Value) -> Value:
        return 1 + m.total(m.across(weights, shape) / (gaps - m.down(offset, shape)), 1)

    # Each root is an offset from the nearer of the poles around it.
    own_gaps = gaps_from(d, rank)
    is_above = together & (own_gaps > 0)
    width = m.smallest(ops.select(is_above, own_gaps, _BEYOND_ROOTS), 1)
    next_pole = m.smallest(ops.select(is_above, m.across(d, shape), math.inf), 1)
    is_high = secular(own_gaps, width * 0.5) < 0
    origin, side = ops.select(is_high, next_pole, d), ops.select(is_high, m.filled(d, -1), 1)
    gaps = gaps_from(origin, ops.select(is_high, rank + 1, rank))

    # Halving the range of a float's bits cannot fail, and takes the same time for every root.
    def halve(_: Value, low: Value, high: Value) -> list[Value]:
        middle = low + ((high - low) >> 1)
        is_short = side * secular(gaps, side * ops.bitcast(middle, d.dtype)) < 0
        return [ops.select(is_short, middle, low), ops.select(is_short, high, middle)]

    bounds = [bits_of(m.filled(d, tiny(d.dtype))), bits_of(width * 0.5)]
    distance = ops.bitcast(m.loop(0, dtypes.bits(d.dtype) - 1, halve, bounds)[1], d.dtype)
    offset = side * distance

    gaps -= m.down(offset, shape)
    ratios = ops.select(together & blocks.band(shape).ne(0), gaps / own_gaps, 1)
    exact_weights = ops.reduce(ratios, "multiply", [0]) * ops.select(
        is_high, width + offset, offset
    )
    vectors = m.across(-with_sign_of(sqrt(exact_weights), z), shape) / gaps

    # What the floor alone has moved stays where it was, so that a diagonal matrix is exact.
    has_moved = distance > 4 * floor * floor
    roots = sqrt((origin * origin + offset).maximum(0)) if squares else origin + offset
    return Solution(ops.select(has_moved, roots, origin), vectors)
