"""Turns fusions into kernels, with one of two emitters over one body language."""

from stablehlo_lowering.emit.emitter import Emitter
from stablehlo_lowering.emit.tiled import TiledEmitter
from stablehlo_lowering.emit.universal import UniversalEmitter

# In order of preference. The next one is tried when the vendor compiler fails on a kernel.
EMITTERS: tuple[type[Emitter], ...] = (TiledEmitter, UniversalEmitter)
