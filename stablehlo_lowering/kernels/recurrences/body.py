"""A whole counted loop. Each core takes strips of the lanes through every trip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stablehlo_lowering.ir import in_kernel
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Type, Value, trace
from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.ir.vectorizer import Vectorizer
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile
from stablehlo_lowering.tiles.arrays import write_graph

_MIN_LANES = 64
_TEMPORARIES = 12  # Tiles, beside those that hold state or are on their way to or from memory.


@dataclass(frozen=True)
class Recurrence:
    """A loop as a kernel. `body(lane, count)` is one lane's work, on data indexed by `lane`."""

    name: ClassVar[str] = "recurrence"
    body: Graph
    lanes: int
    count: int

    def for_strip(self, width: int) -> Graph:
        """Traces `width` lanes. The parameters are the first, the trips, and those in use."""

        def run(first: Value, count: Value, in_use: Value) -> list[Value]:
            return _Strip(width, first, in_use).run(self.body, first, count)

        lane, count = (x.type for x in self.body.parameters)
        return trace(run, [lane, count, lane], Rules())

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        # State is counted where it is loaded, and not again where it is stored.
        moved = (op for op in self.body.walk() if op.name == "load" or op not in self.body.ops)
        tiles = 3 * sum(bool(op.attrs.get("pitches")) for op in moved) + _TEMPORARIES
        share = ceil_divide(self.lanes, k.target.vector_cores)
        width = bucket(share, _MIN_LANES, max(k.target.buffer_bytes // (4 * tiles), _MIN_LANES))
        count, lanes = k.argument(self.count, "i32"), k.argument(self.lanes, "i64")

        def run(task: Tile) -> None:
            first = task.to("i64") * width
            in_use = (lanes - first).minimum(width)
            write_graph(
                k, self.for_strip(width), [first, count, in_use], buffers, in_use.to("index")
            )

        k.spread(ceil_divide(self.lanes, width), run)


class _Strip(Vectorizer):
    """Runs neighbouring lanes at once. They lie side by side, so one DMA serves them all."""

    def __init__(self, width: int, first: Value, in_use: Value) -> None:
        super().__init__(width, is_last=True)
        self._first, self._in_use = first, in_use

    def carried(self, x: Value) -> Value:
        """State that starts as the same in all lanes stays so, or they would not have separated."""
        return x

    def step(self, op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.name == "store" and not op["pitches"]:
            at = in_kernel.Addresses(op["buffer"], operands[0])
            in_kernel.store(at, operands[-1], is_any=self._first.eq(0))
            return []
        if not op.attrs.get("pitches"):
            return super().step(op, operands)
        at = in_kernel.Addresses(op["buffer"], operands[0] + self._first, [self._in_use], [1])
        if op.name == "load":
            return [in_kernel.load(at, Type((self.count,), op.result.dtype))]
        in_kernel.store(at, self.each(operands[-1]))
        return []
