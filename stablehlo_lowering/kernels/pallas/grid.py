"""Traces what one core does: its share of the tasks, and each task's steps in order."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import BOOL, I64
from stablehlo_lowering.ir.graph import Graph, Value, trace
from stablehlo_lowering.kernels.pallas.call import Call, stored_arrays
from stablehlo_lowering.kernels.pallas.control import Tracer, kernel_rules, number
from stablehlo_lowering.kernels.pallas.memory import Memory
from stablehlo_lowering.kernels.pallas.phases import phases_of
from stablehlo_lowering.kernels.pallas.plan import GridPlan
from stablehlo_lowering.kernels.pallas.ranges import Ranges

_MOST_CORES = 1 << 10


def trace_core(call: Call, plan: GridPlan, buffers: Mapping[int, int]) -> Graph:
    ranges = Ranges()

    def run(core: Value, cores: Value) -> list[Value]:
        ranges[core] = 0, min(plan.tasks(call) or _MOST_CORES, _MOST_CORES) - 1
        ranges[cores] = 1, _MOST_CORES
        changing = call.written | {x for x in plan.shared if call.aliases[x] in call.written}
        memory = Memory(call, ranges, buffers, ops.convert(core, I64), changing, plan.owned)
        grid = _Grid(call, plan, Tracer(memory))
        tasks = math.prod((grid.lengths[axis] for axis in plan.parallel), start=number(1))
        likely = math.prod(map(call.likely_length, plan.parallel))
        return grid.tracer.loop((core, tasks, cores), grid.run_task, [], (), trips=likely)

    return trace(run, [ops.COUNTER] * 2, kernel_rules(ranges))


class _Grid:
    def __init__(self, call: Call, plan: GridPlan, tracer: Tracer) -> None:
        self.call, self.plan, self.tracer, self.memory = call, plan, tracer, tracer.memory
        unknown = iter(call.inputs)
        self.lengths = [self._read(next(unknown)) if n is None else number(n) for n in call.grid]

    def _read(self, array: int) -> Value:
        length = self.memory.get(array, [ops.full((), True, BOOL)])
        return ops.convert(length, ops.COUNTER.dtype).maximum(0)

    def run_task(self, task: Value) -> list[Value]:
        indices = {axis: number(0) for axis, n in enumerate(self.call.grid) if n == 1}
        for axis in self.plan.parallel[:0:-1]:
            length = self.lengths[axis].maximum(1)
            task, indices[axis] = task // length, task % length
        indices.update(dict.fromkeys(self.plan.parallel[:1], task))

        blocks = {array: self._whole_block(array, indices) for array in self.plan.held}
        for array, operands in blocks.items():
            ref = self.call.refs[array]
            if array in self.call.aliases.values():
                self.memory.held[array] = self.memory.get(array, operands)
            else:
                self.memory.held[array] = ops.full(ref.block, 0, ref.type.dtype)
        self._run_steps(indices)
        for array, operands in blocks.items():
            value = self.memory.held.pop(array)
            if not self.call.is_scratch(array):
                self.memory.set(array, operands, value)
        return []

    def _run_steps(self, indices: Mapping[int, Value]) -> list[Value]:
        """Loops over each axis that `indices` lacks."""
        axes = range(len(self.lengths))
        remaining = [x for x in axes if x not in indices]
        if not remaining:
            return self.tracer.run(self.call.step, *(indices[x] for x in axes))
        axis, length = remaining[0], self.lengths[remaining[0]]
        trips = self.call.likely_length(axis)
        if len(remaining) > 1:
            return self.tracer.repeat(
                length,
                lambda i: self._run_steps({**indices, axis: i}),
                [],
                self.call.written,
                trips,
            )

        def run(part: Graph, index: Value) -> list[Value]:
            return self.tracer.run(part, *(indices.get(x, index) for x in axes))

        phases = phases_of(self.call, axis)
        run(phases.first, number(0))
        self.tracer.repeat(length, partial(run, phases.each), [], stored_arrays(phases.each), trips)
        return run(phases.last, length - 1)

    def _whole_block(self, array: int, indices: Mapping[int, Value]) -> Sequence[Value]:
        """The operands of a `get`."""
        block = self.call.refs[array].block
        corner = [
            sum((indices[axis] * n for axis, n in factors.items()), number(constant))
            for constant, factors in self.plan.held[array]
        ]
        positions = [ops.iota(block, axis) for axis in range(len(block))]
        return [*corner, *positions, ops.full(block, True, BOOL)]
