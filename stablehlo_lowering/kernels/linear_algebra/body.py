"""Runs a linear-algebra routine from start to end on chip. See `legalize/linear_algebra`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Graph, Op, Value
from stablehlo_lowering.ir.sizes import bucket
from stablehlo_lowering.tiles import Buffer, Integer, KernelBuilder, Tile, elementwise
from stablehlo_lowering.tiles.elementwise import Lanes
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
            results = _Evaluator(k, ()).call(self.graph, [*lengths, *tiles])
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
        batch = k.size(self.batch)

        def run(matrices: Span) -> None:
            def strides(shape: Shape) -> list[Integer]:
                return [*(batch * n for n in shape[1:]), *([batch] if shape else []), 1]

            tiles = [
                buffer.load(
                    matrices.start,
                    (*x.shape, lanes),
                    strides(x.shape),
                    (*x.shape, matrices.length),
                    pad=0,
                )
                for x, buffer in zip(self.graph.parameters, buffers, strict=False)
            ]
            results = _Evaluator(k, (lanes,)).call(self.graph, tiles)
            for buffer, tile in zip(buffers[len(tiles) :], results, strict=True):
                shape = tile.shape[:-1]
                buffer.store(tile, matrices.start, strides(shape), (*shape, matrices.length))

        for_each_tile(k, (self.batch,), (lanes,), run)


class _Held(NamedTuple):
    """An array whose tile has only the `axes` that it varies along, until more are needed."""

    lanes: Lanes
    axes: tuple[int, ...]


class _Evaluator:
    """Writes out a routine's graph. Every tile that is no scalar ends in the `batch` axes."""

    def __init__(self, k: KernelBuilder, batch: Shape) -> None:
        self.k, self.batch = k, batch

    def call(self, graph: Graph, tiles: Sequence[Tile]) -> list[Tile]:
        return self._run(graph, list(map(self._held, graph.parameters, tiles)))

    def _run(self, graph: Graph, arguments: Sequence[_Held]) -> list[Tile]:
        values = dict(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            operands = [values[x] for x in op.operands]
            results = self._loop(op, operands) if op.name == "loop" else [self._step(op, operands)]
            values.update(zip(op.results, results, strict=True))
        return [self._whole(x, values[x]) for x in graph.results]

    def _held(self, value: Value, tile: Tile) -> _Held:
        return _Held(Lanes(tile, value.dtype), tuple(range(value.rank)))

    def _along(self, x: _Held, shape: Shape, axes: Sequence[int]) -> Lanes:
        """`x` repeated along those of the axes that it lacks. A scalar stays one."""
        tile, wanted = x.lanes.tile, (*(shape[axis] for axis in axes), *self.batch)
        if tile.shape in ((), wanted):
            return x.lanes
        own = [*map(axes.index, x.axes), *range(len(axes), len(wanted))]
        if tile.element == "i1":  # The vendor's own way is through f16, which would be unaligned.
            return Lanes(tile.to("f32").broadcast(wanted, own).ne(0), dtypes.BOOL)
        return x.lanes.map(lambda tile: tile.broadcast(wanted, own))

    def _whole(self, value: Value, x: _Held) -> Tile:
        tile = self._along(x, value.shape, range(value.rank)).tile
        return tile.splat((*value.shape, *self.batch))

    def _step(self, op: Op, operands: Sequence[_Held]) -> _Held:
        result = op.result
        match op.name:
            case "constant":
                return _Held(elementwise.literal(self.k.writer, ops.splat_value(result)), ())
            case "iota":
                return self._held(result, self._positions(result.size))
            case "view":  # Of a scalar.
                return operands[0]
            case "spread":
                axes = (op["axis"],) * len(operands[0].axes)
                return _Held(self._spreadable(op.operands[0], operands[0]), axes)
            case "transposed":
                order = (1, 0, *range(2, 2 + len(self.batch)))
                return self._held(result, self._whole(op.operands[0], operands[0]).transpose(order))
            case "reduction":
                lanes = Lanes(self._whole(op.operands[0], operands[0]), result.dtype)
                return self._held(result, elementwise.reduce(lanes, op["kind"], *op["axes"]).tile)
            case "product":
                return self._held(result, self._product(*map(self._whole, op.operands, operands)))
            case "take":
                tile = self._whole(op.operands[0], operands[0])
                index = operands[1].lanes.tile.maximum(0).minimum(tile.shape[op["axis"]] - 1)
                return self._held(result, self._take(tile, op["axis"], index))
            case "put":
                tile, piece = (self._whole(op.operands[i], operands[i]) for i in (0, 2))
                return self._held(
                    result, self._put(tile, op["axis"], operands[1].lanes.tile, piece)
                )
        axes = tuple(sorted({axis for x in operands for axis in x.axes}))
        arguments = [self._along(x, result.shape, axes) for x in operands]
        return _Held(elementwise.apply(op.name, arguments, result.dtype, op.attrs), axes)

    def _positions(self, length: int) -> Tile:
        positions = self.k.iota(length).broadcast((length, *self.batch), [0])
        # The vendor's compiler rejects the sum of a scalar and a bare broadcast.
        return positions.maximum(0) if self.batch else positions

    def _spreadable(self, vector: Value, x: _Held) -> Lanes:
        """The vendor's compiler loses track of the stride of a carried or a reduced vector.

        Were one spread as it is, each element of every matrix near it would take up 32 bytes.
        """
        if not x.axes or vector.dtype == dtypes.BOOL:
            return x.lanes
        if vector.op and not vector.made_by("loop", "reduction"):
            return x.lanes
        if self.batch:
            return x.lanes.map(Tile.recomputed)
        return x.lanes.map(lambda tile: tile.shuffle(self.k.iota(vector.size)))

    def _is_at(self, shape: Shape, axis: int, index: Tile) -> Tile:
        positions = self._positions(shape[axis])
        distance = (positions - index.broadcast(positions.shape, [1])).to("f32")
        return distance.broadcast(shape, [axis, *[len(shape) - 1] * len(self.batch)]).eq(0)

    def _take(self, tile: Tile, axis: int, index: Tile) -> Tile:
        if axis == 0 and not index.shape:
            return tile[index]
        if self.batch:
            return self._is_at(tile.shape, axis, index).select(tile, 0).reduce("add", axis)
        rows, columns = tile.shape
        return tile.reshape((rows * columns,)).shuffle(self.k.iota(rows) * columns + index)

    def _put(self, tile: Tile, axis: int, index: Tile, piece: Tile) -> Tile:
        if axis == 0 and piece.shape and not index.shape:
            return tile.updated(index, piece)
        return self._is_at(tile.shape, axis, index).select(_repeated(piece, tile.shape, axis), tile)

    def _product(self, a: Tile, b: Tile) -> Tile:
        shape = (a.shape[0], *b.shape[1:])

        def add(i: Tile, total: Tile) -> list[Tile]:
            column = _repeated(self._take(a, 1, i.to("i32")), shape, 1)
            return [total + column * _repeated(b[i], shape, 0)]

        return self.k.loop(0, b.shape[0], add, [a.like(0).splat(shape)])[0]

    def _loop(self, op: Op, operands: Sequence[_Held]) -> list[_Held]:
        start, stop = (x.lanes.tile for x in operands[:2])
        carries, captured = operands[2 : 2 + len(op.results)], operands[2 + len(op.results) :]

        def trip(i: Tile, *tiles: Tile) -> list[Tile]:
            counter = _Held(Lanes(i.to("i32"), dtypes.I32), ())
            return self._run(
                op.regions[0], [counter, *map(self._held, op.results, tiles), *captured]
            )

        # A loop whose bounds depend on the matrix is taken to go once along the longest side.
        side = max(n for x in op.operands for n in (1, *x.shape))
        tiles = self.k.loop(
            start.reduce("minimum", 0) if start.shape else start,
            (stop.reduce("maximum", 0) if stop.shape else stop).likely(side),
            trip,
            list(map(self._whole, op.results, carries)),
        )
        return list(map(self._held, op.results, tiles))


def _repeated(tile: Tile, shape: Shape, axis: int) -> Tile:
    return tile.broadcast(shape, [x for x in range(len(shape)) if x != axis])
