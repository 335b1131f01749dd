"""The time of our own kernels that use the cube."""

from __future__ import annotations

from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.arithmetic import ONE_CALL
from stablehlo_lowering.cost.machine import Timing
from stablehlo_lowering.ir.cube_effort import CubeEffort
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.target import Target

_LOAD_BYTES_PER_SECOND, _STORE_BYTES_PER_SECOND = 135 * 2**30, 70 * 2**30  # For one cube core.
_MULTIPLY_ADDS_IN_A_CYCLE = 16**3
_HAND_OVER_SECONDS = 4 * machine.LATENCY_SECONDS


def cube_kernel_timing(effort: CubeEffort, target: Target) -> Timing:
    cores, clock = min(effort.tasks, target.cube_cores), target.chip.clock_hz
    exchanged = effort.products + effort.factors
    loading = (
        effort.read / max(effort.steps, 1) + effort.reloaded + effort.factors
    ) / _LOAD_BYTES_PER_SECOND
    storing = effort.products / _STORE_BYTES_PER_SECOND
    multiplying = effort.multiply_adds / _MULTIPLY_ADDS_IN_A_CYCLE / clock
    # Two vector cores share the rest.
    vector = effort.lane_operations / machine.LANES * ONE_CALL.cycles / clock / 2
    if effort.overlapped_loads:
        loading += effort.overlapped_loads * machine.LATENCY_SECONDS
        cube, hand_over = max(loading, storing) + multiplying / 2, machine.LATENCY_SECONDS
    else:
        cube, hand_over = loading + storing + multiplying, _HAND_OVER_SECONDS
        vector += exchanged / machine.LOAD_BYTES_PER_SECOND / 2
    steps = ceil_divide(effort.tasks, cores) * effort.steps / effort.tasks
    read, written = (x + effort.steps * exchanged for x in (effort.read, effort.written))
    read += effort.steps * effort.reloaded
    workspace = 2 * cores * exchanged
    memory = max(
        machine.memory_seconds(
            target, effort.read + workspace, effort.written, None, effort.bursts
        ),
        machine.cache_seconds(target, read, written),
    )
    starts = ceil_divide(effort.tasks, cores) if effort.overlapped_loads else 1
    core = steps * (max(cube, vector) + hand_over) + starts * min(cube, vector)
    busiest = (
        "few cores" if 2 * cores < target.cube_cores else "cube" if cube > vector else "vector"
    )
    flops = 2 * effort.steps * effort.multiply_adds
    return machine.launched(read + written, flops, **{busiest: core}, memory=memory)
