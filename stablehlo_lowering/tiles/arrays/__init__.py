"""The one way from a graph to tiles. `ir/in_kernel.py` says what such a graph may hold."""

from stablehlo_lowering.tiles.arrays.tiler import TileArray
from stablehlo_lowering.tiles.arrays.writer import GraphWriter, evaluate, on_demand, run_on_tiles

__all__ = ["GraphWriter", "TileArray", "evaluate", "on_demand", "run_on_tiles"]
