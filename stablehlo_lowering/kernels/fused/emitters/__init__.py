"""Turns fusions into kernels, with one of three emitters over one body language."""

from stablehlo_lowering.kernels.fused.body import TileShape
from stablehlo_lowering.kernels.fused.emitters.emitter import Emitter
from stablehlo_lowering.kernels.fused.emitters.packed import PackedEmitter
from stablehlo_lowering.kernels.fused.emitters.tiled import TiledEmitter
from stablehlo_lowering.kernels.fused.emitters.universal import UniversalEmitter

# In order of preference. The next one is tried when the vendor compiler fails on a kernel.
EMITTERS: tuple[type[Emitter], ...] = (PackedEmitter, TiledEmitter, UniversalEmitter)


def emitters_for(tile: TileShape) -> list[type[Emitter]]:
    return [emitter for emitter in EMITTERS if emitter.takes(tile)]
