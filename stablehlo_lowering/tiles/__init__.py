"""A builder of the kernel IR, which keeps to the spellings that the vendor compiles right."""

from stablehlo_lowering.ir.kernel.elements import Element, aligned, element_bytes
from stablehlo_lowering.tiles.builder import KernelBuilder
from stablehlo_lowering.tiles.memory import Buffer
from stablehlo_lowering.tiles.tile import Integer, Tile

__all__ = [
    "Buffer",
    "Element",
    "Integer",
    "KernelBuilder",
    "Tile",
    "aligned",
    "element_bytes",
]
