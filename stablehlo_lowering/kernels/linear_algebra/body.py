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
from stablehlo_lowering.tiles import Buffer, Integer, KernelBuilder
from stablehlo_lowering.tiles.arrays import write_graph
from stablehlo_lowering.tiles.spans import Span, for_each_tile

Shape = tuple[int, ...]
Window = tuple[Integer, Sequence[Integer], Sequence[Integer]]  # Offset, strides and extent.


@dataclass(frozen=True)
class OnCores:
    """Each core takes a matrix at a time. The graph works on `shapes` padded with zeros.

    Its first parameters are the `lengths`. The columns of the last `split` arrays are cut into
    strips, each of which is a task of its own.
    """

    name: ClassVar[str] = "routine"
    graph: Graph
    batch: int
    shapes: tuple[Shape, ...]
    lengths: tuple[int, ...]
    split: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        lengths = [k.argument(n, "i32") for n in self.lengths]
        parameters = self.graph.parameters[len(lengths) :]
        sizes = [[k.size(n) for n in shape or (1,)] for shape in self.shapes]

        def run(matrix: Span, strip: Span) -> None:
            windows: list[Window] = []
            for position, (*rows, width) in enumerate(sizes):
                start, extent = matrix.start * (rows[0] if rows else 1) * width, width
                if position >= len(sizes) - self.split:
                    start, extent = start + strip.start, strip.length
                windows.append((start, (width, 1) if rows else (1,), (*rows, extent)))
            tiles = [
                buffer.load(offset, x.shape, strides, extent, pad=0)
                for x, buffer, (offset, strides, extent) in zip(
                    parameters, buffers, windows, strict=False
                )
            ]
            results = write_graph(k, self.graph, [*lengths, *tiles])
            for position, tile in enumerate(results, len(tiles)):
                buffers[position].store(tile, *windows[position])

        width, strip = (self.shapes[-1][1], parameters[-1].shape[1]) if self.split else (1, 1)
        for_each_tile(k, (self.batch, width), (1, strip), run)


@dataclass(frozen=True)
class InLanes:
    """Each lane has a matrix of its own, and there is `room` for so many. The batch is last."""

    name: ClassVar[str] = "routine_in_lanes"
    graph: Graph
    batch: int
    room: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        most = self.room * k.target.buffer_bytes // k.target.chip.vector.buffer_bytes
        lanes = bucket(max(self.batch // k.target.vector_cores, min(64, most)), 8, most)
        batch, each = k.size(self.batch), _InLanes(lanes, is_last=True)
        types = [Type((*x.shape, lanes), x.dtype) for x in self.graph.parameters]
        graph = trace(lambda *xs: map(each.each, each.run(self.graph, *xs)), types, Rules())

        def run(matrices: Span) -> None:
            def window(shape: Shape) -> Window:
                strides = [batch * math.prod(shape[n:-1]) for n in range(1, len(shape))]
                return matrices.start, (*strides, 1), (*shape[:-1], matrices.length)

            tiles = []
            for x, buffer in zip(types, buffers, strict=False):
                shape = tuple(n for n in x.shape if n > 1)
                offset, strides, extent = window(shape)
                tiles.append(buffer.load(offset, shape, strides, extent, pad=0))
            for buffer, tile in zip(
                buffers[len(tiles) :], write_graph(k, graph, tiles), strict=True
            ):
                buffer.store(tile, *window(tile.shape))

        for_each_tile(k, (self.batch,), (lanes,), run)


class _InLanes(Vectorizer):
    def compute(self, op: Op, *operands: Value) -> Value:
        if op.name == "lookup" and ops.repeated_scalar(operands[1]) is None:
            return self.lookup_by_mask(op, *operands)
        result = super().compute(op, *operands)
        # Positions fill the lanes, or a matrix of them would be padded along one of its own axes.
        return in_kernel.barrier(result) if op.name == "iota" else result


ON_CHIP = Rules()


@ON_CHIP.rule("product")
def _by_outer_products(op: Op) -> list[Value]:
    """The matrices are too small to be worth their trip to the cube and back."""
    # A loop takes views inside, where every trip would transpose a factor anew.
    a, b = (in_kernel.barrier(x) if x.made_by("view") else x for x in op.operands)

    def add(i: Value, total: Value) -> list[Value]:
        return [total + m.outer(m.column(a, i), m.row(b, i))]

    return m.loop(0, b.shape[0], add, [m.filled(op.result, 0)])


@ON_CHIP.rule("view")
def _spread_from_copy(op: Op) -> Sequence[Value] | None:
    """The vendor's compiler loses track of the stride of a carried or a reduced vector.

    Were one spread as it is, each element of every matrix near it would take up 32 bytes.
    """
    (x,) = op.operands
    is_at_risk = x.rank == 1 and x.dtype != BOOL and (not x.op or x.made_by("loop", "reduction"))
    return replay(op, [in_kernel.barrier(x)]) if is_at_risk else None
