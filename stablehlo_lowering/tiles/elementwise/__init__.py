"""StableHLO's elementwise operations on tiles: the language in which kernel bodies are written."""

from stablehlo_lowering.tiles.elementwise.lanes import (
    Lanes,
    argument,
    exact,
    literal,
    narrow,
    storage,
    widen,
)
from stablehlo_lowering.tiles.elementwise.reductions import reduce
from stablehlo_lowering.tiles.elementwise.table import OPERATIONS, apply

__all__ = [
    "OPERATIONS",
    "Lanes",
    "apply",
    "argument",
    "exact",
    "literal",
    "narrow",
    "reduce",
    "storage",
    "widen",
]
