"""Writes each stage of one compilation to a folder of its own, for those who ask."""

from __future__ import annotations

import itertools
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from stablehlo_lowering.codegen.source import KernelSource
from stablehlo_lowering.ir.graph import Graph
from stablehlo_lowering.ir.verifier import verify

_Outcome = TypeVar("_Outcome")


class Dump:
    """Writes nothing if `parent` is None. Graphs that are written are also verified."""

    always_verifies = False  # The tests turn this on.

    def __init__(self, parent: Path | None, program_name: str) -> None:
        self._stages = itertools.count()
        self._folder: Path | None = None
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
            prefix = re.sub(r"\W", "_", program_name, flags=re.ASCII)[:80]
            self._folder = Path(tempfile.mkdtemp(prefix=f"{prefix}-", dir=parent))

    def stage(
        self, name: str, outcome: _Outcome, text: Callable[[_Outcome], str] = str
    ) -> _Outcome:
        """Gives the outcome back, so that the call can wrap the stage."""
        if self._folder is not None:
            path = self._folder / f"{next(self._stages):02}-{name}.txt"
            path.write_text(text(outcome), "utf-8")
        return outcome

    def graph(self, name: str, graph: Graph, *, is_legal: bool = True) -> Graph:
        self.stage(name, graph)
        if self._folder is not None or Dump.always_verifies:
            verify(graph, is_legal=is_legal)
        return graph

    def kernel(self, source: KernelSource, failure: Exception | None = None) -> KernelSource:
        """Kernels that the vendor compiler refused are kept apart, headed by its reason."""
        if self._folder is None:
            return source
        path = self._folder / (
            f"refused/{source.name}.txt" if failure else f"kernels/{source.name}.mlir"
        )
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"// {failure}\n{source.text}" if failure else source.text, "utf-8")
        return source
