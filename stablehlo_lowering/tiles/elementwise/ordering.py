"""Comparison, maximum and minimum, for every type but float64."""

from collections.abc import Callable

from stablehlo_lowering.ir.dtypes import BOOL
from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise import floats
from stablehlo_lowering.tiles.elementwise.integers import fills_element, flip_top_bit
from stablehlo_lowering.tiles.elementwise.lanes import Lanes, exact

_ON_BOOLEANS: dict[str, Callable[[Tile, Tile], Tile]] = {
    "EQ": lambda a, b: ~(a ^ b),
    "NE": lambda a, b: a ^ b,
    "LT": lambda a, b: ~a & b,
    "LE": lambda a, b: ~a | b,
    "GT": lambda a, b: a & ~b,
    "GE": lambda a, b: a | ~b,
}


def compare(x: Lanes, y: Lanes, direction: str = "EQ", total_order: bool = False) -> Lanes:
    a, b = exact(x).tile, exact(y).tile
    if x.dtype == BOOL:
        return Lanes(_ON_BOOLEANS[direction](a, b), BOOL)
    if total_order and a.is_float:
        a, b = (floats.total_order_key(v.bitcast("i32")) for v in (a, b))
    elif fills_element(x) and direction not in ("EQ", "NE"):
        a, b = flip_top_bit(a), flip_top_bit(b)
    return Lanes(a.compare(direction, b), BOOL)


def extreme(pick: Callable[..., Tile], *operands: Lanes) -> Lanes:
    """Applies `pick`, which chooses among the lanes of its tiles by their signed order."""
    first = operands[0]
    if first.tile.is_float:  # Rounding keeps the order, so it can wait.
        tile = pick(*(x.tile for x in operands))
        return Lanes(tile, first.dtype, all(x.is_exact for x in operands))
    if fills_element(first):
        return Lanes(flip_top_bit(pick(*(flip_top_bit(x.tile) for x in operands))), first.dtype)
    return Lanes(pick(*(exact(x).tile for x in operands)), first.dtype)
