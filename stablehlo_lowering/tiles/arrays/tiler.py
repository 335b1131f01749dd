"""How a kernel's arrays lie in tiles, and arithmetic on them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.dtypes import I32, DType
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.sizes import round_up
from stablehlo_lowering.tiles import Integer, KernelBuilder, Tile, elementwise
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.slices import resized

Shape = tuple[int, ...]
Axes = tuple[int, ...]

_NEUTRAL = {"add": 0, "multiply": 1}  # Sums of positions are full of them.


@dataclass(frozen=True)
class TileArray:
    """An array on chip. Its tile has only the `axes` along which it varies, in their order.

    Along each, the tile may have spare lanes at the end, which hold anything.
    """

    lanes: Lanes
    shape: Shape
    axes: Axes = ()

    @staticmethod
    def of(tile: Tile, value: Value) -> TileArray:
        """Wraps a tile that has all the value's axes. Booleans may come as numbers."""
        lanes = Lanes(tile.to("i1") if value.dtype == dtypes.BOOL else tile, value.dtype)
        return TileArray(lanes, value.shape, long_axes(value.shape))

    @staticmethod
    def index(position: Tile) -> TileArray:
        return TileArray(Lanes(position.to("i32"), I32), ())

    @property
    def dtype(self) -> DType:
        return self.lanes.dtype

    def integer(self) -> Integer:
        """This scalar as a length or a position."""
        known = self.lanes.constant
        return self.lanes.tile.to("index") if known is None else int(known)

    def lane(self, position: Mapping[int, Tile]) -> Tile:
        tile = self.lanes.tile
        return tile[tuple(position[axis] for axis in self.axes)] if self.axes else tile


def long_axes(shape: Shape) -> Axes:
    return tuple(axis for axis, n in enumerate(shape) if n > 1)


def moved(lanes: Lanes, move: Callable[[Tile], Tile]) -> Lanes:
    """Moves lanes as `Lanes.map` does, but those that stay put keep their stored form."""
    tile = move(lanes.tile)
    return lanes if tile is lanes.tile else lanes.map(lambda _: tile)


class Tiler:
    """Computes on arrays. Rows are padded to a multiple of `alignment` lanes, for every type."""

    def __init__(self, k: KernelBuilder, alignment: int, in_use: Integer | None) -> None:
        self.k, self.alignment, self._in_use = k, alignment, in_use

    def padded(self, lengths: Iterable[int]) -> Shape:
        lengths = tuple(lengths)
        return (*lengths[:-1], *(round_up(n, self.alignment) for n in lengths[-1:]))

    def tile_shape(self, shape: Shape, axes: Axes) -> Shape:
        return self.padded(shape[axis] for axis in axes)

    def spread(self, array: TileArray, axes: Axes) -> Lanes:
        """Repeats the array into the `tile_shape` for `axes`. A scalar stays one."""
        if not array.axes:
            return array.lanes
        shape, places = self.tile_shape(array.shape, axes), [axes.index(x) for x in array.axes]
        own = tuple(shape[n] for n in places)
        own = self.padded(own) if len(own) > 1 else own
        wide = tuple(own[places.index(n)] if n in places else x for n, x in enumerate(shape))

        def repeated(tile: Tile) -> Tile:
            if tile.element == "i1" and tile.shape != shape:
                # The vendor's own way is through f16, whose rows would be unaligned.
                return repeated(tile.to("f32")) > 0
            return resized(resized(tile, own).broadcast(wide, places), shape)

        return moved(array.lanes, repeated)

    def filled(self, array: TileArray, axes: Axes) -> Lanes:
        """Repeats the array as `spread` does, and fills the tile with a scalar too."""
        shape = self.tile_shape(array.shape, axes)
        return moved(self.spread(array, axes), lambda x: x.splat(shape))

    def literal(self, value: Any, dtype: DType, shape: Shape) -> TileArray:
        return TileArray(
            elementwise.literal(self.k.writer, np.array(value).astype(dtype)[()]), shape
        )

    def count(self, shape: Shape, axis: int, step: int = 1) -> TileArray:
        """step * i, where i is the position along the axis."""
        if shape[axis] == 1:
            return self.literal(0, I32, shape)
        tile = self.k.iota(*self.tile_shape(shape, (axis,))) * step
        return TileArray(Lanes(tile, I32), shape, (axis,))

    def apply(
        self, name: str, *operands: TileArray | int, dtype: DType | None = None, **attrs: Any
    ) -> TileArray:
        """An elementwise operation, which a repeated operand does not make any larger."""
        typed = [x for x in operands if isinstance(x, TileArray)][-1]
        arrays = [
            x if isinstance(x, TileArray) else self.literal(x, typed.dtype, typed.shape)
            for x in operands
        ]
        if name in _NEUTRAL and typed.dtype == I32:
            for x, other in (arrays, arrays[::-1]):
                if other.lanes.constant == _NEUTRAL[name]:
                    return x
        axes = tuple(sorted({axis for x in arrays for axis in x.axes}))
        lanes = [self.spread(x, axes) for x in arrays]
        if self._in_use is not None and len(axes) == 1:
            lanes = [replace(x, extent=(self._in_use,)) for x in lanes]
        result = elementwise.apply(name, lanes, typed.dtype if dtype is None else dtype, attrs)
        return TileArray(result, typed.shape, axes if result.tile.shape else ())

    def masked(self, tile: Tile, axis: int, length: Integer, fill: Tile | float) -> Tile:
        """Replaces the lanes from `length` on."""
        if length == tile.shape[axis]:
            return tile
        lanes = self.k.iota(tile.shape[axis]).to("f32").broadcast(tile.shape, [axis])
        return (lanes < (length.to("f32") if isinstance(length, Tile) else length)).select(
            tile, fill
        )

    def reduce(self, array: TileArray, kind: str, reduced: Sequence[int]) -> TileArray:
        shape = array.shape
        axes = [x for x in long_axes(shape) if x in array.axes or x in reduced]
        lanes = self.filled(array, tuple(axes))
        identity = self.literal(dtypes.identity(kind, array.dtype), array.dtype, ()).lanes.tile
        # Leading axes go first, since whole rows combine faster, and need no mask.
        for axis in [x for x in axes if x in reduced]:
            tile, place = lanes.tile, axes.index(axis)
            if axis == axes[-1]:
                if len(axes) > 2:
                    tile = resized(tile, (*self.padded(tile.shape[:-1]), tile.shape[-1]))
                tile = self.masked(tile, place, shape[axis], identity)
            lanes = elementwise.reduce(Lanes(tile, array.dtype), kind, place)
            axes.remove(axis)
        kept = [axis for axis in range(len(shape)) if axis not in reduced]
        return TileArray(lanes, tuple(shape[x] for x in kept), tuple(map(kept.index, axes)))
