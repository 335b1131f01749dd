"""The time of any of our kernels, from one walk of its IR.

A vector core's loads, vector work and stores overlap from one trip of a loop to the next, while
scalar code that moves data holds all three up. The kernel takes as long as its busiest block, or
as the memory that all share.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from functools import reduce
from weakref import WeakKeyDictionary

import numpy as np

from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.lanes import instruction_cost
from stablehlo_lowering.cost.machine import Timing, Traffic
from stablehlo_lowering.cost.optimised import optimised
from stablehlo_lowering.cost.runs import Numbers, Runs
from stablehlo_lowering.cost.sides import Sides
from stablehlo_lowering.ir.graph import Op
from stablehlo_lowering.ir.kernel import (
    Array,
    Instruction,
    KernelCode,
    Region,
    Register,
    Window,
    gives_lane,
)
from stablehlo_lowering.ir.kernel.elements import BITS, element_bytes
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import BLOCK_BYTES, BURST_BYTES, SORT_RUN
from stablehlo_lowering.tiles.designs import code_of

# Seconds in each of a block's units. "serial" holds up the vector core's others. "issue" is the
# scalar code that runs ahead of them, and "cube" is the time of the cube core's inner loops.
# "handing" is the wait for tiles that pass between the two kinds of core, and "until lane" is how
# long it takes until the scalar unit has the last lane that it reads.
Seconds = defaultdict[str, Numbers]

_FREE = ("constant", "block", "blocks", "one", "window", "signal", "convert", "bitcast")
_VECTOR_PIPES = ("load", "vector", "store", "issue")
_REPEAT_BITS = 2048

_TIMINGS: WeakKeyDictionary[KernelCode, Timing] = WeakKeyDictionary()


def kernel_timing(launch: Op, target: Target) -> Timing:
    """The time of a `kernel` operation."""
    arrays = (*launch.in_place_operands, *launch.results)
    return code_timing(code_of(launch["design"], [x.type for x in arrays], arrays, target), target)


def code_timing(code: KernelCode, target: Target) -> Timing:
    if code not in _TIMINGS:
        with np.errstate(all="ignore"):  # A sample may divide by 0 where its result is not used.
            _TIMINGS[code] = _Walk(code, target).timing()
    return _TIMINGS[code]


class _Walk:
    def __init__(self, code: KernelCode, target: Target) -> None:
        self._code, self._target, self._chip = code, target, target.chip
        self._cycle = 1 / target.chip.clock_hz
        self._sides = Sides(code)
        # The vector cores of a block with a cube each take their share of every tile.
        self._sharers = target.chip.cube.vector_cores if code.uses_cube else 1
        self._traffic = Traffic()
        self._busy: dict[str, float] = defaultdict(float)
        self._flops = 0.0

    def timing(self) -> Timing:
        code, runs = self._code, Runs.of(self._code)
        spent = self._region(optimised(code.body), runs)
        vector, cube = self._latency(spent), self._on_cube(spent)
        blocks = (vector + cube if code.take_turns else np.maximum(vector, cube)) + spent["handing"]
        longest = float(np.max(blocks))
        cores = self._target.cube_cores if code.uses_cube else self._target.vector_cores
        if code.uses_cube:
            bound = "cube" if runs.sum(cube) > runs.sum(vector) else "vector"
        else:
            bound = max(self._busy, key=self._busy.__getitem__, default="vector")
        bound = "few cores" if 2 * code.blocks <= cores else bound
        occupied = runs.sum(blocks) / cores
        return self._traffic.timing(self._target, round(self._flops), bound, longest, occupied)

    # How the units' times combine.

    def _latency(self, spent: Seconds) -> Numbers:
        """The time of one pass through all of the vector core's units."""
        return sum(spent[x] for x in (*_VECTOR_PIPES, "serial"))

    def _on_cube(self, spent: Seconds) -> Numbers:
        """The cube loads ahead, and half of its products' time hides behind its transfers."""
        transfers = np.maximum(spent["cube load"], spent["cube store"])
        return spent["cube"] + transfers + spent["product"] / 2

    def _nested(self, x: Instruction, runs: Runs, spent: Seconds) -> None:
        """The first trip passes through every unit, and each later one waits for the slowest."""
        assert x.region is not None
        if not (inner := runs.inside(x)).total:
            return
        each = self._region(x.region, inner)
        each["issue"] += self._cycle
        if x.name == "when" or each.keys() <= {
            "load",
            "issue",
            "until lane",
        }:  # It joins the work around it.
            is_scalar_code = x.name == "loop" and "load" not in each
            for unit, seconds in each.items():
                spent["serial" if is_scalar_code else unit] += inner.sum_in_outer(seconds)
            return
        latency = self._latency(each)
        interval = reduce(np.maximum, [each[x] for x in _VECTOR_PIPES]) + each["serial"]
        waits = _waits_for_memory(x.region)
        if self._code.take_turns or (waits and any(map(gives_lane, x.region.instructions))):
            interval = latency
        elif waits:
            interval += each["store"]
        if "until lane" in each:  # The scalar unit starts the next trip's loads only then.
            interval = np.maximum(interval, each["until lane"] + each["serial"])
        filling = inner.sum(latency - interval) / inner.total * (inner.counts > 0)
        spent["serial"] += inner.sum_in_outer(interval) + filling
        if self._code.uses_cube:
            spent["cube"] += inner.sum_in_outer(self._on_cube(each))
            spent["handing"] += inner.sum_in_outer(each["handing"])

    # What each instruction takes.

    def _region(self, region: Region, runs: Runs) -> Seconds:
        spent: Seconds = defaultdict(float)
        first_load = None
        for x in region.instructions:
            if x.name == "load_parts" and x.region is not None:
                for unit, seconds in self._region(x.region, runs).items():
                    spent[unit] += seconds
            elif x.region is not None:
                self._nested(x, runs, spent)
            elif x.name in ("load", "fetch", "store", "read"):
                self._transfer(x, runs, spent)
            elif x.name == "product":
                self._product(x, runs, spent)
            elif x.name == "await":
                spent["cube" if x["on_cube"] else "serial"] += self._chip.latency_seconds / 2
            elif x not in self._sides.on_cube:
                self._compute(x, runs, spent)
            if first_load is None and x.name == "load":
                first_load = spent["load"]
            elif first_load is not None and gives_lane(x):
                spent["until lane"] = first_load + spent.get("vector", 0)
            for tile in self._sides.handed_over.intersection(x.results):
                self._hand_over(tile, tile.source in self._sides.on_cube, runs, spent)
        for unit, name in ("load", "memory"), ("vector", "vector"), ("issue", "scalar"):
            if unit in spent:
                self._busy[name] += runs.sum(spent[unit])
        return spent

    def _compute(self, x: Instruction, runs: Runs, spent: Seconds) -> None:
        if x.results and not x.results[0].shape and x.name != "reduce":
            runs.evaluate(x)
            if x.name not in _FREE:
                spent["issue"] += self._cycle
            return
        if x.name == "set_lane":
            spent["issue"] += self._cycle
        if not (cost := instruction_cost(x)).calls:
            return
        core, tiles = self._chip.vector, _tiles_of(x)
        lanes = max(math.prod(y.shape) for y in tiles) / self._sharers
        bits = max(math.prod(y.shape) * BITS[y.element] for y in tiles) / self._sharers
        if not self._code.uses_cube:
            self._flops += runs.total * lanes
        if cost.scalar_operations:
            spent["serial"] += cost.scalar_operations * lanes * self._cycle
            self._busy["scalar"] += runs.total * cost.scalar_operations * lanes * self._cycle
            return
        special = {"shuffle": core.shuffle_cycles, "compress": core.compress_cycles}
        cycles: float = core.call_cycles + special.get(x.name, cost.cycles) * math.ceil(
            bits / _REPEAT_BITS
        )
        *rows, width = x.operands[0].shape or (1,) if x.operands else (1,)
        if x.name == "shuffle":  # Its lanes first become addresses.
            cycles += core.call_cycles + 2 * math.ceil(bits / _REPEAT_BITS)
        elif x.name == "reduce" and x["axis"] == len(rows):
            cycles += core.row_total_cycles * math.prod(rows) / self._sharers
        elif x.name == "sort":  # The unit orders short runs, and then merges them four at a time.
            rounds = max(math.ceil(math.log2(max(width / SORT_RUN, 1)) / 2), 1)
            merging = width * (core.sort_cycles + rounds * core.merge_cycles)
            cycles = math.prod(rows) * ((4 + rounds) * core.call_cycles + merging)
        spent["vector"] += cycles * self._cycle

    def _transfer(self, x: Instruction, runs: Runs, spent: Seconds) -> None:
        is_store = x.name == "store"
        window = Window.of(x.operands[is_store])
        tile = x.operands[0] if is_store else x.results[0] if x.results else None
        whole = tile.shape if tile is not None and tile.shape else [1] * len(window.extent)
        extent = [runs.value(*pair) for pair in zip(window.extent, whole, strict=True)]
        strides = [runs.value(y, 0) for y in window.strides]
        itemsize, elements = element_bytes(window.buffer.element), math.prod(extent)
        bursts = elements / _contiguous_run(extent, strides)
        assert window.buffer.source is not None
        array: Array = window.buffer.source["value"]
        size = runs.sum(elements) * itemsize
        self._traffic.add(array, size, runs.sum(bursts), is_store=is_store)
        if x.name == "read":
            spent["serial"] += self._chip.latency_seconds
            self._busy["scalar"] += runs.total * self._chip.latency_seconds
        elif x in self._sides.on_cube:
            self._cube_transfer(
                np.maximum(elements * itemsize, bursts * BURST_BYTES), is_store, spent
            )
        else:
            row = extent[-1] if window.strides[-1] == 1 else 1
            padded = elements / row * np.ceil(row * itemsize / BLOCK_BYTES) * BLOCK_BYTES
            shares = padded / self._sharers, bursts / self._sharers
            unit = "store" if is_store else "load"
            spent[unit] = spent[unit] + machine.dma_seconds(
                self._target, *shares, is_store=is_store
            )
            if x.name == "load" and x.operands[1:] and tile is not None:  # It is padded first.
                repeats = math.prod(tile.shape) * itemsize * 8 / _REPEAT_BITS
                spent["vector"] += (self._chip.vector.call_cycles + repeats) * self._cycle

    def _cube_transfer(self, size: Numbers, is_store: bool, spent: Seconds) -> None:
        rate = self._chip.cube.store_rate if is_store else self._chip.cube.load_rate
        spent["cube store" if is_store else "cube load"] += self._chip.latency_seconds + size / rate

    def _product(self, x: Instruction, runs: Runs, spent: Seconds) -> None:
        left, right, _ = x.operands
        (m, k), n = left.shape, right.shape[1]
        seconds = machine.cube_seconds(self._target, 1, m, n, k, element_bytes(left.element))
        spent["product"] += seconds * self._target.cube_cores
        self._flops += runs.total * 2 * m * n * k

    def _hand_over(self, tile: Register, from_cube: bool, runs: Runs, spent: Seconds) -> None:
        """A tile passes between the two kinds of core through the L2 cache."""
        size = math.prod(tile.shape) * element_bytes(tile.element)
        self._cube_transfer(size, from_cube, spent)
        spent["load" if from_cube else "store"] += machine.dma_seconds(
            self._target, size / self._sharers, 1, is_store=not from_cube
        )
        spent["handing"] += self._chip.latency_seconds
        workspace = Array(tile, size * self._code.blocks)
        for is_store in True, False:
            self._traffic.add(workspace, size * runs.total, 0, is_store=is_store)


def _tiles_of(x: Instruction) -> Sequence[Register]:
    """The tiles whose lanes an instruction passes over."""
    if x.name == "set_slice":
        return x.operands[1:2]
    return x.results if x.name == "shuffle" else (*x.operands, *x.results)


def _contiguous_run(extent: Sequence[Numbers], strides: Sequence[Numbers]) -> Numbers:
    """How many of a window's elements lie end to end in memory."""
    run, goes_on = 1, True
    for length, stride in zip(extent[::-1], strides[::-1], strict=True):
        goes_on = goes_on & ((length == 1) | (stride == run))
        run = run * (1 + (length - 1) * goes_on)
    return run


def _waits_for_memory(region: Region) -> bool:
    """Whether a trip may load what the one before it stored, and so must wait for that."""
    loaded, stored = (
        {Window.of(x.operands[at]).buffer for x in region.instructions if x.name == name}
        for at, name in enumerate(("load", "store"))
    )
    return not loaded.isdisjoint(stored)
