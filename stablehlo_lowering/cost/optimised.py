"""A kernel's body as Huawei's compiler leaves it, which is what takes time."""

from collections import ChainMap
from collections.abc import Hashable
from dataclasses import replace

from stablehlo_lowering.ir.kernel import ARITHMETIC, Instruction, Region, Register

_IMPURE = ("load", "product", "set_lane", "set_slice")
_REPEATS_ITS_OPERAND = (*ARITHMETIC, "divide")


def optimised(body: Region) -> Region:
    """Drops what nothing uses, repeats no work on tiles, and moves invariant work out of loops."""
    needed: set[Instruction] = set()
    _mark_needed(body, set(), needed)
    regions = [Region(body.parameters)]
    depths: dict[Register, int] = {}
    twins: dict[Register, Register] = {}

    def visit(region: Region, known: ChainMap[Hashable, Register], outermost: int) -> None:
        depths.update(dict.fromkeys(region.parameters, len(regions) - 1))
        for x in region.instructions:
            depth = len(regions) - 1
            if x.region is not None and x in needed:
                regions.append(Region(x.region.parameters, [], x.region.results))
                visit(x.region, known.new_child(), outermost if x.name == "loop" else depth + 1)
                regions[depth].instructions.append(replace(x, region=regions.pop()))
            elif x.results and x.results[0].shape and x.name not in _IMPURE and not x.region:
                first, operands = x.results[0], [twins.get(y, y) for y in x.operands]
                depth = max([outermost, *(depths.get(y, 0) for y in operands)])
                key = (x.name, first.element, first.shape, *operands, *x.attrs.values())
                twins[first] = known.maps[-1 - depth].setdefault(key, first)
                if twins[first] is first and x in needed:
                    regions[depth].instructions.append(x)
            elif x in needed:
                regions[depth].instructions.append(x)
            for result in x.results:
                depths[result] = depth

    visit(body, ChainMap(), 0)
    return regions[0]


def _mark_needed(region: Region, used: set[Register], needed: set[Instruction]) -> None:
    """Arithmetic repeats an operand by itself, and so needs a broadcast's source in its place."""
    used.update(region.results)
    for x in reversed(region.instructions):
        if x.results and x.name != "loop" and used.isdisjoint(x.results):
            continue
        needed.add(x)
        if x.region is not None:
            _mark_needed(x.region, used, needed)
        for y in x.operands:
            broadcast = x.name in _REPEATS_ITS_OPERAND and y.made_by("broadcast")
            used.add(broadcast.operands[0] if broadcast else y)
