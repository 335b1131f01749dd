"""Writes nested MLIR text, sharing repeated pure operations and hoisting invariant scalars."""

from __future__ import annotations

import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass
class _Block:
    header: str = ""
    lines: list[str] = field(default_factory=list)
    names: dict[str, str] = field(default_factory=dict)


class Allocation(NamedTuple):
    """The on-chip memory that a load fills, and the tile that is then made of it."""

    memref: str
    tensor: str
    sizes_and_element: str  # As in "32x64xf16".


class Writer:
    """A stack of open blocks. A value's depth is that of the block that defines it."""

    def __init__(self) -> None:
        self._blocks = [_Block()]
        self._counter = itertools.count()
        self.declarations: list[str] = []
        self.truncated: set[str] = set()  # The types that tiles have been cut down to.
        # The bytes of each tile that the vendor compiler fills once, and keeps throughout.
        self.constant_tiles: dict[tuple[str, tuple[int, ...]], int] = {}
        self.uses_cube = False
        # Statements that a kernel with products spells otherwise. That is known only at the end.
        self.cube_spellings: dict[str, list[str]] = {}
        self.factor_uses: Counter[Allocation] = Counter()  # How many products each load enters.
        # For each product that stops short of its tiles' depth, the loads that have no padding.
        self.unpadded_factors: list[list[Allocation]] = []

    @property
    def depth(self) -> int:
        return len(self._blocks) - 1

    @property
    def lines(self) -> list[str]:
        return self._blocks[0].lines

    def fresh(self) -> str:
        return f"%v{next(self._counter)}"

    def statement(self, text: str) -> None:
        self._blocks[-1].lines.append(text)

    def define(self, text: str) -> str:
        """Names the result of an operation that must run here, each time."""
        name = self.fresh()
        self.statement(f"{name} = {text}")
        return name

    def share(self, text: str, depth: int) -> str:
        """Names the result of a pure operation, which is written once, in the block at `depth`."""
        block = self._blocks[depth]
        if (name := block.names.get(text)) is None:
            name = block.names[text] = self.fresh()
            block.lines.append(f"{name} = {text}")
        return name

    @contextlib.contextmanager
    def rehearsal(self) -> Iterator[None]:
        """A block that is dropped, for learning the types of what some code would make."""
        self._blocks.append(_Block())
        yield
        self._blocks.pop()

    @contextlib.contextmanager
    def block(self, header: str, footer: str = "}") -> Iterator[_Block]:
        self._blocks.append(block := _Block(header))
        yield block
        self._blocks.pop()
        self._blocks[-1].lines += [block.header, *(f"  {line}" for line in block.lines), footer]
