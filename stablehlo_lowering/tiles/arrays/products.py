"""The product of two arrays, on the cube unit."""

from __future__ import annotations

from collections import Counter

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op, Value
from stablehlo_lowering.tiles import Tile, elementwise
from stablehlo_lowering.tiles.arrays.tiler import TileArray, Tiler
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.products import are_cut_alike
from stablehlo_lowering.tiles.slices import resized

_MOST_SUMS = 128 * 256


def factors(tiler: Tiler, left: TileArray, right: TileArray) -> tuple[Tile, Tile]:
    a, b = (x.lanes if len(x.axes) == 2 else tiler.filled(x, (0, 1)) for x in (left, right))
    if a.stored is not None and b.stored is not None and are_cut_alike(a.stored, b.stored):
        return a.stored, b.stored
    (depth,) = tiler.padded(left.shape[1:])
    return _summable(tiler, left, a, 1, depth), _summable(tiler, right, b, 0, depth)


def from_cube(tiler: Tiler, tile: Tile, value: Value, graph: Graph) -> TileArray:
    """The array for a product, or a sum of them, that is `value` in the graph."""
    # Huawei's compiler would try to slice or copy it on the cube, which cannot.
    if tile.shape != tiler.padded(value.shape) or _is_moved(value, graph):
        tile = tile.recomputed()
    return TileArray(Lanes(tile, value.dtype), value.shape, (0, 1))


def _is_moved(x: Value, graph: Graph) -> bool:
    """Whether anything but arithmetic or one DMA takes the value, converted or not."""

    def moves(op: Op) -> bool:
        if op.name == "convert":
            return _is_moved(op.result, graph)
        if op.name == "store":
            return bool(op["pitches"]) or not all(map(ops.splat_value, op.operands[-3:-1]))
        return op.role is not Role.ELEMENTWISE and op.name != "product"

    return x in graph.results or any(moves(op) for op in graph.ops if x in op.operands)


def _summable(tiler: Tiler, x: TileArray, lanes: Lanes, contracted: int, depth: int) -> Tile:
    """The stored form, with zeros in its spare lanes along the contracted axis."""
    tile = elementwise.narrow(lanes)
    length = tile.load.extent[contracted] if tile.load else x.shape[contracted]
    is_padded = tile.load is not None and tile.load.pad == 0
    if depth == tile.shape[contracted] and (length == depth or is_padded):
        return tile
    shape = tuple(depth if axis == contracted else n for axis, n in enumerate(tile.shape))
    masked = tiler.masked(resized(lanes.tile, shape), contracted, length, 0)
    return elementwise.narrow(Lanes(masked, x.dtype))


def summed_products(body: Graph) -> list[Op]:
    """Finds the products of a loop that does nothing but add one to each carry."""
    carries, found = body.parameters[1:], []
    uses = Counter(x for op in body.ops for x in op.operands) + Counter(body.results)
    for carry, result in zip(carries, body.results, strict=False):
        terms = set(add.operands) if (add := result.made_by("add")) else set()
        products = [op for x in terms - {carry} if (op := x.made_by("product"))]
        if carry not in terms or not products or any(uses[x] > 1 for x in (*terms, result)):
            return []
        found += products
    # Their sums share the cube's accumulator, and one setting of the precision.
    is_alone = sum(op.name in ("product", "loop") for op in body.ops) == len(found)
    fits = sum(op.result.size for op in found) <= _MOST_SUMS
    is_pure = not any(op.effect for op in body.ops)
    return found if is_alone and fits and is_pure and len({x["hf32"] for x in found}) == 1 else []
