"""The time of any task that is one step on the device."""

from __future__ import annotations

import math

from stablehlo_lowering.cost import library, machine
from stablehlo_lowering.cost.arithmetic import ONE_CALL
from stablehlo_lowering.cost.cube_kernels import cube_kernel_timing
from stablehlo_lowering.cost.machine import Timing
from stablehlo_lowering.cost.matmul_copies import hidden_copies
from stablehlo_lowering.cost.turn_taking import turn_taking_timing
from stablehlo_lowering.ir.cube_effort import CubeEffort
from stablehlo_lowering.ir.definitions import Effort
from stablehlo_lowering.ir.graph import Op
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.kernels.fused.body import PackedTile
from stablehlo_lowering.kernels.fused.forecast import fusion_timing, outline_of
from stablehlo_lowering.kernels.fused.packed_forecast import packed_timing
from stablehlo_lowering.kernels.fused.packing import Packing
from stablehlo_lowering.schedule.liveness import renames
from stablehlo_lowering.schedule.task import Block, Task
from stablehlo_lowering.target import Target


def task_timing(task: Task, target: Target) -> Timing:
    if task.body is not None and isinstance(task.tile, PackedTile):
        return packed_timing(Packing(task.body, task.tile), target)
    if task.body is not None:
        return fusion_timing(outline_of(task.body), task.tile, target)
    if task.op.name == "transfer":
        return machine.host_copy_timing(task.op.result.bytes)
    if task.op.name == "step":
        return library.step_timing(task.op["step"], target)
    return _matmul(task.op, target) if task.op.name == "matmul" else _kernel(task.op, target)


def task_seconds(task: Task, target: Target) -> float:
    """For any task, with nothing overlapped. A `while` loop counts once."""
    if not task.blocks:
        return 0 if renames(task) else task_timing(task, target).seconds
    inner = [sum(task_seconds(x, target) for x in block.tasks) for block in task.blocks]
    return max(inner) if task.op.name == "case" else sum(inner) * task.op.attrs.get("count", 1)


def workspace_bytes(block: Block, target: Target) -> int:
    """The most that one library call takes beside its arrays. A run holds that much throughout."""
    sizes = [workspace_bytes(inner, target) for task in block.tasks for inner in task.blocks]
    for op in (task.op for task in block.tasks if task.body is None):
        if op.name == "matmul":
            sizes.append(sum(x.bytes for x in hidden_copies(op, target).arrays))
        elif op.name == "step":
            sizes.append(library.step_workspace(op["step"]))
    return max(sizes, default=0)


def _matmul(op: Op, target: Target) -> Timing:
    lhs, (*batch, m, n) = op.operands[0], op.result.shape
    k = lhs.shape[-2 if op["swapped"][0] else -1]
    traffic = sum(x.bytes for x in op.operands), op.result.bytes
    timing = library.matmul_timing(target, math.prod(batch), m, n, k, lhs.dtype.itemsize, *traffic)
    copies = hidden_copies(op, target)
    return library.with_conversions(timing, copies.arrays, target, are_kernels=copies.are_kernels)


def _kernel(op: Op, target: Target) -> Timing:
    effort: Effort | CubeEffort = op["effort"]
    if isinstance(effort, CubeEffort):
        return cube_kernel_timing(effort, target)
    read, written = (sum(x.bytes for x in xs) for xs in (op.operands, op.results))
    if effort.bytes is not None:
        read = written = effort.bytes // 2
    tasks, clock = max(effort.tasks, 1), target.chip.clock_hz
    # The busiest core sets the time. A task with products has two vector cores.
    each = 2 if effort.products else 1
    cores = each * tasks / ceil_divide(tasks, target.vector_cores // each)
    calls = effort.vector_calls / cores + effort.calls_in_each_core
    lane_cycles = (
        effort.lane_operations * ONE_CALL.cycles
        + effort.shuffled_lanes * machine.SHUFFLE_CYCLES
        + effort.compressed_lanes * machine.COMPRESS_CYCLES
    )
    sorting = effort.sorted_rows * machine.sort_cycles(effort.sorted_length)
    cycles = lane_cycles / machine.LANES + sorting
    units = {
        "vector": (calls * machine.CALL_CYCLES + cycles / cores) / clock,
        "scalar": effort.scalar_operations / cores / clock,
        "latency": effort.waits / cores * machine.LATENCY_SECONDS,
    }
    if effort.products:
        return turn_taking_timing(op, sum(units.values()), cores, target)
    busiest = max(units, key=units.__getitem__)
    core = sum(units.values()) + (read + written) / cores / machine.LOAD_BYTES_PER_SECOND
    memory = machine.memory_seconds(target, read, written)
    return machine.launched(
        read + written, effort.lane_operations, **{busiest: core}, memory=memory
    )
