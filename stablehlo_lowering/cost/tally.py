"""Adds up a fused kernel's work into its time.

A core's loads, vector work and stores overlap from one tile to the next, while its scalar code
holds all three up. The kernel takes as long as its busiest core, or as the memory that all share.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.lanes import LaneCost
from stablehlo_lowering.cost.machine import CALL_CYCLES, LANES, LATENCY_SECONDS, Timing
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import BURST_BYTES


@dataclass
class Pipes:
    """Seconds in each of a core's units."""

    load: float = 0
    vector: float = 0
    store: float = 0
    scalar: float = 0
    float64: float = 0  # The scalar unit's too.


class Tally:
    """The time of the busiest core, and the traffic of all."""

    def __init__(self, target: Target, tasks: int) -> None:
        self._target, self._tasks = target, tasks
        self._cycle = 1 / target.chip.clock_hz
        self._share = ceil_divide(tasks, target.vector_cores)
        self._core_seconds = 0.0
        self._busy: dict[str, float] = defaultdict(float)
        self._read: dict[tuple[Hashable, int], float] = defaultdict(float)
        self._written = self._bursts = 0.0

    def compute(self, pipes: Pipes, cost: LaneCost, lanes: int, in_use: int | None = None) -> None:
        pipes.float64 += cost.float64_operations * (in_use or lanes) * self._cycle
        if lanes == 1:
            pipes.scalar += cost.calls * self._cycle
            return
        cycles = cost.calls * CALL_CYCLES + cost.cycles * ceil_divide(lanes, LANES)
        pipes.vector += cycles * self._cycle
        pipes.scalar += (cost.scalar_operations - cost.float64_operations) * lanes * self._cycle

    def dma(self, pipes: Pipes, size: float, dmas: float, bursts: float, *, is_store: bool) -> None:
        moved = size + BURST_BYTES * bursts
        if is_store:
            pipes.store += dmas * LATENCY_SECONDS + moved / machine.STORE_BYTES_PER_SECOND
        else:
            pipes.load += dmas * LATENCY_SECONDS + moved / machine.LOAD_BYTES_PER_SECOND

    def read(self, array: Hashable, array_size: int, size: float, bursts: float) -> None:
        self._read[array, array_size] += size
        self._bursts += bursts

    def write(self, size: float, bursts: float) -> None:
        self._written += size
        self._bursts += bursts

    def overlap(self, pipes: Pipes, tiles: int, times: int) -> None:
        """The first tile passes through every unit, and each later one waits for the slowest."""
        units = {"memory": max(pipes.load, pipes.store), "vector": pipes.vector}
        first = pipes.load + pipes.vector + pipes.store
        later = (tiles - 1) * max(units.values())
        self._core_seconds += times * (first + later + tiles * (pipes.scalar + pipes.float64))
        for unit, seconds in (*units.items(), ("scalar", pipes.scalar), ("float64", pipes.float64)):
            self._busy[unit] += times * tiles * seconds

    def timing(self, flops: int) -> Timing:
        target, read = self._target, sum(self._read.values())
        uncached = sum(
            machine.uncached_bytes(target, size, n) for (_, size), n in self._read.items()
        )
        shared = machine.memory_seconds(target, read, self._written, uncached, self._bursts)
        busiest = max(self._busy, key=self._busy.__getitem__)
        if 2 * self._tasks <= target.vector_cores and busiest != "float64":
            busiest = "few cores"
        seconds = max(shared, self._core_seconds)
        bound = "memory" if seconds == shared else busiest
        timing = machine.launched(round(read + self._written), flops, **{bound: seconds})
        occupied = self._core_seconds * self._tasks / (self._share * target.vector_cores)
        return timing._replace(share_of_chip=max(shared, occupied) / seconds if seconds else 0)
