"""Forecasts what `cost/walk.py` would say of a fusion with some tile, without building its kernel.

The search for a tile tries dozens for every fusion that is considered, and building each would
take several times as long as the whole compilation. A forecast only ranks tiles and fusions: the
kernel that is chosen is priced by the walk.
"""

from dataclasses import dataclass

from stablehlo_lowering.cost.lanes import LaneCost
from stablehlo_lowering.cost.machine import Demand, Timing, Traffic, dma_seconds
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.target import Target


@dataclass
class Pipes:
    """Seconds in each of a core's units."""

    load: float = 0
    vector: float = 0
    store: float = 0
    scalar: float = 0


class Tally:
    """The time of the busiest core, and the traffic of all."""

    def __init__(self, target: Target) -> None:
        self.target, self.traffic = target, Traffic()
        self.cycle = 1 / target.chip.clock_hz
        self._core_seconds = 0.0

    def compute(self, pipes: Pipes, cost: LaneCost, lanes: int, in_use: int | None = None) -> None:
        pipes.scalar += cost.float64_operations * (in_use or lanes) * self.cycle
        if lanes == 1:
            pipes.scalar += cost.calls * self.cycle
            return
        core = self.target.chip.vector
        cycles = cost.calls * core.call_cycles + cost.cycles * ceil_divide(lanes, core.lanes)
        pipes.vector += cycles * self.cycle
        pipes.scalar += (cost.scalar_operations - cost.float64_operations) * lanes * self.cycle

    def dma(self, pipes: Pipes, size: float, dmas: float, bursts: float, *, is_store: bool) -> None:
        seconds = dma_seconds(self.target, size, bursts, dmas, is_store=is_store)
        if is_store:
            pipes.store += seconds
        else:
            pipes.load += seconds

    def overlap(self, pipes: Pipes, tiles: int, times: int) -> None:
        """The first tile passes through every unit, and each later one waits for the slowest."""
        units = pipes.load, pipes.vector, pipes.store
        self._core_seconds += times * (sum(units) + (tiles - 1) * max(units) + tiles * pipes.scalar)

    def timing(self) -> Timing:
        return Demand(self.traffic, self._core_seconds, self._core_seconds, "cores").timing(
            self.target
        )
