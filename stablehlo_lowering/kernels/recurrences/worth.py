"""Whether a loop is better as one kernel than as its launches."""

from __future__ import annotations

from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.arithmetic import lane_cost
from stablehlo_lowering.cost.walk import kernel_timing
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.kernels.fused import limits
from stablehlo_lowering.kernels.recurrences.body import Recurrence
from stablehlo_lowering.target import Target

_LONGEST_SCALAR_CODE = 4  # Calls. Longer functions use the vector unit even for one number.
_MOST_CALLS = 3 * limits.MOST_CALLS  # One kernel stands for all of the body's.
_SCALAR_CALLS_PER_VECTOR_CALL = 6  # In the time that Huawei's compiler takes.
_MOST_FLOAT64_OPERATIONS = 3000  # That time grows with the square of their number.


def compiles_in_good_time(recurrence: Recurrence) -> bool:
    calls, float64 = 0.0, 0
    for op in recurrence.for_strip(recurrence.lanes).walk():
        if op.role is Role.ELEMENTWISE:
            cost = lane_cost(op)
            is_scalar = not op.result.rank and cost.calls <= _LONGEST_SCALAR_CODE
            calls += cost.calls / (_SCALAR_CALLS_PER_VECTOR_CALL if is_scalar else 1)
            float64 += cost.float64_operations
    return calls <= _MOST_CALLS and float64 <= _MOST_FLOAT64_OPERATIONS


def is_faster(launch: Op, loop: Op, body: Graph, target: Target) -> bool:
    """Whether the kernel beats the least that the loop could take. `body` has no control flow."""
    timing, chip = kernel_timing(launch, target), target.chip

    def cycles(op: Op) -> float:
        cost, size = lane_cost(op), op.result.size
        repeats = ceil_divide(size, chip.vector.lanes * target.vector_cores)
        scalar = cost.scalar_operations * min(size, repeats * chip.vector.lanes)
        return cost.calls * chip.vector.call_cycles + repeats * cost.cycles + scalar

    arithmetic = sum(cycles(op) for op in body.ops if op.role is Role.ELEMENTWISE) / chip.clock_hz
    launches = 1 + sum(op.role in (Role.OPAQUE, Role.ASSEMBLING) for op in body.ops)
    launches += sum(op.role is Role.CONTROL for op in loop.regions[0].ops)
    trip = (
        launches * (timing.start_seconds + chip.gap_seconds) + 2 * chip.latency_seconds + arithmetic
    )
    return timing.seconds < loop["count"] * trip + machine.memory_seconds(target, *timing.footprint)
