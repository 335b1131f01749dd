"""Records nested instructions, sharing repeated pure ones and hoisting invariant scalars."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

from stablehlo_lowering.ir.kernel import Instruction, Region, Register


class Recorder:
    """A stack of open regions. A value's depth is that of the region that defines it."""

    def __init__(self) -> None:
        self.regions = [Region()]
        self.shared: list[dict[Hashable, Any]] = [{}]  # Each region's pure results.
        self.truncated: set[str] = set()  # The types that tiles have been cut down to.
        # The bytes of each tile that the vendor compiler fills once, and keeps throughout.
        self.constant_tiles: dict[tuple[Register, tuple[int, ...]], int] = {}
        self.uses_cube = False

    @property
    def depth(self) -> int:
        return len(self.regions) - 1

    def add(
        self,
        name: str,
        operands: Sequence[Register | int],
        results: Sequence[Register] = (),
        *,
        depth: int = -1,
        region: Region | None = None,
        **attrs: Any,
    ) -> Instruction:
        """Ends the region at `depth`, by default the innermost, with an instruction."""
        instruction = Instruction(name, tuple(operands), tuple(results), attrs, region)
        for result in results:
            result.source = instruction
        self.regions[depth].instructions.append(instruction)
        return instruction

    @contextlib.contextmanager
    def region(self) -> Iterator[Region]:
        """Collects what is recorded meanwhile, for the caller to give to an instruction."""
        self.regions.append(region := Region())
        self.shared.append({})
        yield region
        self.regions.pop()
        self.shared.pop()
