"""Writes a Pallas kernel from the graph that `passes/legalize/pallas` makes of it."""

from stablehlo_lowering.tiles.arrays.writer import write_body

__all__ = ["write_body"]
