"""Runs a routine as ordinary operations, which take any type and size, but launch at every step.

Each array gains a leading batch axis. Scalars that all matrices share, such as counters, do not.
"""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Graph, Op, Type, Value, replay
from stablehlo_lowering.kernels.linear_algebra import blocks


def run_batched(graph: Graph, arguments: Sequence[Value], batch: int) -> list[Value]:
    values = _Batch(batch).run(graph, arguments)
    return [_Batch(batch).each(x) for x in values]


class _Batch:
    def __init__(self, count: int) -> None:
        self.count = count

    def run(self, graph: Graph, arguments: Sequence[Value]) -> list[Value]:
        values = dict(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            operands = [values[x] for x in op.operands]
            results = self._loop(op, *operands) if op.name == "loop" else [self._step(op, operands)]
            values.update(zip(op.results, results, strict=True))
        return [values[x] for x in graph.results]

    def each(self, x: Value) -> Value:
        """One for each matrix."""
        return x if x.rank else ops.full((self.count,), x, x.dtype)

    def _step(self, op: Op, operands: list[Value]) -> Value:
        shape = (self.count, *op.result.shape)
        match op.name:
            case "iota":
                return ops.iota(shape, 1)
            case "view":  # Of a scalar.
                return ops.broadcast(operands[0], shape, range(operands[0].rank))
            case "spread":
                return ops.broadcast(operands[0], shape, (0, op["axis"] + 1))
            case "transposed":
                return blocks.transposed(operands[0])
            case "reduction":
                return ops.reduce(operands[0], op["kind"], [op["axes"][0] + 1])
            case "product":
                (a, b), depth = operands, op.operands[1].shape[0]
                rows = ops.reshape(a, (self.count, op.operands[0].size // depth, depth))
                columns = ops.reshape(b, (self.count, depth, op.operands[1].size // depth))
                return ops.reshape(blocks.product(rows, columns), shape)
            case "take":
                return self._take(shape, op["axis"] + 1, *operands)
            case "put":
                return self._put(op["axis"] + 1, *operands)
        if not any(x.rank for x in operands):
            return replay(op, operands)[0]
        return replay(op, list(map(self.each, operands)), [Type(shape, op.result.dtype)])[0]

    def _is_at(self, a: Value, axis: int, index: Value) -> Value:
        return ops.iota(a.shape, axis).eq(ops.broadcast(index, a.shape, range(index.rank)))

    def _take(self, shape: tuple[int, ...], axis: int, a: Value, index: Value) -> Value:
        if len(shape) == 1:  # A sum fuses with what makes the vector, where a lookup would not.
            index = index.maximum(0).minimum(a.shape[1] - 1)
            return ops.reduce(ops.select(self._is_at(a, 1, index), a, 0), "add", [1])
        kept = [x for x in range(a.rank) if x != axis or len(shape) == a.rank]
        limit = a.shape[axis] - (shape[axis] if axis in kept else 1)
        starts = {axis: (ops.broadcast(index, shape, range(index.rank)), limit)}
        return ops.lookup(a, shape, [(x, 1) for x in kept], starts)

    def _put(self, axis: int, a: Value, index: Value, piece: Value) -> Value:
        others = [x for x in range(a.rank) if x != axis]
        piece = self.each(piece)
        if index.size > 1 or (a.rank == 2 and a.op is not None):  # A select fuses with its source.
            return ops.select(self._is_at(a, axis, index), ops.broadcast(piece, a.shape, others), a)
        if piece.rank < a.rank:
            piece = ops.reshape(piece, (*a.shape[:axis], 1, *a.shape[axis + 1 :]))
        starts = [0 if x in others else ops.reshape(index, ()) for x in range(a.rank)]
        return ops.update(a, piece, starts)

    def _loop(self, op: Op, start: Value, stop: Value, *rest: Value) -> Sequence[Value]:
        carries, captured = list(map(self.each, rest[: len(op.results)])), rest[len(op.results) :]

        def trip(i: Value, *carries: Value) -> list[Value]:
            return list(map(self.each, self.run(op.regions[0], [i, *carries, *captured])))

        first, last = ops.splat_value(start), ops.splat_value(stop)
        if first is not None and last is not None:
            count = max(int(last - first), 0)
            return ops.repeat(count, lambda i, *xs: trip(i + int(first), *xs), carries)
        start = ops.reduce(self.each(start), "minimum", [0])
        stop = ops.reduce(self.each(stop), "maximum", [0])
        return ops.while_loop(
            lambda i, *_: i < stop, lambda i, *xs: [i + 1, *trip(i, *xs)], [start, *carries]
        )[1:]
