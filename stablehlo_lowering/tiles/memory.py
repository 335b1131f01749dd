"""Device memory as a kernel sees it: DMA in and out of tiles, and scalar reads.

There is no scalar store, because two cores that store into one cache line overwrite each other.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from stablehlo_lowering.tiles.elements import Element, aligned
from stablehlo_lowering.tiles.loops import as_index, loop
from stablehlo_lowering.tiles.tile import (
    Integer,
    MatrixLoad,
    Tile,
    constant,
    listed,
    opaque_one,
    shaped,
)
from stablehlo_lowering.tiles.writer import Allocation, Writer


@dataclass(frozen=True)
class _View:
    name: str
    type: str


def _layout(strides: Sequence[Integer], offset: str) -> str:
    steps = ", ".join(str(x) if isinstance(x, int) else "?" for x in strides)
    return f", strided<[{steps}]{offset}>"


def _copying(source: _View, target: _View) -> str:
    return f"memref.copy {source.name}, {target.name} : {source.type} to {target.type}"


@dataclass(frozen=True)
class Buffer:
    """A flat array in device memory. Offsets and strides count elements.

    An `extent` is the part of a tile, from its corner, that is moved; by default all of it. Each
    entry must be at least 1. A last stride other than the literal 1 moves single elements, and
    takes 32 bytes of the on-chip buffer for each.
    """

    writer: Writer
    name: str
    element: Element

    def load(
        self,
        offset: Integer,
        shape: tuple[int, ...],
        strides: Sequence[Integer] = (1,),
        extent: Sequence[Integer] | None = None,
        pad: float | None = None,
    ) -> Tile:
        """Lanes outside `extent` hold `pad` if it is given, and otherwise anything."""
        tile = self._allocate(shape)
        if pad is not None:
            value = constant(self.writer, pad, self.element)
            self.writer.statement(
                f"linalg.fill ins({value.name} : {value.type}) outs({tile.name} : {tile.type})"
            )
            if self.element == "i8" and strides[-1] == 2:
                # The vendor compiler would pick out every other byte, and lose the padding.
                strides = (*strides[:-1], opaque_one(self.writer).to("index") * 2)
        extent = extent or shape
        source, target = self._window(offset, extent, strides), self._part(tile, shape, (), extent)
        self._copy(source, target)
        if tuple(extent) != shape:
            self._spell_for_halving(source, target, offset, shape, strides, extent)
        loaded = self._as_tile(tile, shape)
        if len(shape) == 2 and strides[-1] == 1:
            allocation = Allocation(tile.name, loaded.name, f"{shape[0]}x{shape[1]}x{self.element}")
            loaded.load = MatrixLoad(tuple(extent), pad, allocation)
        return loaded

    def _spell_for_halving(
        self,
        source: _View,
        target: _View,
        offset: Integer,
        shape: tuple[int, ...],
        strides: Sequence[Integer],
        extent: Sequence[Integer],
    ) -> None:
        """Beside products, a load takes its extent from a window of the whole tile's shape.

        Newer compilers halve it between two vector cores, and would overrun any other window.
        """
        whole = _View(f"{target.name}_whole", self._window_type(shape, strides))
        part, rank = _View(f"{target.name}_part", source.type), len(shape)
        where = f"{[0] * rank} {listed(extent)} {[1] * rank} : {whole.type} to {part.type}"
        self.writer.cube_spellings[_copying(source, target)] = [
            f"{whole.name} = {self._casting(self._place(offset), shape, strides)}",
            f"{part.name} = memref.subview {whole.name}{where}",
            _copying(part, target),
        ]

    def load_rows(
        self,
        offset_of: Callable[..., Integer],
        shape: tuple[int, ...],
        extent: Sequence[Integer],
        strides: Sequence[Integer] = (1,),
    ) -> Tile:
        """One DMA, from `offset_of(*row)`, for each place along the axes that `strides` leaves out.

        Lanes outside `extent` hold anything.
        """
        tile, looped = self._allocate(shape), len(shape) - len(strides)

        def fetch(*row: Tile) -> None:
            if len(row) < looped:
                loop(self.writer, (0, extent[len(row)], 1), lambda i: fetch(*row, i), ())
            else:
                source = self._window(offset_of(*row), extent[looped:], strides)
                self._copy(source, self._part(tile, shape, row, extent[looped:]))

        fetch()
        return self._as_tile(tile, shape)

    def load_pieces(
        self, start: Tile, offsets: Tile, heights: Tile, count: Integer, shape: tuple[int, int]
    ) -> Tile:
        """Stacks `count` contiguous pieces: `heights[i]` whole rows from `start + offsets[i]`.

        Each has at least one row. Rows after the last hold anything. Pieces cannot share a row,
        since a DMA pads all that lies to its left.
        """
        tile, strides = self._allocate(shape), (shape[1], 1)

        def fetch(i: Tile, row: Tile) -> list[Tile]:
            extent = (heights[i].to("index"), shape[1])
            result = shaped("memref", extent, self.element, _layout(strides, ", offset: ?"))
            where = f"{listed([row, 0])} {listed(extent)} [1, 1] : {tile.type} to {result}"
            part = _View(self.writer.define(f"memref.subview {tile.name}{where}"), result)
            self._copy(self._window(start + offsets[i].to("index"), extent, strides), part)
            return [row + extent[0]]

        loop(self.writer, (0, count, 1), fetch, [self._index(0)])
        return self._as_tile(tile, shape)

    def store(
        self,
        tile: Tile,
        offset: Integer,
        strides: Sequence[Integer] = (1,),
        extent: Sequence[Integer] | None = None,
    ) -> None:
        """Stores a tile, or one scalar."""
        if tile.element != self.element:
            raise TypeError(f"cannot store {tile.type} in a buffer of {self.element}")
        if not tile.shape:
            tile, extent = tile.splat((aligned(1, tile.element),)), (1,)
        if self.writer.uses_cube and strides[-1] != 1:
            tile = tile.recomputed()  # The cube's own stores ignore the last stride.
        extent = extent or tile.shape
        source = _View(tile.name, tile.type)
        if tuple(extent) != tile.shape:
            part, rank = shaped("tensor", extent, self.element), len(extent)
            where = f"{[0] * rank} {listed(extent)} {[1] * rank} : {tile.type} to {part}"
            source = _View(self.writer.define(f"tensor.extract_slice {tile.name}{where}"), part)
        window = self._window(offset, extent, strides)
        self.writer.statement(
            f"bufferization.materialize_in_destination {source.name} in writable {window.name}"
            f" : ({source.type}, {window.type}) -> ()"
        )

    def read(self, offset: Integer, *, invariant: bool = False) -> Tile:
        """One element, by the scalar unit, whose cache does not see this kernel's own stores.

        An `invariant` read moves out of the loops and conditions that `offset` does not depend on.
        """
        place = self._index(offset)
        depth = place.depth if invariant else self.writer.depth
        window = self._window(place, (1,), (1,))
        text = f"memref.load {window.name}[{self._index(0).name}] : {window.type}"
        return Tile(self.writer, self.writer.share(text, depth), self.element, (), depth)

    def _index(self, value: Integer) -> Tile:
        return as_index(self.writer, value)

    def _window(
        self, offset: Integer, extent: Sequence[Integer], strides: Sequence[Integer]
    ) -> _View:
        if len(strides) != len(extent) or any(s == 0 for s in strides):
            raise ValueError(f"a window needs {len(extent)} strides other than 0")
        place = self._place(offset)
        text = self._casting(place, extent, strides)
        depth = max(x.depth for x in (place, *extent, *strides) if isinstance(x, Tile))
        return _View(self.writer.share(text, depth), self._window_type(extent, strides))

    def _place(self, offset: Integer) -> Tile:
        place = self._index(offset)
        if place.known is None:
            return place
        # The vendor compiler rejects some windows at a literal offset.
        return opaque_one(self.writer).to("index") + (int(place.known) - 1)

    def _window_type(self, extent: Sequence[Integer], strides: Sequence[Integer]) -> str:
        return shaped("memref", extent, self.element, _layout(strides, ", offset: ?"))

    def _casting(self, place: Tile, extent: Sequence[Integer], strides: Sequence[Integer]) -> str:
        return (
            f"memref.reinterpret_cast {self.name} to offset: [{place.name}],"
            f" sizes: {listed(extent)}, strides: {listed(strides)}"
            f" : memref<?x{self.element}> to {self._window_type(extent, strides)}"
        )

    def _allocate(self, shape: tuple[int, ...]) -> _View:
        if len(shape) > 1 and shape[-1] != aligned(shape[-1], self.element):
            raise ValueError(f"the last axis of a {shape} tile of {self.element} is unaligned")
        result = shaped("memref", shape, self.element)
        return _View(self.writer.define(f"memref.alloc() : {result}"), result)

    def _part(
        self, tile: _View, shape: tuple[int, ...], row: Sequence[Tile], extent: Sequence[Integer]
    ) -> _View:
        if tuple(extent) == shape:
            return tile
        strides = [math.prod(shape[axis + 1 :]) for axis in range(len(row), len(shape))]
        result = shaped("memref", extent, self.element, _layout(strides, ", offset: ?" * bool(row)))
        corner, sizes = listed([*row, *[0] * len(extent)]), listed([*[1] * len(row), *extent])
        where = f"{corner} {sizes} {[1] * len(shape)} : {tile.type} to {result}"
        return _View(self.writer.define(f"memref.subview {tile.name}{where}"), result)

    def _copy(self, source: _View, target: _View) -> None:
        self.writer.statement(_copying(source, target))

    def _as_tile(self, tile: _View, shape: tuple[int, ...]) -> Tile:
        text = f"bufferization.to_tensor {tile.name} restrict writable : {tile.type}"
        return Tile(self.writer, self.writer.define(text), self.element, shape, self.writer.depth)
