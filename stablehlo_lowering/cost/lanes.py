"""What an instruction asks of the vector unit, and so what an elementwise operation does."""

from functools import lru_cache
from typing import Any, NamedTuple

from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.dtypes import BOOL, F64, DType
from stablehlo_lowering.ir.kernel import BINARY, Instruction, Region
from stablehlo_lowering.target.chips import CAST_CYCLES
from stablehlo_lowering.tiles.elementwise import Lanes, apply, literal
from stablehlo_lowering.tiles.elementwise.lanes import compute_element
from stablehlo_lowering.tiles.recorder import Recorder
from stablehlo_lowering.tiles.tile import empty

# These only name lanes. A filled scalar enters the instruction that uses it.
_NO_CALL = ("empty", "fill", "bitcast", "reshape", "mark", "slice", "lane", "set_lane", "loop")
# The vendor's library loads, computes, stores and loops for each lane that it cannot vectorise.
_PER_SCALAR_LANE = 4


class LaneCost(NamedTuple):
    """What an instruction or an elementwise operation takes on a tile."""

    calls: int  # Of the vector unit. They drive compile time and the use of the on-chip buffer.
    cycles: float  # Of the vector unit, for each repeat of those calls.
    scalar_operations: int  # For every lane, where the vector unit has no instruction.
    temporaries: int = 0  # The most tiles that it holds at once, beside its operands.
    float64_operations: int = 0  # Those of the scalar ones that are float64's, and skip padding.


CAST = LaneCost(calls=1, cycles=CAST_CYCLES, scalar_operations=0)


def instruction_cost(x: Instruction) -> LaneCost:
    """The cycles are the vendor's. A scalar operand saves one."""
    if (
        x.name in _NO_CALL
        or not x.results
        or not any(y.shape for y in (x.results[0], *x.operands[:1]))
    ):
        return LaneCost(0, 0, 0)
    if x.name != "convert" and "i64" in (
        x.results[0].element,
        *(y.element for y in x.operands[:1]),
    ):
        return LaneCost(1, 0, _PER_SCALAR_LANE)
    if x.name == "convert":
        return CAST
    if x.name == "divide":
        return LaneCost(1, 4, 0)
    if (
        x.name == "compare"
        and x.operands[0].element == "i32"
        and x["direction"] not in ("EQ", "NE")
    ):
        return LaneCost(2, 3, 0)  # The vector unit tests integers only for equality.
    can_take_scalar = x.name in BINARY or x.name == "compare"
    has_scalar = can_take_scalar and any(y.made_by("fill") or not y.shape for y in x.operands)
    is_copy = x.name in ("abs", "broadcast", "set_slice")
    return LaneCost(1, 1 if has_scalar or is_copy else 2, 0)


@lru_cache(1024, typed=True)
def elementwise_cost(
    name: str, operand_dtype: DType, dtype: DType, known: Any, rounds: bool
) -> LaneCost:
    """Records the operation, and adds up. `known` is the last operand, if that is a constant."""
    recorder = Recorder()
    types = [operand_dtype] * ELEMENTWISE[name].arity
    if name == "select":
        types[0] = BOOL
    operands = [Lanes(empty(recorder, (32,), compute_element(x)), x) for x in types]
    if known is not None:
        operands[-1] = literal(recorder, known)
    apply(name, operands, dtype, {"unrounded": not rounds})
    (body,) = recorder.regions
    calls, cycles, scalar, *_ = map(sum, zip(*map(instruction_cost, body.walk()), strict=True))
    for x in body.instructions:
        if x.region is not None:  # A loop over the lanes, or a few steps of a long division.
            on_tiles = sum(y.name in ("lane", "set_lane") for y in x.region.walk())
            calls += 2 + on_tiles
            if x.operands[1].likely_value != 0:
                scalar += sum(map(_is_scalar_code, x.region.walk()))
    is_float64 = F64 in (operand_dtype, dtype) and name not in ("select", "bitcast_convert")
    return LaneCost(calls, cycles, scalar, _most_alive(body), scalar if is_float64 else 0)


def _is_scalar_code(x: Instruction) -> bool:
    return x.name == "set_lane" or not any(y.shape for y in x.results)


def _most_alive(body: Region) -> int:
    """Masks are too small to count, and a result may take the place of an operand."""
    last_use = {y: time for time, x in enumerate(body.walk()) for y in (*x.results, *x.operands)}
    ends: list[int] = []
    most = 0
    for time, x in enumerate(body.walk()):
        if (x.name == "loop" or instruction_cost(x).calls) and x.results[0].element != "i1":
            ends = [*(end for end in ends if end > time), last_use[x.results[0]]]
            most = max(most, len(ends))
    return most
