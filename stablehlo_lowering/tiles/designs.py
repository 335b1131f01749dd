"""Builds the code of a kernel from its design, once for all launches that are alike."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

from stablehlo_lowering.ir.graph import Type
from stablehlo_lowering.ir.kernel import KernelCode
from stablehlo_lowering.ir.ops import Design
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles import KernelBuilder, elementwise

# A design holds parts of its program, so what is built from it lasts no longer than it does.
_BUILT: WeakKeyDictionary[Design, dict[Hashable, KernelCode]] = WeakKeyDictionary()


def code_of(
    design: Design, types: Sequence[Type], places: Sequence[Hashable], target: Target
) -> KernelCode:
    """`types` are those of the design's buffers. Buffers with equal `places` are one array.

    The code knows an array by the position of its first buffer.
    """
    built = _BUILT.setdefault(design, {})
    firsts = tuple(map(places.index, places))
    if (key := (firsts, *types, target)) not in built:
        k = _record(design, types, firsts, target)
        # On a long kernel, the vendor compiler takes many seconds to find that it overflows.
        held, whole = sum(k.writer.constant_tiles.values()), target.chip.vector.buffer_bytes
        if target.buffer_bytes == whole and held > whole // 4:
            smaller = replace(target, buffer_bytes=max(whole - held, whole // 4))
            k = _record(design, types, firsts, smaller)
        built[key] = k.finish(design.name)
    return built[key]


def _record(
    design: Design, types: Sequence[Type], firsts: Sequence[int], target: Target
) -> KernelBuilder:
    k = KernelBuilder(target)
    pairs = zip(firsts, types, strict=True)
    design.write(k, *(k.buffer(n, elementwise.storage(x.dtype), x.bytes) for n, x in pairs))
    return k
