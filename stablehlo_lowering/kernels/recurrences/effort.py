"""What a recurrence costs, and whether it beats the loop's launches."""

from __future__ import annotations

from typing import NamedTuple

from stablehlo_lowering.cost.arithmetic import ONE_CALL, lane_cost
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.kernels.fused import limits
from stablehlo_lowering.kernels.recurrences.separation import Recurrence, Slot
from stablehlo_lowering.target import Target

_LONGEST_SCALAR_CODE = 4  # Calls. Longer functions use the vector unit even for one number.
_MOST_CALLS = 3 * limits.MOST_CALLS  # One kernel stands for all of the body's.
_SCALAR_CALLS_PER_VECTOR_CALL = 6  # In the time that Huawei's compiler takes.
_MOST_FLOAT64_OPERATIONS = 3000  # That time grows with the square of their number.


class _Trip(NamedTuple):
    vector_calls: int
    scalar_calls: int
    transfers: list[Slot]
    float64_operations: int  # For all lanes.


def _trip(recurrence: Recurrence) -> _Trip:
    lanes, step, state, writes = recurrence
    changing = set(step.parameters)
    wide = {x for x, slot in zip(step.parameters[1:], state, strict=True) if slot.has_lanes}
    vector, scalar, transfers, float64 = 0, 0, list(writes), 0
    for op in step.ops:
        if wide.intersection(op.operands) or (op.name == "read" and op["slot"].has_lanes):
            wide.add(op.result)
        if changing.intersection(op.operands):
            changing.add(op.result)
            float64 += lane_cost(op).float64_operations * (lanes if op.result in wide else 1)
            if op.name == "read":
                transfers.append(op["slot"])
            elif op.result in wide or lane_cost(op).calls > _LONGEST_SCALAR_CODE:
                vector += lane_cost(op).calls
            else:
                scalar += lane_cost(op).calls
    return _Trip(vector, scalar, transfers, float64)


def pays(recurrence: Recurrence, body: Graph, target: Target) -> bool:
    """Whether it compiles in good time, and a trip is faster than the least that `body` needs."""
    vector, scalar, transfers, _ = _trip(recurrence)
    if vector + scalar // _SCALAR_CALLS_PER_VECTOR_CALL > _MOST_CALLS:
        return False
    if (
        sum(lane_cost(op).float64_operations for op in recurrence.step.ops)
        > _MOST_FLOAT64_OPERATIONS
    ):
        return False

    def call_cycles(lanes: int) -> int:
        repeats = ceil_divide(lanes, target.chip.vector.lanes * target.vector_cores)
        return target.chip.vector.call_cycles + repeats * ONE_CALL.cycles

    arithmetic = [op for op in body.ops if op.role is Role.ELEMENTWISE]
    cycles = vector * call_cycles(recurrence.lanes) + scalar
    cycles -= sum(lane_cost(op).calls * call_cycles(op.result.size) for op in arithmetic)
    launches = 1 + sum(op.role in (Role.OPAQUE, Role.ASSEMBLING) for op in body.ops)
    added = cycles / target.chip.clock_hz + len(transfers) * target.chip.latency_seconds
    return added < launches * target.chip.launch_seconds
