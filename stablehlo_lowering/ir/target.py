"""The chip that a program is compiled for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stablehlo_lowering.ir.sizes import ceil_divide


class Chip(NamedTuple):
    """The vendor's published figures. docs/simulator.md gives their sources."""

    clock_hz: float
    memory_bytes: int
    memory_bytes_per_second: float
    cache_bytes: int  # The L2 cache, which all cores share.


_CHIPS = {
    "Ascend910B1": Chip(1.85e9, 64 << 30, 1.8e12, 192 << 20),
    "Ascend910B2": Chip(1.80e9, 64 << 30, 1.8e12, 192 << 20),
    "Ascend910B3": Chip(1.80e9, 64 << 30, 1.6e12, 192 << 20),
    "Ascend910B4": Chip(1.50e9, 32 << 30, 0.8e12, 96 << 20),
}
BUFFER_BYTES = 192 * 1024
COPY_ALIGNMENT = 64  # CANN copies only between such addresses.
BLOCK_BYTES = 32  # The on-chip buffer is addressed in blocks.
LONGEST_ROW = 65535  # Elements, in a matrix that the cube loads from where it lies.
SORT_RUN = 32  # The sort unit starts from runs of this length.
BURST_BYTES = 192  # Starting a contiguous run in device memory takes as long as moving so much.


class Seat(NamedTuple):
    """Where a device is in a job."""

    host: int
    process: int
    device: int


@dataclass(frozen=True)
class Target:
    """`soc` is CANN's name for the chip; `buffer_bytes` is one vector core's on-chip buffer.

    A program may use `memory_bytes`, and none of the vendor's features named in `disabled`.
    `seats` has each partition's device, and may be empty if they are all in one process.
    `deterministic` says whether the library is asked for results that are the same in every run.
    """

    soc: str
    chip: Chip
    vector_cores: int
    buffer_bytes: int
    memory_bytes: int
    disabled: frozenset[str]
    seats: tuple[Seat, ...] = ()
    deterministic: bool = True

    @staticmethod
    def of(
        soc: str,
        vector_cores: int,
        memory_limit: int | None = None,
        disabled: frozenset[str] = frozenset(),
    ) -> Target:
        """A chip without published figures, such as a 910_93, is assumed to be like a 910B2."""
        chip = _CHIPS.get(soc[: len("Ascend910B2")], _CHIPS["Ascend910B2"])
        memory = min(memory_limit or chip.memory_bytes, chip.memory_bytes)
        return Target(soc, chip, vector_cores, BUFFER_BYTES, memory, disabled)

    def in_rank_order(self, group: Sequence[int]) -> tuple[int, ...]:
        """The order that the runtime's communicator gives these partitions.

        HCCL needs each host's ranks side by side, so a group that spans processes is sorted.
        """
        if not self.seats or len({self.seats[x].process for x in group}) <= 1:
            return tuple(group)
        return tuple(sorted(group, key=self.seats.__getitem__))

    def share_of(self, length: int, tasks: int, least: int) -> int:
        """How much of a reduced axis one core takes, if the other axes give so many `tasks`."""
        return max(ceil_divide(length, max(self.vector_cores // tasks, 1)), least)

    @property
    def cube_cores(self) -> int:
        return self.vector_cores // 2
