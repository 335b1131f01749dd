"""Running totals: many sequences advance together, one in each lane."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stablehlo_lowering.ir.dtypes import F64, total_type
from stablehlo_lowering.ir.graph import Graph
from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.tiles import Buffer, Integer, KernelBuilder, Tile
from stablehlo_lowering.tiles.carried import combine, combine_into, pack, unpack
from stablehlo_lowering.tiles.selections import is_below

_MIN_LANES = 32


@dataclass(frozen=True)
class Scan:
    """Scans the middle axis of [outer, length, inner] arrays, one step at a time.

    The lanes run along `inner`, or along `outer` if `inner` is 1.
    """

    name: ClassVar[str] = "scan"
    body: Graph
    reverse: bool
    outer: int
    length: int
    inner: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        arity = len(self.body.results)
        sources, inits, targets = (buffers[i * arity : (i + 1) * arity] for i in range(3))
        types = [x.dtype for x in self.body.results]
        by_rows = self.inner == 1
        planes, breadth = (1, self.outer) if by_rows else (self.outer, self.inner)
        capacity = k.target.buffer_bytes // (24 * arity)
        share = min(breadth, planes * breadth // k.target.vector_cores)
        lanes = bucket(share, _MIN_LANES, capacity // (64 if by_rows else 16))
        steps = bucket(self.length, _MIN_LANES if by_rows else 8, capacity // lanes)
        strips = ceil_divide(breadth, lanes)
        length, width, strip_count = map(k.size, (self.length, breadth, strips))
        # A tile in device memory's order, and the permutation that gives it a row for each step.
        order = (1, 0) if by_rows else (0, 1)
        shape = (lanes, steps) if by_rows else (steps, lanes)
        strides = (length if by_rows else width, 1)

        def run(task: Tile) -> None:
            plane, left = task // strip_count, task % strip_count * lanes
            across = (width - left).minimum(lanes)

            def advance(done: Tile, *totals: Tile) -> Sequence[Tile]:
                count = (length - done).minimum(steps)
                first = length - done - count if self.reverse else done
                offset = (
                    left * length + first if by_rows else (plane * length + first) * width + left
                )
                extent = (across, count) if by_rows else (count, across)
                loaded = (x.load(offset, shape, strides, extent) for x in sources)
                tiles = [x.transpose(order) for x in map(unpack, loaded, types)]
                totals, tiles = self._scan_tiles(k, totals, tiles, count, across)
                for target, tile, dtype in zip(targets, tiles, types, strict=True):
                    target.store(pack(tile.transpose(order), dtype), offset, strides, extent)
                return totals

            starts = map(unpack, (x.read(0) for x in inits), types)
            k.loop(0, length, advance, [x.splat((lanes,)) for x in starts], steps)

        k.spread(planes * strips, run)

    def _scan_tiles(
        self,
        k: KernelBuilder,
        totals: Sequence[Tile],
        tiles: Sequence[Tile],
        count: Tile,
        across: Tile,
    ) -> tuple[tuple[Tile, ...], list[Tile]]:
        """Replaces the first `count` rows by their running totals."""
        arity = len(tiles)

        def step(i: Tile, *carries: Tile) -> Sequence[Tile]:
            totals, tiles = carries[:arity], carries[arity:]
            row = count - 1 - i if self.reverse else i
            new = [x[row] for x in tiles]
            operands = [*new, *totals] if self.reverse else [*totals, *new]
            results = combine(k, self.body, operands, [across])
            return [*results, *(x.updated(row, y) for x, y in zip(tiles, results, strict=True))]

        carries = k.loop(0, count, step, [*totals, *tiles])
        return tuple(carries[:arity]), carries[arity:]


@dataclass(frozen=True)
class ScanTiles:
    """Scans each row of a [rows, length] array under a commutative function, a tile at a time.

    `totals[row, t]` is that of the first t + 1 tiles, in `total_type`. A tile is itself cut into
    short sequences, `breadth` of them.
    """

    name: ClassVar[str] = "scan_tiles"
    body: Graph
    reverse: bool
    rows: int
    length: int
    breadth: int
    steps: int

    def write(
        self, k: KernelBuilder, source: Buffer, init: Buffer, totals: Buffer, target: Buffer
    ) -> None:
        dtype, lanes = self.body.results[0].dtype, self.breadth * self.steps
        tiles = ceil_divide(self.length, lanes)
        length, tile_count = k.size(self.length), k.size(tiles)

        def run(task: Tile) -> None:
            row, place = task // tile_count, task % tile_count
            count = (length - place * lanes).minimum(lanes)
            first = row * length + (
                length - place * lanes - count if self.reverse else place * lanes
            )
            identity = unpack(init.read(0), dtype)
            tile = unpack(source.load(first, (lanes,), extent=[count]), dtype)
            if self.reverse:
                tile = is_below(k.iota(lanes), count).select(tile, identity)
            before = unpack(totals.read((task - row - 1).maximum(0)), total_type(dtype))
            tile = self._scan(k, tile, place.eq(0).select(identity, before))
            target.store(pack(tile, dtype), first, extent=[count])

        k.spread(self.rows * tiles, run)

    def _scan(self, k: KernelBuilder, flat: Tile, before: Tile) -> Tile:
        tile = flat.reshape((self.breadth, self.steps)).transpose((1, 0))
        order = range(self.steps)[:: -1 if self.reverse else 1]

        def advance(done: Integer, tile: Tile) -> list[Tile]:
            previous = done * order.step + order.start
            return combine_into(k, self.body, [tile], previous + order.step, [tile[previous]])

        if self.body.results[0].dtype == F64:  # Its code is too long to repeat.
            (tile,) = k.loop(0, self.steps - 1, advance, [tile])
        else:
            for done in range(self.steps - 1):
                (tile,) = advance(done, tile)
        sums = tile[order[-1]]

        def visit(i: Tile, starts: Tile, total: Tile) -> list[Tile]:
            lane = self.breadth - 1 - i if self.reverse else i
            return [starts.updated(lane, total), *combine(k, self.body, [total, sums[lane]])]

        starts, _ = k.loop(0, self.breadth, visit, [before.splat(sums.shape), before])
        (tile,) = combine(k, self.body, [starts.broadcast(tile.shape, [1]), tile])
        return tile.transpose((1, 0)).reshape(flat.shape)
