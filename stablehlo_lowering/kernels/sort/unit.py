"""A stable sort by i32 keys on the chip's sort unit: runs that fit a tile, then merges of many.

The operands are arrays of one shape, which move together. The first few are the keys.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar

from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile, aligned
from stablehlo_lowering.tiles.selections import descending_order, is_below

_GREATEST = (1 << 31) - 1
_SMALLEST_NORMAL = 1 << 23  # The bits of that f32.
_NORMALS = 254 << 23  # How many positive f32 are neither subnormal nor infinite.


@dataclass(frozen=True)
class SortRuns:
    """Cuts each row of [rows, length] arrays into `runs` of length `run`, and sorts each.

    It stores the first `limit` of each run, for the operands that are `kept`. The one past the last
    operand stands for positions. Runs are filled up with the greatest keys.
    """

    name: ClassVar[str] = "sort_runs"
    key_count: int
    kept: tuple[int, ...]
    rows: int
    length: int
    runs: int
    run: int
    limit: int
    tile: tuple[int, int]  # It has several rows only if they are not cut.

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        sources, targets = buffers[: -len(self.kept)], buffers[-len(self.kept) :]
        (height, width), lanes = self.tile, self.tile[0] * self.tile[1]
        rows, length, runs = map(k.size, (self.rows, self.length, self.runs))
        run_length, limit = k.size(self.run), k.size(self.limit)

        def run(task: Tile) -> None:
            top, left = task // runs * height, task % runs * run_length
            depth, count = (rows - top).minimum(height), (length - left).minimum(run_length)
            offset, extent = top * length + left.minimum(length - 1), (depth, count.maximum(1))

            def load(source: Buffer) -> Tile:
                return source.load(offset, self.tile, (length, 1), extent, pad=0).reshape((lanes,))

            inside = is_below(k.iota(width).broadcast(self.tile, [1]).reshape((lanes,)), count)
            order = _order(k, map(load, reversed(sources[: self.key_count])), inside, self.tile)
            for position, target in zip(self.kept, targets, strict=True):
                if position < len(sources):
                    result = load(sources[position]).shuffle(order)
                else:
                    result = (
                        order - _row_starts(k, self.tile) if height > 1 else order + left.to("i32")
                    )
                if position < self.key_count:
                    result = inside.select(result, _GREATEST)
                target.store(
                    result.reshape(self.tile), task * height * limit, (limit, 1), (depth, limit)
                )

        k.spread(ceil_divide(self.rows, height) * self.runs, run)


@dataclass(frozen=True)
class MergeRuns:
    """Merges each row of [rows, fan * blocks * block] arrays, which is `fan` sorted runs.

    The blocks of a row have been sorted by their first elements, and `ranking` has their numbers in
    that order. A task stores what lies between the first element of one block and that of the
    block `step` places on. All of it is in those blocks, or in the last one before them of each
    run, so it sorts these. `passed[row, task, run]` counts the blocks up to the end of a task.
    """

    name: ClassVar[str] = "merge_runs"
    key_count: int
    kept: tuple[int, ...]
    rows: int
    fan: int
    blocks: int
    block: int
    lanes: int
    limit: int  # How much of each row to store.

    def write(self, k: KernelBuilder, ranking: Buffer, passed: Buffer, *buffers: Buffer) -> None:
        sources, targets = buffers[: -len(self.kept)], buffers[-len(self.kept) :]
        step = self.lanes // self.block - self.fan
        tasks = ceil_divide(self.fan * self.blocks, step)
        fan, blocks, block = map(k.size, (self.fan, self.blocks, self.block))
        step_size, task_count, limit = map(k.size, (step, tasks, self.limit))
        breadth, shape = aligned(max(self.fan, 32)), (self.lanes // self.block, self.block)

        def run(task: Tile) -> None:
            row, place = task // task_count, task % task_count
            is_first, is_last, runs = place.eq(0), place.eq(task_count - 1), k.iota(breadth)

            def passed_by(place: Tile) -> Tile:
                offset = (row * (task_count - 1) + place.maximum(0).minimum(task_count - 2)) * fan
                return passed.load(offset, (breadth,), extent=[fan], pad=0)

            def total(counts: Tile, stop: Tile) -> Tile:
                """The elements in so many blocks of each run before `stop`."""
                return is_below(runs, stop).select(counts, 0).reduce("add", 0).to("index") * block

            # The runs of the two elements that bound this task's part of the result.
            low, high = (
                ranking.read(row * fan * blocks + x * step_size) // blocks.to("i32")
                for x in (place, (place + 1).minimum(task_count - 1))
            )
            before = passed_by(place - 1) * (~is_first).to("i32") + runs.eq(low).to("i32")
            firsts = (before - 1).maximum(0)
            ends = passed_by(place) + runs.eq(high).to("i32")
            ends = ends.maximum(is_last.select(blocks.to("i32"), 1))
            counts, start = ends - firsts, row * fan * blocks * block
            counts.likely(shape[0] / self.fan)
            offsets = (runs * blocks.to("i32") + firsts) * block.to("i32")
            loaded = total(counts, fan)

            def load(source: Buffer) -> Tile:
                return source.load_pieces(start, offsets, counts, fan, shape).reshape((self.lanes,))

            keys: Iterable[Tile] = map(load, reversed(sources[: self.key_count]))
            early = {}
            if self.key_count == 1:  # There is room for one result to arrive during the sort.
                keys, early = list(keys), {self.kept[-1]: load(sources[self.kept[-1]])}
            lane = k.iota(self.lanes)
            order = _order(k, keys, is_below(lane, loaded), (1, self.lanes))
            first, stop = (
                order.eq(x.to("i32")).select(lane, 0).reduce("add", 0)
                for x in (total(counts, low), total(counts, high + 1) - block)
            )
            order = order.shuffle((lane + first).minimum(self.lanes - 1))
            skipped = total(firsts, fan)
            left = skipped + first.to("index")
            right = (skipped + is_last.select(loaded, stop.to("index"))).minimum(limit)
            for position, target in zip(self.kept, targets, strict=True):
                result = (
                    early[position] if position in early else load(sources[position])
                ).shuffle(order)
                with k.when(left < right):
                    target.store(result, row * limit + left, extent=[right - left])

        k.spread(self.rows * tasks, run)


def _order(k: KernelBuilder, keys: Iterable[Tile], inside: Tile, shape: tuple[int, int]) -> Tile:
    """The lanes of a flat tile, with each row of `shape` in order and those not `inside` last.

    The unit is stable, so it can take the `keys` one at a time. They start with the least
    significant.
    """
    order = k.iota(inside.shape[0])
    for key in keys:
        order = _reordered(k, order, key, inside, shape)
    return order


def _reordered(
    k: KernelBuilder, order: Tile, keys: Tile, inside: Tile, shape: tuple[int, int]
) -> Tile:
    """The unit sorts floats, and not quite enough of them are normal to stand for every i32.

    Keys that lie further apart than that are first sorted by their lowest bit, and then without it.
    """
    most = inside.select(keys, -_GREATEST - 1).reduce("maximum", 0)
    keys = inside.select(keys, most)
    least = keys.reduce("minimum", 0)
    spare_bits = (most.to("i64") - least.to("i64") >= 2 * _NORMALS).to("i32")

    def sort(order: Tile, ranks: Tile) -> Tile:
        scores = _falling_floats(ranks.shuffle(order) - _NORMALS)
        columns = descending_order(scores.reshape(shape)).reshape(order.shape)
        return order.shuffle(columns + _row_starts(k, shape) if shape[0] > 1 else columns)

    def sort_by_bit(bit: Tile, _: Tile) -> list[Tile]:
        # This ignores the carry, which the vendor compiler would shuffle on top of itself.
        shifted = keys >> bit.to("i32")
        return [sort(order, shifted - (shifted >> 1 << 1))]

    (by_bit,) = k.loop(0, spare_bits.likely(0), sort_by_bit, [order])
    return sort(by_bit, (keys >> spare_bits) - (least >> spare_bits))


def _falling_floats(x: Tile) -> Tile:
    """Maps -_NORMALS to the largest f32, and each next integer to the next normal one below."""
    signs = ((x >> 31) + 1) << 31
    return (x.maximum(-x - 1) + _SMALLEST_NORMAL + signs).bitcast("f32")


def _row_starts(k: KernelBuilder, shape: tuple[int, int]) -> Tile:
    height, width = shape
    return (k.iota(height) * width).broadcast(shape, [0]).reshape((height * width,))
