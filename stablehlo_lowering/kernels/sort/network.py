"""A stable sort with any comparator: bitonic networks in the on-chip buffer, then merges.

Only integer keys and each element's position move. Positions break ties and mark the padding.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import I32
from stablehlo_lowering.ir.graph import Graph, Type, Value
from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile
from stablehlo_lowering.tiles.arrays import evaluate
from stablehlo_lowering.tiles.elementwise import Lanes

_PADDING = int(dtypes.highest(dtypes.I32))  # The position of a lane that holds no element.

# Elements in lanes, or a single one: the keys and then the positions.
Items = Sequence[Tile]


def sort_by_network(keys: Sequence[Value], less: Graph, *, keeps_keys: bool) -> Sequence[Value]:
    """Each row's keys in order, if it `keeps_keys`, and then their positions.

    The keys are [rows, length] arrays of i32 or i64, and `less(*left, *right)` compares them.
    One launch sorts runs that fit the on-chip buffer, and each further one merges them in pairs.
    """
    rows, length = keys[0].shape
    run = bucket(2048, 64, 16384 // sum(x.dtype.itemsize for x in keys))
    types = [*(x.type for x in keys), Type((rows, length), I32)]

    def launch(
        design: _SortRuns | _MergeRuns, items: Sequence[Value], sorted_length: int
    ) -> Sequence[Value]:
        is_last = sorted_length >= length
        return ops.call_kernel(design, items, types[-1:] if is_last and not keeps_keys else types)

    items = launch(_SortRuns(less, rows, length, run), keys, run)
    while run < length:
        items = launch(_MergeRuns(less, rows, length, run), items, 2 * run)
        run *= 2
    return items


@dataclass(frozen=True)
class _SortRuns:
    """Sorts each `run` of elements by itself. Short rows share a tile."""

    name: ClassVar[str] = "sort"
    less: Graph
    rows: int
    length: int
    run: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        key_count = len(self.less.parameters) // 2
        sources, targets = buffers[:key_count], buffers[key_count:]
        width = bucket(self.length, 8, self.run)
        lanes = max(width, min(self.run, k.target.buffer_bytes // 128))
        shape = (bucket(lanes // width, 1, lanes // width), width)
        flat = (shape[0] * width,)
        runs = ceil_divide(self.length, width)
        rows, length, run_count = map(k.size, (self.rows, self.length, runs))
        levels = k.size((min(self.length, width) - 1).bit_length())

        def run(task: Tile) -> None:
            top, left = task // run_count * shape[0], task % run_count * width
            extent = ((rows - top).minimum(shape[0]), (length - left).minimum(width))
            window = (top * length + left, (length, 1), extent)
            items = [x.load(window[0], shape, *window[1:]).reshape(flat) for x in sources]
            lane = k.iota(flat[0])
            column = lane & (width - 1)
            items.append((column < extent[1].to("i32")).select(column + left.to("i32"), _PADDING))

            def merge(level: Tile, *items: Tile) -> Items:
                return _merge(k, self.less, items, lane, level + 1, mirror=True)

            results = k.loop(0, levels, merge, items)
            for target, result in zip(targets, results[-len(targets) :], strict=True):
                target.store(result.reshape(shape), *window)

        k.spread(ceil_divide(self.rows, shape[0]) * runs, run)


@dataclass(frozen=True)
class _MergeRuns:
    """Merges sorted runs in pairs. Each task finds where its tile of the result starts in both."""

    name: ClassVar[str] = "merge"
    less: Graph
    rows: int
    length: int
    run: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        arity = len(self.less.parameters) // 2 + 1
        sources, targets = buffers[:arity], buffers[arity:]
        lanes = bucket(1024, 64, min(self.run, k.target.buffer_bytes // (64 * arity)))
        tiles = ceil_divide(self.length, lanes)
        length, run_size, tile_count = map(k.size, (self.length, self.run, tiles))
        halvings = k.size(self.run.bit_length())

        def load(start: Tile, stop: Tile) -> list[Tile]:
            """The next elements of a run that may be spent, with padding after them."""
            count = (stop - start).minimum(lanes)
            offset, extent = start.minimum(stop - 1), [count.maximum(1)]
            *keys, positions = (x.load(offset, (lanes,), extent=extent) for x in sources)
            return [*keys, (k.iota(lanes) < count.to("i32")).select(positions, _PADDING)]

        def run(task: Tile) -> None:
            row, column = task // tile_count * length, task % tile_count * lanes
            done = column % (run_size * 2)
            first, end = row + column - done, row + length
            middle, stop = (first + run_size).minimum(end), (first + run_size * 2).minimum(end)

            def halve(_: Tile, low: Tile, high: Tile) -> Items:
                guess = (low + high) >> 1
                places = (first + guess, middle + done - guess - 1)
                ours, theirs = ([x.read(at.minimum(end - 1)) for x in sources] for at in places)
                more = _precedes(k, self.less, ours, theirs) & (low < high)
                return more.select(guess + 1, low), more.select(high, guess)

            bounds = ((done - (stop - middle)).maximum(0), done.minimum(middle - first))
            taken, _ = k.loop(0, halvings, halve, bounds)
            lane = k.iota(lanes)
            rising = load(first + taken, middle)
            falling = [x.shuffle(lanes - 1 - lane) for x in load(middle + done - taken, stop)]
            # The lesser of each pair make up this tile of the result, as a bitonic sequence.
            keep = _precedes(k, self.less, rising, falling)
            items = [keep.select(x, y) for x, y in zip(rising, falling, strict=True)]
            depth = k.constant(lanes.bit_length() - 1, "index")
            results = _merge(k, self.less, items, lane, depth, mirror=False)
            for target, result in zip(targets, results[-len(targets) :], strict=True):
                target.store(result, row + column, extent=[(length - column).minimum(lanes)])

        k.spread(self.rows * tiles, run)


def _merge(
    k: KernelBuilder, less: Graph, items: Items, lane: Tile, depth: Tile, *, mirror: bool
) -> Items:
    """Sorts each block of 2**depth lanes, which is bitonic or, with `mirror`, two sorted halves."""

    def exchange(stage: Tile, *items: Tile) -> Items:
        distance = k.constant(1, "i32") << (depth - 1 - stage).to("i32")
        partner = lane ^ (stage.eq(0).select(distance * 2 - 1, distance) if mirror else distance)
        others = [x.shuffle(partner) for x in items]
        stay = _precedes(k, less, items, others) ^ (partner < lane)
        return [stay.select(x, y) for x, y in zip(items, others, strict=True)]

    return k.loop(0, depth, exchange, items)


def _precedes(k: KernelBuilder, less: Graph, ours: Items, theirs: Items) -> Tile:
    """Whether `ours` sorts first. The earlier element does, unless the later one is less.

    That takes one comparison, and two partners agree on it even if `less` is inconsistent.
    """
    later = ours[-1].maximum(theirs[-1])
    is_earlier = later.ne(ours[-1])
    pairs = list(zip(ours[:-1], theirs[:-1], strict=True))
    keys = [is_earlier.select(y, x) for x, y in pairs] + [
        is_earlier.select(*pair) for pair in pairs
    ]
    arguments = [Lanes(x, p.dtype) for x, p in zip(keys, less.parameters, strict=True)]
    (overtakes,) = evaluate(k, less, arguments)
    return is_earlier ^ (overtakes.tile & later.ne(_PADDING))
