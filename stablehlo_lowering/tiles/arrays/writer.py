"""Walks a kernel's graph in order, and writes each operation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import BOOL, I32
from stablehlo_lowering.ir.graph import Graph, Op, Value
from stablehlo_lowering.target.chips import CUBE_SIDE
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile, aligned, elementwise
from stablehlo_lowering.tiles.arrays import moves
from stablehlo_lowering.tiles.arrays.blocks import Block, Layout, long_axes
from stablehlo_lowering.tiles.arrays.products import factors, from_cube, summed_products
from stablehlo_lowering.tiles.arrays.transfers import Transfer, only_if
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.loops import unshared

_LONGEST_LITERAL = 64
# Huawei's compiler would overlap the cube's next trip of a loop with the vector cores' present one.
# That goes wrong around shuffles, device memory, loop bounds, and products that feed the next trip.
_TRIPS_IN_TURN = "--set-workspace-multibuffer=1"


def write_body(k: KernelBuilder, body: Graph, buffers: Sequence[Buffer]) -> None:
    stored = [buffers[op["buffer"]].element for op in body.walk() if "buffer" in op.attrs]
    computed = {x.dtype for op in body.walk() for x in op.results} - {BOOL}
    alignment = aligned(1, *stored, *map(elementwise.storage, computed))
    revisited: set[int] = set()
    if any(op.name == "product" for op in body.walk()):
        # The cube reads past the end of a transposed factor with narrower rows.
        alignment = max(alignment, CUBE_SIDE)
        k.writer.declarations.append(f"// flag: {_TRIPS_IN_TURN}")
        counts = Counter(op["buffer"] for op in body.walk() if op.effect and "buffer" in op.attrs)
        revisited = {buffer for buffer, count in counts.items() if count > 1}
    layout = Layout(k, alignment)
    _Writer(layout, buffers, revisited).run(body, [_scalar(k.block), _scalar(k.blocks)])


class _Writer:
    def __init__(
        self, layout: Layout, buffers: Sequence[Buffer], revisited: Collection[int]
    ) -> None:
        self._layout, self._k, self._buffers = layout, layout.k, buffers
        self._revisited = revisited

    def run(self, graph: Graph, arguments: Sequence[Block]) -> list[Block]:
        blocks = dict(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            operands = [blocks[x] for x in op.operands]
            if op.name == "loop" and (products := summed_products(op.regions[0])):
                blocks.update(
                    zip(op.results, self._sums(graph, op, products, operands), strict=True)
                )
            elif op.name == "loop":
                blocks.update(zip(op.results, self._loop(op, operands), strict=True))
            elif op.name == "store":
                is_any, mask, value = operands[-3:]
                with only_if(self._k, is_any.lanes.tile):
                    self._transfer(op, operands).store(mask, value, is_owned=op["is_owned"])
            elif op.name == "product":
                tile = self._k.dot(*factors(self._layout, *operands), hf32=op["hf32"])
                blocks[op.result] = from_cube(self._layout, tile, op.result, graph)
            else:
                blocks[op.result] = self._compute(op, operands)
        return [blocks[x] for x in graph.results]

    def _transfer(self, op: Op, operands: Sequence[Block]) -> Transfer:
        buffer, on_one_core = self._buffers[op["buffer"]], op["buffer"] in self._revisited
        return Transfer(self._layout, buffer, op, operands, on_one_core=on_one_core)

    def _compute(self, op: Op, operands: list[Block]) -> Block:
        layout, (shape, dtype) = self._layout, op.result.type
        match op.name:
            case "load":
                return self._transfer(op, operands).load(
                    dtype, may_change=op.effect, pads=op["pads"]
                )
            case "constant":
                array = ops.literal(op.result)
                if array is None or array.size > _LONGEST_LITERAL:
                    raise op.unsupported("pass a constant array to a Pallas kernel as an operand")
                return moves.constant(layout, array)
            case "empty":
                return layout.literal(0, dtype, shape)
            case "iota":
                return layout.apply("convert", layout.count(shape, 0), dtype=dtype)
            case "view":
                return moves.view(layout, operands[0], shape, op["starts"], op["steps"])
            case "reshape":
                return moves.reshape(layout, operands[0], shape)
            case "lookup":
                pairs = zip(op["indexed"], operands[1:], strict=True)
                indices = {axis: (index, limit) for (axis, limit), index in pairs}
                return moves.lookup(layout, operands[0], shape, op["starts"], op["steps"], indices)
            case "update":
                return self._update(op, *operands)
            case "join":
                return moves.join(layout, operands, shape, op["axis"])
            case "reduction":
                return layout.reduce(operands[0], op["kind"], op["axes"])
        return layout.apply(op.name, *operands, **{**op.attrs, "dtype": dtype})

    def _update(self, op: Op, x: Block, piece: Block, *indices: Block) -> Block:
        if 0 in piece.shape:
            return x
        layout, starts = self._layout, list(op["starts"])
        for (axis, limit), index in zip(op["indexed"], indices, strict=True):
            if index.lanes.constant is not None:
                starts[axis] = min(max(int(index.lanes.constant), 0), limit)
            else:
                starts[axis] = layout.apply(
                    "clamp", 0, layout.apply("convert", index, dtype=I32), limit
                )
        return moves.update(layout, x, piece, starts, [stride for _, stride in op["steps"]])

    def _loop(self, op: Op, operands: Sequence[Block]) -> list[Block]:
        start, stop, step = (x.integer() for x in operands[:3])
        carries, captured = operands[3 : 3 + len(op.results)], operands[3 + len(op.results) :]

        def trip(counter: Tile, *tiles: Tile) -> list[Tile]:
            results = self.run(
                op.regions[0], [_scalar(counter), *map(_uncarried, tiles, op.results), *captured]
            )
            return unshared(list(map(self._carried, results)), counter)

        # A carry that started as a slice would make Huawei's compiler pad whatever was sliced.
        tiles = self._k.loop(start, stop, trip, unshared(list(map(self._carried, carries))), step)
        return list(map(_uncarried, tiles, op.results))

    def _sums(
        self, graph: Graph, op: Op, products: Sequence[Op], operands: Sequence[Block]
    ) -> list[Block]:
        """A loop whose sums stay on the cube."""
        layout, (body,) = self._layout, op.regions
        start, stop, step = (x.integer() for x in operands[:3])
        others = tuple(x for x in body.ops if x not in products and x.result not in body.results)
        prepare = Graph(body.parameters, others, tuple(x for y in products for x in y.operands))

        def pairs(counter: Tile) -> list[tuple[Tile, Tile]]:
            blocks = self.run(prepare, [_scalar(counter), *operands[3:]])
            return [factors(layout, *blocks[n : n + 2]) for n in range(0, len(blocks), 2)]

        def finished(tile: Tile, result: Value, initial: Block) -> Block:
            total = from_cube(layout, tile, result, graph)
            return total if initial.lanes.constant == 0 else layout.apply("add", initial, total)

        tiles = self._k.sum_of_dots(start, stop, pairs, step, hf32=products[0]["hf32"])
        return list(map(finished, tiles, op.results, operands[3:]))

    def _carried(self, block: Block) -> Tile:
        tile = elementwise.exact(self._layout.filled(block, long_axes(block.shape))).tile
        return tile.to("f32") if tile.element == "i1" and tile.shape else tile


def _scalar(index: Tile) -> Block:
    return Block(Lanes(index.to("i32"), I32), ())


def _uncarried(tile: Tile, value: Value) -> Block:
    lanes = Lanes(tile.to("i1") if value.dtype == BOOL else tile, value.dtype)
    return Block(lanes, value.shape, long_axes(value.shape))
