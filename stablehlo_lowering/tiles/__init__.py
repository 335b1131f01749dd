"""A typed builder for kernels that can only express what the vendor compiles right."""

from stablehlo_lowering.tiles.builder import KernelBuilder
from stablehlo_lowering.tiles.elements import Element, aligned, element_bytes
from stablehlo_lowering.tiles.memory import Buffer
from stablehlo_lowering.tiles.source import KernelSource
from stablehlo_lowering.tiles.tile import Integer, Tile

__all__ = [
    "Buffer",
    "Element",
    "Integer",
    "KernelBuilder",
    "KernelSource",
    "Tile",
    "aligned",
    "element_bytes",
]
