"""Comparisons, and the functions that only choose."""

from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise.float64.encoding import ONE, is_nan, magnitude, sign_bit
from stablehlo_lowering.tiles.elementwise.floats import total_order_key


def compare(x: Tile, y: Tile, direction: str = "EQ", total_order: bool = False) -> Tile:
    if total_order:
        return total_order_key(x).compare(direction, total_order_key(y))
    a, b = ((v < 0).select(-magnitude(v), v) for v in (x, y))
    holds, unordered = a.compare(direction, b), is_nan(x) | is_nan(y)
    return holds | unordered if direction == "NE" else holds & ~unordered


def maximum(x: Tile, y: Tile) -> Tile:
    return _unless_nan(x, y, ((x & y) < 0).select(x.minimum(y), x.maximum(y)))


def minimum(x: Tile, y: Tile) -> Tile:
    return _unless_nan(x, y, ((x & y) < 0).select(x.maximum(y), x.minimum(y)))


def clamp(low: Tile, x: Tile, high: Tile) -> Tile:
    return minimum(maximum(x, low), high)


def sign(x: Tile) -> Tile:
    return (magnitude(x).eq(0) | is_nan(x)).select(x, sign_bit(x) | ONE)


def _unless_nan(x: Tile, y: Tile, chosen: Tile) -> Tile:
    return is_nan(x).select(x, is_nan(y).select(y, chosen))
