"""Loads and stores. `ir/in_kernel.py` gives their meaning.

Scalar code walks the leading axes along which an index or a mask varies, and DMA takes the rest.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Sequence

from stablehlo_lowering.ir.dtypes import F32, DType
from stablehlo_lowering.ir.graph import Op
from stablehlo_lowering.tiles import Buffer, Integer, KernelBuilder, Tile, aligned, elementwise
from stablehlo_lowering.tiles.arrays.tiler import Axes, TileArray, Tiler, long_axes
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.tile import opaque_one

_DMA_AXES = 3


class Transfer:
    """One load or store.

    A kernel with products has three cores, and nothing orders their accesses to a buffer. So one
    that is revisited must be moved `on_one_core`: not by the cube, nor in halves.
    """

    def __init__(
        self,
        tiler: Tiler,
        buffer: Buffer,
        op: Op,
        operands: Sequence[TileArray],
        *,
        on_one_core: bool,
    ) -> None:
        self._on_one_core = on_one_core
        self._tiler, self._k, self._buffer = tiler, tiler.k, buffer
        self._shape = (op.results or op.operands)[-1].shape
        self._strides: Sequence[int] = op["strides"]
        self._offset, *self._extent = (x.integer() for x in operands[: 1 + len(self._shape)])
        self._indices = list(zip(operands[1 + len(self._shape) :], op["pitches"], strict=False))
        self._indexed = {axis for index, _ in self._indices for axis in index.axes}

    def _address(self, axes: Axes, row: Sequence[Tile]) -> Integer:
        position = dict(zip(axes, row, strict=False))
        strided = (i * self._strides[axis] for axis, i in position.items())
        indexed = (x.lane(position).to("index") * pitch for x, pitch in self._indices)
        return sum((*strided, *indexed), self._offset)

    def _kept_off_cube(self, tile: Tile) -> Tile:
        return tile.recomputed() if self._on_one_core and tile.shape else tile

    def load(self, dtype: DType, *, may_change: bool, pads: bool = False) -> TileArray:
        buffer = self._buffer
        axes = tuple(x for x in long_axes(self._shape) if self._strides[x] or x in self._indexed)
        shape = self._tiler.tile_shape(self._shape, axes)
        extent, looped = [self._extent[x] for x in axes], _looped(axes, self._indexed, _DMA_AXES)
        strides = [self._strides[x] for x in axes[looped:]]

        def element(*position: Tile) -> Tile:
            address = self._address(axes, position)
            if may_change:  # The scalar unit's cache does not see this kernel's stores.
                return buffer.load(address, (aligned(1, buffer.element),), extent=[1])[0]
            return buffer.read(address)

        pads = pads and extent != [self._shape[x] for x in axes]
        if not strides:
            tile = self._k.tabulate(shape, buffer.element, element, extent) if axes else element()
        elif looped:
            tile = buffer.load_rows(lambda *row: self._address(axes, row), shape, extent, strides)
        else:
            pad = 0 if pads and strides[-1] == 1 else None
            tile = buffer.load(self._address(axes, ()), shape, strides, extent, pad)
            pads = pads and pad is None
        lanes = elementwise.widen(self._kept_off_cube(tile), dtype)
        for place, length in enumerate(extent if pads else ()):  # DMA has not done it.
            zero = self._tiler.literal(0, dtype, ()).lanes.tile
            lanes = Lanes(
                self._tiler.masked(lanes.tile, place, length, zero), dtype, lanes.is_exact
            )
        return TileArray(lanes, self._shape, axes)

    def store(self, mask: TileArray, value: TileArray, *, is_owned: bool) -> None:
        axes, k = long_axes(self._shape), self._k
        one_by_one = self._indexed | {axis for axis in axes if not self._strides[axis]}
        if mask.axes and is_owned and not one_by_one:
            value = self._tiler.apply(
                "select", mask, value, self.load(value.dtype, may_change=True)
            )
            mask = self._tiler.literal(True, mask.dtype, mask.shape)
        tile = self._kept_off_cube(elementwise.narrow(self._tiler.filled(value, axes)))
        is_strided = bool(axes) and self._strides[axes[-1]] != 1
        looped = _looped(axes, one_by_one | {*mask.axes}, _DMA_AXES - is_strided)
        strides = [self._strides[x] for x in axes[looped:]]
        extent = [self._extent[x] for x in axes[looped:]]
        if strides and is_strided:  # DMA takes each element from a 32-byte block of its own.
            tile = tile.broadcast((*tile.shape, aligned(1, tile.element)), range(len(axes)))
            strides, extent = [*strides, 1], [*extent, 1]
        flags = self._tiler.apply("convert", mask, dtype=F32) if mask.axes else mask

        def store_rows(*row: Tile) -> None:
            if len(row) < looped:
                k.loop(0, self._extent[axes[len(row)]], lambda i: store_rows(*row, i))
                return
            is_wanted = flags.lane(dict(zip(axes, row, strict=False))).to("i1")
            with only_if(k, is_wanted):
                piece, address = tile[row] if row else tile, self._address(axes, row)
                if not strides:
                    piece = piece.splat((aligned(1, piece.element),))
                first, *rest = extent or [1]
                if self._on_one_core:  # An extent that the compiler cannot know is never halved.
                    first = opaque_one(k.writer).to("index") * first
                self._buffer.store(piece, address, strides or (1,), [first, *rest])

        store_rows()


def only_if(k: KernelBuilder, condition: Tile) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if condition.known else k.when(condition)


def _looped(axes: Axes, one_by_one: Iterable[int], most_in_dma: int) -> int:
    """How many of the leading axes scalar code walks."""
    return max(0, len(axes) - most_in_dma, *(axes.index(axis) + 1 for axis in one_by_one))
