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


class Timing(NamedTuple):
    """One step on the device. `bound` names what takes most of its time.

    `share_of_chip` is how much of that time other work could not run beside it.
    """

    seconds: float
    bytes: int
    bound: str
    flops: int = 0
    share_of_chip: float = 1.0


def launched(target: Target, moved: int, bound: str, seconds: float, flops: int = 0) -> Timing:
    """A launch whose work takes so many seconds."""
    launch = target.chip.launch_seconds
    return Timing(launch + seconds, moved, bound if seconds > launch else "launch", flops)


class Traffic:
    """What all cores of a launch move between device memory and the chip."""

    def __init__(self) -> None:
        self._read: dict[Array, float] = defaultdict(float)
        self._written: dict[Array, float] = defaultdict(float)
        self._bursts = 0.0

    def add(self, array: Array, size: float, bursts: float, *, is_store: bool) -> None:
        (self._written if is_store else self._read)[array] += size
        self._bursts += bursts

    def timing(self, target: Target, flops: int, bound: str, core: float, average: float) -> Timing:
        """`core` is the time of the busiest core, which `bound` explains, and `average` of all."""
        read, written = sum(self._read.values()), sum(self._written.values())
        # What is read again, or written again, stays in the cache as far as its array fits.
        uncached, distinct = (
            sum(_uncached_bytes(target, array.bytes, size) for array, size in sizes.items())
            for sizes in (self._read, self._written)
        )
        shared = memory_seconds(target, uncached, distinct, self._bursts)
        shared = max(shared, cache_seconds(target, read, written))
        seconds = max(shared, core)
        bound = "memory" if seconds == shared else bound
        timing = launched(target, round(read + written), bound, seconds, flops)
        return timing._replace(share_of_chip=max(shared, average) / seconds if seconds else 0)


def _uncached_bytes(target: Target, size: int, moved: float) -> float:
    once = min(moved, size)
    return once + (moved - once) * max(1 - target.chip.cache_bytes / max(size, 1), 0)


def memory_rate(target: Target) -> float:
    return target.chip.memory_rate * target.chip.sustained_share


def memory_seconds(target: Target, read: float, written: float, bursts: float = 0) -> float:
    """What is read comes from beyond the L2 cache, which takes the first of the writes."""
    spilled = max(written - target.chip.cache_bytes / 3, 0)
    beyond = read + spilled + BURST_BYTES * bursts
    return max(beyond / memory_rate(target), cache_seconds(target, read, written))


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


def copy_timing(target: Target, size: int) -> Timing:
    return launched(target, 2 * size, "memory", memory_seconds(target, size, size))


def host_copy_timing(target: Target, size: int) -> Timing:
    return Timing(target.chip.host_seconds + size / target.chip.host_rate, size, "host link")
