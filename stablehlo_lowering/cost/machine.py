"""How long the chip takes to launch, to move bytes and to run vector instructions."""

from __future__ import annotations

import math
from typing import NamedTuple

from stablehlo_lowering.cost.lanes import LaneCost
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import BURST_BYTES, SORT_RUN

LAUNCH_SECONDS = 3e-6
LATENCY_SECONDS = 120e-9  # Of one DMA, and of one scalar read of device memory.
LOAD_BYTES_PER_SECOND, STORE_BYTES_PER_SECOND = 101 * 2**30, 188 * 2**30  # For one core.
CALL_CYCLES = 32  # To start and drain a vector instruction.
LANES = 64  # Of f32, in one repeat of a vector instruction.
SHUFFLE_CYCLES, COMPRESS_CYCLES = 10, 14  # For one repeat.

_SORT_CYCLES, _MERGE_CYCLES = 3.6, 78 / 128  # For each element, and for each round of merges.
_TYPICAL_TILE = 4096
_REACHED_SHARE = 2 / 3  # Of the memory's peak rate.
_CACHE_READ_BYTES, _CACHE_WRITE_BYTES = 110, 86  # In a cycle, for each cube core.
_HOST_SECONDS, _HOST_BYTES_PER_SECOND = 10e-6, 27.2e9


class Timing(NamedTuple):
    """One step on the device. `bound` names what takes most of its time.

    `share_of_chip` is how much of that time other work could not run beside it.
    """

    seconds: float
    bytes: int
    bound: str
    flops: int = 0
    share_of_chip: float = 1.0


def launched(moved: int, flops: int = 0, **seconds: float) -> Timing:
    """A launch whose units work side by side, each for so many seconds."""
    bound = max(seconds, key=seconds.__getitem__)
    longest = seconds[bound]
    return Timing(
        LAUNCH_SECONDS + longest, moved, bound if longest > LAUNCH_SECONDS else "launch", flops
    )


def memory_rate(target: Target) -> float:
    return target.chip.memory_rate * _REACHED_SHARE


def memory_seconds(
    target: Target, read: float, written: float, uncached: float | None = None, bursts: float = 0
) -> float:
    """Of what is read, the `uncached` part (by default all) comes from beyond the L2 cache.

    The cache also takes the first of the writes.
    """
    spilled = max(written - target.chip.cache_bytes / 3, 0)
    beyond = (read if uncached is None else uncached) + spilled + BURST_BYTES * bursts
    return max(beyond / memory_rate(target), cache_seconds(target, read, written))


def cache_seconds(target: Target, read: float, written: float) -> float:
    cycles = read / _CACHE_READ_BYTES + written / _CACHE_WRITE_BYTES
    return cycles / (target.cube_cores * target.chip.clock_hz)


def uncached_bytes(target: Target, size: int, read: float) -> float:
    """Reading an array again is free as far as it fits the cache."""
    once = min(read, size)
    return once + (read - once) * max(1 - target.chip.cache_bytes / size, 0)


def lane_seconds(target: Target, cost: LaneCost) -> float:
    """For one element of a typical tile, with all cores at work."""
    cycles = cost.cycles / LANES + cost.calls * CALL_CYCLES / _TYPICAL_TILE + cost.scalar_operations
    return cycles / (target.vector_cores * target.chip.clock_hz)


def sort_cycles(length: int) -> float:
    """The sort unit orders short runs, and then merges them four at a time."""
    rounds = max(math.ceil(math.log2(max(length / SORT_RUN, 1)) / 2), 1)
    return (4 + rounds) * CALL_CYCLES + length * (_SORT_CYCLES + rounds * _MERGE_CYCLES)


def copy_timing(target: Target, size: int) -> Timing:
    return launched(2 * size, memory=memory_seconds(target, size, size))


def host_copy_timing(size: int) -> Timing:
    return Timing(_HOST_SECONDS + size / _HOST_BYTES_PER_SECOND, size, "host link")
