"""Lets a rule try several ways to compute something, and keep the one that is modelled fastest.

Each way is emitted in full. Tracing then drops those whose results nobody uses.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from stablehlo_lowering.cost.machine import copy_timing
from stablehlo_lowering.cost.walk import kernel_timing
from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Type, Value
from stablehlo_lowering.target import current_target


class Way(NamedTuple):
    seconds: float
    results: Sequence[Value]


def fastest(*ways: Way) -> Way:
    return min(ways, key=lambda x: x.seconds)


def launch(
    design: ops.Design,
    operands: Sequence[Value],
    types: Sequence[Type],
    in_place: Mapping[int, int] | None = None,
) -> Way:
    """`ops.call_kernel`, with its time."""
    results = ops.call_kernel(design, operands, types, in_place=in_place)
    assert results[0].op is not None
    return Way(kernel_timing(results[0].op, current_target()).seconds, results)


def passes(*arrays: Value) -> float:
    """The time of a fused kernel for each array, which reads and writes that much."""
    return sum(copy_timing(current_target(), x.bytes).seconds for x in arrays)
