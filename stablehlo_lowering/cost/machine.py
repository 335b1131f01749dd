"""How long the chip takes to launch, to move bytes and to multiply."""

from __future__ import annotations

import math
from collections import defaultdict
from typing import NamedTuple

from stablehlo_lowering.cost.lanes import LaneCost
from stablehlo_lowering.ir.kernel import Array
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import BURST_BYTES, CUBE_SIDE

_TYPICAL_TILE = 4096


class Footprint(NamedTuple):
    """The bytes that a launch reads and writes, each counted once.

    `cached` is how many of those that it reads an earlier launch has left in the L2 cache.
    """

    read: float
    written: float
    cached: float = 0


class Timing(NamedTuple):
    """One step on the device. `bound` names what takes most of its time.

    `share_of_chip` is how much of that time other work could not run beside it.
    """

    seconds: float
    bytes: int
    bound: str
    flops: int = 0
    share_of_chip: float = 1.0
    start_seconds: float = 0.0  # The part of its time that it would take with nothing to do.
    footprint: Footprint = Footprint(0, 0)


def launch_seconds(target: Target, share_of_cores: float) -> float:
    lone, full = target.chip.lone_launch_seconds, target.chip.launch_seconds
    return lone + (full - lone) * min(share_of_cores, 1)


def launched(
    start: float, seconds: float, moved: int, bound: str, flops: int, footprint: Footprint
) -> Timing:
    """A launch that takes `start` seconds, and whose work takes so many more."""
    bound = bound if seconds > start else "launch"
    return Timing(start + seconds, moved, bound, flops, start_seconds=start, footprint=footprint)


class Demand(NamedTuple):
    """All that a kernel's time depends on, but for what is in the L2 cache when it starts."""

    traffic: Traffic
    busiest_core: float  # Its seconds, which `bound` explains.
    average_core: float
    bound: str
    flops: int = 0
    share_of_cores: float = 1
    uses_cube: bool = False

    def timing(self, target: Target, cached: float = 0) -> Timing:
        moved, footprint, shared = self.traffic.totals(target, cached)
        shared /= target.chip.cube.memory_share if self.uses_cube else 1
        seconds = max(shared, self.busiest_core, self.average_core)
        bound = "memory" if seconds == shared else self.bound
        start = launch_seconds(target, self.share_of_cores)
        timing = launched(start, seconds, moved, bound, self.flops, footprint)
        share_of_chip = max(shared, self.average_core) / seconds if seconds else 0
        return timing._replace(share_of_chip=share_of_chip)


class Traffic:
    """What all cores of a launch move between device memory and the chip."""

    def __init__(self) -> None:
        self._read: dict[Array, float] = defaultdict(float)
        self._written: dict[Array, float] = defaultdict(float)
        self._bursts = 0.0

    def add(self, array: Array, size: float, bursts: float, *, is_store: bool) -> None:
        (self._written if is_store else self._read)[array] += size
        self._bursts += bursts

    def totals(self, target: Target, cached: float) -> tuple[int, Footprint, float]:
        """The bytes that move, their footprint, and their time."""
        read, written = sum(self._read.values()), sum(self._written.values())
        # What is read again, or written again, stays in the cache as far as its array fits.
        missed, fresh = (
            sum(_uncached_bytes(target, array.bytes, size) for array, size in sizes.items())
            for sizes in (self._read, self._written)
        )
        seconds = memory_seconds(target, missed, fresh, cached, self._bursts)
        seconds = max(seconds, cache_seconds(target, read, written))
        return round(read + written), Footprint(missed, fresh, cached), seconds


def _uncached_bytes(target: Target, size: int, moved: float) -> float:
    once = min(moved, size)
    return once + (moved - once) * max(1 - target.chip.cache_bytes / max(size, 1), 0)


def memory_seconds(
    target: Target, read: float, written: float, cached: float = 0, bursts: float = 0
) -> float:
    """A launch may leave as much in the cache as it found there. More pushes older writes out."""
    chip = target.chip
    as_written = max(written - cached, 0) + BURST_BYTES * bursts
    at_peak = max(read - cached, 0) / chip.read_share + as_written / chip.write_share
    return max(at_peak / chip.memory_rate, cache_seconds(target, read, written))


def cache_seconds(target: Target, read: float, written: float) -> float:
    cube = target.chip.cube
    cycles = read / cube.cache_read_bytes + written / cube.cache_write_bytes
    return cycles / (target.cube_cores * target.chip.clock_hz)


def dma_seconds(
    target: Target, size: float, bursts: float, dmas: float = 1, *, is_store: bool
) -> float:
    """The time that one vector core takes to load or store so many bytes."""
    core = target.chip.vector
    moving = (size + BURST_BYTES * bursts) / (core.store_rate if is_store else core.load_rate)
    return dmas * target.chip.latency_seconds + moving


def lane_seconds(target: Target, cost: LaneCost) -> float:
    """The time of one element of a typical tile, with all cores at work."""
    core = target.chip.vector
    cycles = cost.cycles / core.lanes + cost.calls * core.call_cycles / _TYPICAL_TILE
    return (cycles + cost.scalar_operations) / (target.vector_cores * target.chip.clock_hz)


def cube_seconds(target: Target, batch: int, m: int, n: int, k: int, itemsize: int) -> float:
    """All cube cores share the products. Each takes a cycle for a block of 16-bit numbers."""
    cycles = batch * math.prod(ceil_divide(x, CUBE_SIDE) for x in (m, n, k))
    cycles_each = 4 if itemsize == 4 else itemsize / 2
    return cycles * cycles_each / (target.cube_cores * target.chip.clock_hz)


def copy_timing(target: Target, size: int, cached: float = 0) -> Timing:
    footprint = Footprint(size, size, cached)
    seconds = memory_seconds(target, *footprint)
    return launched(target.chip.launch_seconds, seconds, 2 * size, "memory", 0, footprint)


def host_copy_timing(target: Target, size: int) -> Timing:
    return Timing(target.chip.host_seconds + size / target.chip.host_rate, size, "host link")
