"""Makes one kernel of a `pallas_call`. docs/pallas.md describes the call, and what comes of it.

The kernel's body is a graph of what one core does. Its parameters are the core's number and the
number of cores.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Graph, Op, Type, Value
from stablehlo_lowering.kernels.pallas.call import read_call
from stablehlo_lowering.kernels.pallas.grid import trace_core
from stablehlo_lowering.kernels.pallas.plan import plan_call
from stablehlo_lowering.target import current_target
from stablehlo_lowering.tiles import Buffer, KernelBuilder
from stablehlo_lowering.tiles.arrays import write_graph


def lower(op: Op) -> Sequence[Value]:
    target = current_target()
    call = read_call(op)
    plan = plan_call(call)
    tasks = plan.tasks(call) or target.vector_cores
    cores = min(tasks, target.vector_cores)

    # A buffer for each ref: the operands, those again that results start from, and the results.
    operands, types = list(op.operands), op.types
    results = {array: n for n, array in enumerate(call.outputs)}
    in_place = {}
    for operand, result in call.aliases.items():
        if operand in plan.shared:
            in_place[results[result]] = operand
        else:
            in_place[results[result]] = len(operands)
            operands.append(op.operands[operand])
    for array in sorted(call.written - plan.shared - results.keys() - plan.held.keys()):
        shape, dtype = call.refs[array].type
        results[array] = len(types)
        if array in call.inputs:  # What the kernel writes there must not show to the caller.
            in_place[len(types)] = array
        types.append(Type(shape if array in call.inputs else (cores, *shape), dtype))
    buffers = {x: x for x in call.inputs} | {x: len(operands) + n for x, n in results.items()}

    design = _Pallas(trace_core(call, plan, buffers), tasks)
    return ops.call_kernel(design, operands, types, in_place=in_place)[: len(op.results)]


@dataclass(frozen=True)
class _Pallas:
    """A user's kernel, whose tasks the cores take in turn."""

    name: ClassVar[str] = "pallas"
    body: Graph
    tasks: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        write_graph(k, self.body, [k.block.to("i32"), k.blocks.to("i32")], buffers)
        k.block_count = min(self.tasks, k.cores)
