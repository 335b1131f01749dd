"""Arrays of any type in a form that loops can carry and whose lanes have addresses.

Booleans are 0 or 1 in i32. A sum of narrow floats has the precision of f32 until it is packed.
"""

from collections.abc import Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.ir.graph import Graph
from stablehlo_lowering.tiles import Integer, KernelBuilder, Tile, elementwise
from stablehlo_lowering.tiles.arrays import evaluate
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.tile import IN_PLACE


def unpack(stored: Tile, dtype: DType) -> Tile:
    return working(elementwise.widen(stored, dtype))


def pack(tile: Tile, dtype: DType) -> Tile:
    return elementwise.narrow(_lanes(tile, dtype))


def combine(
    k: KernelBuilder, body: Graph, tiles: Sequence[Tile], extent: Sequence[Integer] | None = None
) -> list[Tile]:
    """Runs a function of scalars on each lane, or at least on those within `extent`."""
    arguments = [_lanes(x, p.dtype, extent) for x, p in zip(tiles, body.parameters, strict=True)]
    return [working(x).splat(tiles[0].shape) for x in evaluate(k, body, arguments)]


def combine_into(
    k: KernelBuilder, body: Graph, tiles: Sequence[Tile], row: Integer, news: Sequence[Tile]
) -> list[Tile]:
    """Replaces one row or lane of each tile by `body(*olds, *news)`."""
    kind, dtype = ops.reduction_kind(body), body.results[0].dtype
    is_native = tiles[0].element == "f32" or dtype == dtypes.I32
    if news[0].shape and kind in IN_PLACE and is_native:
        return [tiles[0].updated(row, news[0], kind)]
    results = combine(k, body, [*(x[row] for x in tiles), *news])
    return [x.updated(row, y) for x, y in zip(tiles, results, strict=True)]


def working(lanes: Lanes) -> Tile:
    if lanes.dtype == dtypes.BOOL:
        return lanes.tile.to("i32")
    return (lanes if dtypes.is_float(lanes.dtype) else elementwise.exact(lanes)).tile


def _lanes(tile: Tile, dtype: DType, extent: Sequence[Integer] | None = None) -> Lanes:
    return Lanes(tile.to("i1") if dtype == dtypes.BOOL else tile, dtype, extent=extent)
