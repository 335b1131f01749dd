"""What an elementwise operation costs, read from the text that it writes."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.dtypes import BOOL, F64, DType
from stablehlo_lowering.tiles.elementwise import Lanes, apply, literal
from stablehlo_lowering.tiles.elementwise.lanes import compute_element
from stablehlo_lowering.tiles.tile import empty
from stablehlo_lowering.tiles.writer import Writer

_NO_INSTRUCTION = ("tensor.empty", "linalg.fill", "arith.bitcast", "_shape ")
_MASK = re.compile(r"arith.cmp|xi1>$")
# The vendor's library loads, computes, stores and loops for each lane that it cannot vectorise.
_PER_SCALAR_LANE = 4


class LaneCost(NamedTuple):
    """What an elementwise operation takes on a tile."""

    calls: int  # Of the vector unit. They drive compile time and the use of the on-chip buffer.
    cycles: int  # Of the vector unit, for every 64 lanes.
    scalar_operations: int  # For every lane, where the vector unit has no instruction.
    temporaries: int = 0  # The most tiles that it holds at once, beside its operands.
    float64_operations: int = 0  # Those of the scalar ones that are float64's, and skip padding.


@lru_cache(1024, typed=True)
def elementwise_cost(
    name: str, operand_dtype: DType, dtype: DType, known: Any, rounds: bool
) -> LaneCost:
    """Found by writing the operation out. `known` is the last operand, if that is a constant."""
    writer = Writer()
    types = [operand_dtype] * ELEMENTWISE[name].arity
    if name == "select":
        types[0] = BOOL
    operands = [Lanes(empty(writer, (32,), compute_element(x)), x) for x in types]
    if known is not None:
        operands[-1] = literal(writer, known)
    apply(name, operands, dtype, {"unrounded": not rounds})
    cost = cost_of(writer.lines)
    if F64 in (operand_dtype, dtype) and name not in ("select", "bitcast_convert"):
        return cost._replace(float64_operations=cost.scalar_operations)
    return cost


def cost_of(lines: Sequence[str]) -> LaneCost:
    """The cycles are the vendor's, for one repeat of an instruction. A scalar operand saves one."""
    scalars = {line.split()[0] for line in lines if "linalg.fill" in line}
    # Scalar code that a reduction guards runs only for unusual values, as a sine's for huge ones.
    is_rare = any("linalg.reduce" in line for line in lines)
    calls = cycles = scalar_operations = 0
    for line in lines:
        is_in_loop = line.startswith(" ")
        if "tensor<" not in line or "tensor.extract " in line or "tensor.insert " in line:
            scalar_operations += is_in_loop and not is_rare
        if "tensor<" not in line or any(word in line for word in _NO_INSTRUCTION):
            continue
        calls += 1
        operands = set(re.findall(r"%\w+", line)[1:])
        if "xi64>" in line and not re.search(r"ext|trunc|tofp|tosi", line):
            scalar_operations += _PER_SCALAR_LANE
        elif "divf" in line:
            cycles += 4
        elif "absf" in line or "hfusion.compare" in line:
            cycles += 1
        elif not is_in_loop:
            cycles += 1 if operands & scalars and "select" not in line else 2
    return LaneCost(calls, cycles, scalar_operations, _most_alive(lines))


def _most_alive(lines: Sequence[str]) -> int:
    """Masks are too small to count, and a result may take the place of an operand."""
    last_use = {name: time for time, line in enumerate(lines) for name in re.findall(r"%\w+", line)}
    ends: list[int] = []
    most = 0
    for time, line in enumerate(lines):
        is_tile = line.startswith("%") and "tensor<" in line and not _MASK.search(line)
        if is_tile and not any(word in line for word in _NO_INSTRUCTION):
            ends = [*(end for end in ends if end > time), last_use[line.split()[0].rstrip(",")]]
            most = max(most, len(ends))
    return most
