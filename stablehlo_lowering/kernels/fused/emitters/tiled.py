"""The usual emitter: strided windows move by DMA, in tiles of up to three axes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property

from stablehlo_lowering import tiles as builder
from stablehlo_lowering.ir.addressing.index import Axis, Index
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.sizes import ceil_power
from stablehlo_lowering.kernels.fused import transfers
from stablehlo_lowering.kernels.fused.body import Expression, PackedTile, Store, TileShape
from stablehlo_lowering.kernels.fused.emitters.emitter import Axes, Emitter, Patch
from stablehlo_lowering.kernels.fused.transfers import Route
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile, aligned, elementwise
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.slices import join_columns, split_columns

_Run = tuple[int, builder.Integer, builder.Integer]


class TiledEmitter(Emitter):
    """Each access moves along its own contiguous axis, and is transposed on chip if need be."""

    kind = "tiled"

    @staticmethod
    def takes(tile: TileShape) -> bool:
        return not isinstance(tile, PackedTile)

    @cached_property
    def _neighbours(self) -> dict[tuple[Value, Index], list[Index]]:
        """For each access that moves together with others, all of them from left to right."""
        column = transfers.spanned_column(self.body.domain, self.tile)
        sets = transfers.side_by_side(self.body.accesses, column) if column else []
        return {(value, x): indices for value, indices in sets for x in indices}

    @cached_property
    def _in_transit(self) -> dict[tuple[Value, Index], Tile]:
        """Parts of whole rows, which have been loaded early or are yet to be stored."""
        return {}

    def load(self, buffer: Buffer, expression: Expression, axes: Axes) -> Lanes:
        value, index, dtype = expression.value, expression.index, expression.value.dtype
        order = transfers.dma_order(index, self.tile)
        *rows, column = order
        match transfers.load_route(index, self.tile, column, dtype.itemsize):
            case Route.ROWS if (value, index) in self._neighbours:
                tile = self._fetch_with_neighbours(buffer, value, index, rows, column)
            case Route.ROWS:
                inner = [(self.tile[column], self.extent[column], 1)]
                tile = self._fetch(buffer, index, rows, inner, column.size)
            case Route.SKIPPING | Route.ELEMENTS:
                tile = self._fetch_strided(buffer, index, rows, column)
            case Route.PICKING:
                tile = self._fetch_picked(buffer, index, order)
            case Route.SCALAR:
                tile = self.by_lane(index, axes, buffer.element, buffer.read)
                return elementwise.widen(tile, dtype)
        permutation = [order.index(axis) for axis in axes]
        return elementwise.widen(tile, dtype).map(lambda x: x.transpose(permutation))

    def _fetch(
        self,
        buffer: Buffer,
        index: Index,
        rows: Sequence[Axis],
        inner: Sequence[_Run],
        span: int,
        shift: builder.Integer = 0,
    ) -> Tile:
        """Loads each row's `inner` axes, of (length, extent, stride), which cover `span`."""
        shape, extent, strides = zip(*inner, strict=True)
        shape, extent = (*self.shape(rows), *shape), (*(self.extent[x] for x in rows), *extent)
        looped = rows[: transfers.looped_rows(index, self.tile, rows, span, len(inner))]
        for row in reversed(rows[len(looped) :]):
            strides = (self.coefficient(index, row), *strides)

        def corner(*row: Tile) -> Tile:
            return self.address(index, dict(zip(looped, row, strict=True))) + shift

        return buffer.load_rows(corner, shape, extent, strides)

    def _fetch_with_neighbours(
        self, buffer: Buffer, value: Value, index: Index, rows: Sequence[Axis], column: Axis
    ) -> Tile:
        if (value, index) not in self._in_transit:
            indices = self._neighbours[value, index]
            width = len(indices) * column.size
            whole = self._fetch(buffer, indices[0], rows, [(width, width, 1)], width)
            parts = split_columns(whole, len(indices))
            self._in_transit.update(
                ((value, x), part) for x, part in zip(indices, parts, strict=True)
            )
        return self._in_transit.pop((value, index))

    def _fetch_strided(
        self, buffer: Buffer, index: Index, rows: Sequence[Axis], column: Axis
    ) -> Tile:
        """Loads more than is needed, aligned, and shuffles the wanted lanes together."""
        step, length, extent = index.terms[column], self.tile[column], self.extent[column]
        span, lanes = (column.size - 1) * abs(step) + 1, self.k.iota(length)
        assert isinstance(extent, Tile)
        inner: list[_Run]
        if step > transfers.WIDEST_SKIP:
            pitch = aligned(1, buffer.element)
            inner = [(length, extent, self.coefficient(index, column)), (pitch, 1, 1)]
            wide = self._fetch(buffer, index, rows, inner, span)
            lanes *= pitch
        else:
            reach = (extent - 1) * abs(step)
            inner = [(aligned(length * abs(step), buffer.element), reach + 1, 1)]
            wide = self._fetch(buffer, index, rows, inner, span, -reach if step < 0 else 0)
            lanes = lanes * step if step > 0 else (lanes * step + reach.to("i32")).maximum(0)
        shape = self.shape([*rows, column])
        return _shuffle_rows(self.k, wide, lanes.broadcast(shape, [len(rows)]))

    def _fetch_picked(self, buffer: Buffer, index: Index, axes: Axes) -> Tile:
        """Loads whole rows, and shuffles the picked elements together."""
        pick = transfers.picked_start(index, self.tile, axes[-1])
        assert pick is not None
        rest = Index({x: c for x, c in index.terms.items() if x != pick}, index.offset)
        rows, length = [x for x in axes[:-1] if x in rest.axes], pick.limit + 1
        pitch = aligned(ceil_power(length), buffer.element)
        wide = self._fetch(
            buffer, rest, rows, [(pitch, self.size(("row", pick), length), 1)], length
        )
        lanes = self.spread_over(self.starts[pick], axes).tile.to("i32")
        if rows:
            wide = wide.broadcast(
                (*lanes.shape[:-1], pitch), [*map(axes.index, rows), len(axes) - 1]
            )
        return _shuffle_rows(self.k, wide, lanes)

    def store(self, buffer: Buffer, store: Store, patch: Patch) -> None:
        value, index = store.target, store.index
        order = transfers.dma_order(index, self.tile)
        permutation = [patch.axes.index(axis) for axis in order]
        tile = elementwise.narrow(patch.lanes.map(lambda x: x.transpose(permutation)))
        strides = [self.coefficient(index, axis) for axis in order]
        extent = [self.extent[axis] for axis in order]
        if indices := self._neighbours.get((value, index)):
            self._in_transit[value, index] = tile
            if any((value, x) not in self._in_transit for x in indices):
                return
            index, tile = (
                indices[0],
                join_columns([self._in_transit.pop((value, x)) for x in indices]),
            )
            extent[-1] = tile.shape[-1]
        elif index.terms[order[-1]] != 1:  # DMA takes each element from a 32-byte block of its own.
            tile = tile.broadcast((*tile.shape, aligned(1, tile.element)), range(len(order)))
            strides, extent = [*strides, 1], [*extent, 1]
        buffer.store(tile, self.address(index), strides, extent)


def _shuffle_rows(k: KernelBuilder, wide: Tile, lanes: Tile) -> Tile:
    """Each row of `lanes` picks from its own row of `wide`, or from the only one."""
    count, length = math.prod(lanes.shape[:-1]), lanes.shape[-1]
    flat, picks = wide.reshape((math.prod(wide.shape),)), lanes.reshape((count * length,))
    if count > 1 and len(wide.shape) > 1:
        corners = k.iota(count) * (flat.shape[0] // count)
        picks += corners.broadcast((count, length), [0]).reshape(picks.shape)
    return flat.shuffle(picks).reshape(lanes.shape)
