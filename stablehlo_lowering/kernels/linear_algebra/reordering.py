"""Renumbers rows and columns alike, so that a reducible matrix becomes block upper triangular.

Its eigenvalues are then those of the blocks, and no later step mixes two blocks. So those of a
triangular matrix are exact, however sensitive they are to rounding.
"""

from __future__ import annotations

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.linear_algebra import blocks
from stablehlo_lowering.kernels.linear_algebra import matrix as m
from stablehlo_lowering.kernels.linear_algebra.numbers import size
from stablehlo_lowering.kernels.linear_algebra.routine import routine


class Reordering:
    """Renumbers a batch of finite matrices. One that is block upper triangular keeps its order."""

    def __init__(self, a: Value) -> None:
        edges = ops.convert(size(a) > 0, dtypes.F32)
        self._sources, self._places, self.block_numbers = _sort_blocks(edges, n=a.shape[1])

    def apply(self, a: Value) -> Value:
        columns = blocks.transposed(blocks.rows_at(a, self._sources))
        return blocks.transposed(blocks.rows_at(columns, self._sources))

    def restore_rows(self, vectors: Value) -> Value:
        return blocks.rows_at(vectors, self._places)


@routine(tiles=8)
def _sort_blocks(edges: Value, *, n: m.Index) -> list[Value]:
    """Where each new row comes from, where each old one goes, and each new one's block.

    Row i leads to row j if element (i, j) is not 0. A block's rows all lead to each other.
    """
    shape, place = edges.shape, ops.convert(m.positions(edges.shape[0]), dtypes.F32)
    rows, columns = m.down(place, shape), m.across(place, shape)

    def through(k: Value, leads: Value) -> list[Value]:  # Warshall's method.
        return [leads.maximum(m.outer(m.column(leads, k), m.row(leads, k)))]

    (leads,) = m.loop(0, n, through, [ops.select(rows.eq(columns), 1, edges)])
    block = m.largest(leads * blocks.transposed(leads) * rows)
    # Along a path, the last row that leads here never falls, and between blocks their count rises.
    keys = [m.largest(leads * rows), m.total(leads), block]
    difference = columns - rows
    for key in reversed(keys):
        step = m.across(key, shape) - m.down(key, shape)
        difference = ops.select(step.eq(0), difference, step)
    places = m.total(ops.convert(difference > 0, dtypes.F32))
    goes_to = m.down(places, shape).eq(columns)
    sources, numbers = (m.total(m.only(goes_to, x)) for x in (rows, m.down(block, shape)))
    return [ops.convert(sources, dtypes.I32), ops.convert(places, dtypes.I32), numbers]
