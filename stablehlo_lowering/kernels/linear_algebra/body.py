"""The two kernels that run a routine from start to end on chip."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stablehlo_lowering.ir import in_kernel, ops
from stablehlo_lowering.ir.dtypes import BOOL
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Type, Value, replay, trace
from stablehlo_lowering.ir.sizes import bucket
from stablehlo_lowering.ir.vectorizer import Vectorizer
from stablehlo_lowering.kernels.linear_algebra import matrix as m
from stablehlo_lowering.tiles import Buffer, Integer, KernelBuilder, Tile
from stablehlo_lowering.tiles.arrays import write_graph
from stablehlo_lowering.tiles.spans import Span, for_each_tile


@dataclass(frozen=True)
class OnCores:
    """Each core takes one of the batch at a time. The graph works on `shapes` padded with zeros.

    Its first parameters are the `lengths`. The last axes of the last `split` arrays are cut into
    strips, each of which is a task of its own.
    """

    name: ClassVar[str] = "routine"
    graph: Graph
    batch: int
    shapes: tuple[tuple[int, ...], ...]
    lengths: tuple[int, ...]
    split: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        lengths = [k.argument(n, "i32") for n in self.lengths]
        parameters = self.graph.parameters[len(lengths) :]
        sizes = [[k.size(n) for n in shape or (1,)] for shape in self.shapes]

        def run(matrix: Span, strip: Span) -> None:
            def window(n: int) -> tuple[Tile, Sequence[Integer], Sequence[Integer]]:
                """A buffer's offset, strides and extent."""
                whole, *strides = (math.prod(sizes[n][axis:]) for axis in range(len(sizes[n]) + 1))
                if n < len(sizes) - self.split:
                    return matrix.start * whole, strides, sizes[n]
                return matrix.start * whole + strip.start, strides, [*sizes[n][:-1], strip.length]

            tiles = []
            for n, x in enumerate(parameters):
                offset, strides, extent = window(n)
                tiles.append(buffers[n].load(offset, _squeezed(x.shape), strides, extent, pad=0))
            for n, tile in enumerate(write_graph(k, self.graph, [*lengths, *tiles]), len(tiles)):
                buffers[n].store(tile, *window(n))

        width, strip = (self.shapes[-1][-1], parameters[-1].shape[-1]) if self.split else (1, 1)
        for_each_tile(k, (self.batch, width), (1, strip), run)


@dataclass(frozen=True)
class InLanes:
    """Each lane has a matrix of its own, and there is `room` for so many.

    The batch is the last axis, so the cores share it out as they do the strips of one wide matrix.
    """

    name: ClassVar[str] = "routine_in_lanes"
    graph: Graph
    batch: int
    room: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        most = self.room * k.target.buffer_bytes // k.target.chip.vector.buffer_bytes
        lanes = bucket(max(self.batch // k.target.vector_cores, min(64, most)), 8, most)
        vectorizer, arrays = _InLanes(lanes, is_last=True), self.graph.parameters
        types = [Type((*x.shape, lanes), x.dtype) for x in arrays]
        graph = trace(lambda *xs: vectorizer.run_for_each(self.graph, *xs), types, Rules())
        shapes = tuple((*_squeezed(x.shape), self.batch) for x in (*arrays, *self.graph.results))
        OnCores(graph, batch=1, shapes=shapes, lengths=(), split=len(shapes)).write(k, *buffers)


def _squeezed(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(n for n in shape if n > 1)


class _InLanes(Vectorizer):
    """Where each lane has an index of its own, it looks up through a mask."""

    def compute(self, op: Op, *operands: Value) -> Value:
        if op.name == "lookup" and ops.repeated_scalar(operands[1]) is None:
            return self.lookup_by_mask(op, *operands)
        result = super().compute(op, *operands)
        # Positions fill the lanes, or a matrix of them would be padded along one of its own axes.
        return in_kernel.barrier(result) if op.name == "iota" else result


ON_CHIP = Rules()  # For tracing the graph of either kernel.


@ON_CHIP.rule("product")
def _by_outer_products(op: Op) -> list[Value]:
    """Multiplies in vector code, since the matrices are too small to be worth the cube."""
    # A loop takes views inside, where every trip would transpose a factor anew.
    a, b = (in_kernel.barrier(x) if x.made_by("view") else x for x in op.operands)

    def add(i: Value, total: Value) -> list[Value]:
        return [total + m.outer(m.column(a, i), m.row(b, i))]

    return m.loop(0, b.shape[0], add, [m.filled(op.result, 0)])


@ON_CHIP.rule("view")
def _spread_from_copy(op: Op) -> Sequence[Value] | None:
    """Copies a carried or a reduced vector, whose stride the vendor's compiler loses track of.

    Were one spread as it is, each element of every matrix near it would take up 32 bytes.
    """
    (x,) = op.operands
    is_at_risk = x.rank == 1 and x.dtype != BOOL and (not x.op or x.made_by("loop", "reduction"))
    return replay(op, [in_kernel.barrier(x)]) if is_at_risk else None
