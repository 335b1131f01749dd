"""A typed builder for vector-core kernels that can only express what the vendor compiles right."""

from stablehlo_lowering.kernel.builder import KernelBuilder
from stablehlo_lowering.kernel.elements import Element, aligned, element_bytes
from stablehlo_lowering.kernel.memory import Buffer
from stablehlo_lowering.kernel.source import KernelSource
from stablehlo_lowering.kernel.tile import Index, Tile

__all__ = [
    "Buffer",
    "Element",
    "Index",
    "KernelBuilder",
    "KernelSource",
    "Tile",
    "aligned",
    "element_bytes",
]
