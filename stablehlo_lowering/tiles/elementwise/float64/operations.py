"""The elementwise operations and reductions on tiles of float64, a lane at a time."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.dtypes import BOOL, F64, DType
from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise.float64 import (
    arithmetic,
    encoding,
    exponentials,
    order,
    rounding,
    trigonometry,
)
from stablehlo_lowering.tiles.elementwise.lanes import Lanes, compute_element, each_lane
from stablehlo_lowering.tiles.loops import loop, tabulate

_TO_FLOAT64: Mapping[str, Callable[..., Tile]] = {
    "add": arithmetic.add,
    "subtract": arithmetic.subtract,
    "multiply": arithmetic.multiply,
    "fma": arithmetic.fma,
    "divide": arithmetic.divide,
    "remainder": arithmetic.remainder,
    "power": exponentials.power,
    "negate": arithmetic.negate,
    "abs": encoding.magnitude,
    "sign": order.sign,
    "maximum": order.maximum,
    "minimum": order.minimum,
    "clamp": order.clamp,
    "reduce_precision": rounding.reduce_precision,
    "floor": rounding.floor,
    "ceil": rounding.ceil,
    "round_nearest_even": rounding.half_to_even,
    "round_nearest_afz": rounding.half_away,
    "sqrt": arithmetic.sqrt,
    "rsqrt": arithmetic.rsqrt,
    "cbrt": exponentials.cbrt,
    "exponential": exponentials.exp,
    "exp2": exponentials.exp2,
    "exponential_minus_one": exponentials.expm1,
    "log": exponentials.log,
    "log2": exponentials.log2,
    "log_plus_one": exponentials.log1p,
    "logistic": exponentials.logistic,
    "tanh": exponentials.tanh,
    "erf": exponentials.erf,
    "sine": trigonometry.sine,
    "cosine": trigonometry.cosine,
    "tan": trigonometry.tangent,
    "atan2": trigonometry.atan2,
}
_TO_BOOL: Mapping[str, Callable[..., Tile]] = {
    "compare": order.compare,
    "is_finite": encoding.is_finite,
}


def _on_lanes(function: Callable[..., Tile], dtype: DType, *xs: Lanes, **attrs: Any) -> Lanes:
    return Lanes(each_lane(partial(function, **attrs), xs, compute_element(dtype)), dtype)


FUNCTIONS: Mapping[str, Callable[..., Lanes]] = {
    name: partial(_on_lanes, function, dtype)
    for table, dtype in ((_TO_FLOAT64, F64), (_TO_BOOL, BOOL))
    for name, function in table.items()
}


def reduce(lanes: Lanes, kind: str, axis: int) -> Lanes:
    """Combines the lanes along an axis in their order."""
    tile, extent = lanes.tile, list(lanes.in_use())
    length = extent.pop(axis)
    identity = tile.like(encoding.bits_of(dtypes.identity(kind, F64)))

    def total(*at: Tile) -> Tile:
        def step(i: Tile, so_far: Tile) -> list[Tile]:
            return [_TO_FLOAT64[kind](so_far, tile[(*at[:axis], i, *at[axis:])])]

        return loop(tile.writer, (0, length, 1), step, [identity])[0]

    shape = tile.shape[:axis] + tile.shape[axis + 1 :]
    totals = tabulate(tile.writer, shape, "i64", total, extent) if shape else total()
    return Lanes(totals, F64, extent=extent)
