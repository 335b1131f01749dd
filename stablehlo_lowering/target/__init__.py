"""The chip that a program is compiled for, and what the program may use of it."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from stablehlo_lowering.target.chips import CHIPS, Chip
from stablehlo_lowering.target.topology import Seat


@dataclass(frozen=True)
class Target:
    """`soc` is CANN's name for the chip; a kernel may use `buffer_bytes` of a vector core's buffer.

    A program may use `memory_bytes`, and none of the vendor's features named in `disabled`.
    `seats` has each partition's device, and may be empty if all are in one process and server.
    `deterministic` says whether the library is asked for results that are the same in every run.
    """

    soc: str
    chip: Chip
    vector_cores: int
    buffer_bytes: int
    memory_bytes: int
    disabled: frozenset[str]
    seats: tuple[Seat, ...] = field(default=(), hash=False)  # Caches hash a target often.
    deterministic: bool = True

    @staticmethod
    def of(
        soc: str,
        vector_cores: int,
        memory_limit: int | None = None,
        disabled: frozenset[str] = frozenset(),
    ) -> Target:
        if soc not in CHIPS:
            raise ValueError(f"jax-npu does not know the chip {soc}. It knows {', '.join(CHIPS)}")
        chip = CHIPS[soc]
        memory = min(memory_limit or chip.memory_bytes, chip.memory_bytes)
        return Target(soc, chip, vector_cores, chip.vector.buffer_bytes, memory, disabled)

    def in_rank_order(self, group: Sequence[int]) -> tuple[int, ...]:
        """The order that the runtime's communicator gives these partitions.

        HCCL needs each host's ranks side by side, so a group that spans processes is sorted.
        """
        if not self.seats or len({self.seats[x].process for x in group}) <= 1:
            return tuple(group)
        return tuple(sorted(group, key=self.seats.__getitem__))

    def share_of(self, length: int, tasks: int, least: int) -> int:
        """How much of a reduced axis one core takes, if the other axes give so many `tasks`."""
        return max(math.ceil(length / max(self.vector_cores // tasks, 1)), least)

    @property
    def cube_cores(self) -> int:
        return self.vector_cores // self.chip.cube.vector_cores

    @contextlib.contextmanager
    def made_current(self) -> Iterator[None]:
        token = _CURRENT.set(self)
        try:
            yield
        finally:
            _CURRENT.reset(token)


_CURRENT: ContextVar[Target] = ContextVar("target")


def current_target() -> Target:
    """The target that is being legalized for. A rule is given only its operation, so it asks."""
    return _CURRENT.get()
