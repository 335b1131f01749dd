"""The one way from a graph to tiles. `ir/in_kernel.py` says what such a graph may hold."""

from stablehlo_lowering.tiles.arrays.writer import evaluate, on_demand, write_graph

__all__ = ["evaluate", "on_demand", "write_graph"]
