"""Reductions along a tile's axis."""

from typing import cast

from stablehlo_lowering.ir.dtypes import BOOL, F64
from stablehlo_lowering.ir.kernel.elements import Reduction
from stablehlo_lowering.tiles.elementwise import ordering
from stablehlo_lowering.tiles.elementwise.float64 import operations as float64
from stablehlo_lowering.tiles.elementwise.lanes import Lanes


def reduce(lanes: Lanes, kind: str, axis: int) -> Lanes:
    """One of `ops.REDUCTIONS`, over every lane of the axis: mask the padding first."""
    if lanes.dtype == F64:
        return float64.reduce(lanes, kind, axis)
    name = cast(Reduction, kind)
    if lanes.dtype == BOOL:
        name = "maximum" if kind in ("add", "maximum", "or") else "minimum"
        return Lanes(lanes.tile.to("f32").reduce(name, axis).ne(0), BOOL)
    if kind in ("maximum", "minimum"):
        return ordering.extreme(lambda tile: tile.reduce(name, axis), lanes)
    return Lanes(lanes.tile.reduce(name, axis), lanes.dtype, is_exact=False)
