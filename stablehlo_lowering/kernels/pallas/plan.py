"""Decides which axes of the grid the cores share out, and which blocks they hold on chip.

Pallas promises that steps run in order, unless the user says otherwise. An axis is shared out all
the same where no step could tell.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.affine import Affine
from stablehlo_lowering.ir.dtypes import I64
from stablehlo_lowering.ir.graph import Value, trace
from stablehlo_lowering.kernels.pallas.call import Call
from stablehlo_lowering.kernels.pallas.control import Tracer, kernel_rules, number
from stablehlo_lowering.kernels.pallas.memory import Access, Memory
from stablehlo_lowering.kernels.pallas.ranges import Ranges

# One axis of a block's corner: a constant, and a multiple of the index along some axes of the grid.
Corner = tuple[int, Mapping[int, int]]


@dataclass(frozen=True)
class GridPlan:
    """How the grid runs. A task is a place along the `parallel` axes, and runs the others."""

    parallel: tuple[int, ...]
    held: Mapping[int, Sequence[Corner]]  # The blocks that are values throughout a task.
    shared: frozenset[int]  # The inputs that are one buffer with the outputs that they alias.
    owned: frozenset[int]  # The arrays of which no two tasks touch the same window.

    def tasks(self, call: Call) -> int | None:
        """The number of tasks, if that is known and not 0."""
        return math.prod(call.grid[axis] or 0 for axis in self.parallel) or None


def plan_call(call: Call) -> GridPlan:
    survey, axes = _Survey(call), [axis for axis, n in enumerate(call.grid) if n != 1]
    # A kernel that writes to an aliased input means to write to the output.
    shared = {x for x in call.aliases if x in call.written or not survey.of(x)}
    groups = {x: [x] for x in call.written if not call.is_scratch(x) and x not in shared}
    for operand in shared & call.written:
        groups[call.aliases[operand]] = [call.aliases[operand], operand]

    parallel: list[int] = []
    for axis in axes:
        is_proven = all(survey.separates(xs, [*parallel, axis], axis) for xs in groups.values())
        if is_proven or axis in call.declared_parallel:
            parallel.append(axis)
    while guesses := [axis for axis in parallel if axis not in call.declared_parallel]:
        inner = [axis for axis in axes if axis > guesses[-1] and axis not in parallel]
        if _starts_scratch_anew(call, survey, inner):
            break
        parallel.remove(guesses[-1])

    owned = {x for x in call.written if call.is_scratch(x)}
    owned.update(x for xs in groups.values() if survey.are_apart(xs, parallel) for x in xs)
    alone = (x for x in owned if x not in call.inputs and len(groups.get(x, [x])) == 1)
    held = {x: at for x in sorted(alone) if (at := survey.holdable(x, parallel)) is not None}
    for operand, result in call.aliases.items():
        # Otherwise the output starts as a copy, so that the input never shows what was written.
        moments = [x.moment for x in survey.of(result) if x.is_store]
        reads_first = all(x.moment < min(moments, default=math.inf) for x in survey.of(operand))
        in_turn = parallel if result in held else axes
        if (result in held or reads_first) and survey.are_apart([operand, result], in_turn):
            shared.add(operand)
    return GridPlan(tuple(parallel), held, frozenset(shared), frozenset(owned))


def _starts_scratch_anew(call: Call, survey: _Survey, inner: Collection[int]) -> bool:
    """Whether each first step along the `inner` axes overwrites all scratch that is ever read."""
    read = [x for x in call.kept_scratch if any(not y.is_store for y in survey.of(x))]
    if not read:
        return True
    first_step = _Survey(call, at_zero=inner)
    firsts = (next(iter(first_step.of(array)), None) for array in read)
    return all(x is not None and x.is_store and x.is_whole and x.is_certain for x in firsts)


class _Survey:
    """The accesses of any one step, or of any that is the first along the axes `at_zero`."""

    def __init__(self, call: Call, at_zero: Collection[int] = ()) -> None:
        self._call, self._ranges = call, Ranges()

        def step(*indices: Value) -> list[Value]:
            self._indices = indices
            for index, length in zip(indices, call.grid, strict=True):
                self._ranges[index] = 0, max(((1 << 31) if length is None else length) - 1, 0)
            buffers = dict.fromkeys(range(len(call.refs)), 0)
            memory = Memory(call, self._ranges, buffers, ops.full((), 0, I64), call.written)
            self._accesses = memory.accesses
            given = (number(0) if axis in at_zero else x for axis, x in enumerate(indices))
            return Tracer(memory).run(call.step, *given)

        trace(step, [ops.COUNTER] * len(call.grid), kernel_rules(self._ranges))

    def of(self, *arrays: int) -> list[Access]:
        return [x for x in self._accesses if x.array in arrays]

    def are_apart(self, arrays: Sequence[int], axes: Sequence[int]) -> bool:
        """Whether steps that differ along any of the axes touch different elements."""
        return all(self.separates(arrays, axes[: n + 1], axis) for n, axis in enumerate(axes))

    def separates(self, arrays: Sequence[int], fixed: Sequence[int], axis: int) -> bool:
        """Whether steps that differ along `axis`, and along no other of `fixed`, stay apart."""
        accesses, indices = self.of(*arrays), [self._indices[x] for x in fixed]
        for own in range(len(self._call.refs[arrays[0]].block)):
            for by_block in True, False:
                spans = [self._span(x, own, indices, by_block) for x in accesses]
                if len({factors for factors, _, _ in spans}) != 1:
                    continue
                width = max(high for _, _, high in spans) - min(low for _, low, _ in spans) + 1
                if width <= abs(spans[0][0][fixed.index(axis)]):
                    return True
        return not accesses

    def _span(
        self, access: Access, own: int, indices: Sequence[Value], by_block: bool
    ) -> tuple[tuple[int, ...], int, int]:
        """The factor of each index in the positions along an axis, and the range of the rest."""
        position = None if by_block else access.positions[own]
        form = access.corner[own] + (position or Affine())
        low = form.constant
        high = low + (self._call.refs[access.array].block[own] - 1 if position is None else 0)
        for term, factor in form.terms.items():
            if isinstance(term, int):
                high += factor * (access.shape[term] - 1)
            elif term not in indices:
                ends = [factor * x for x in self._ranges[term]]
                low, high = low + min(ends), high + max(ends)
        return tuple(form.terms.get(x, 0) for x in indices), low, high

    def holdable(self, array: int, parallel: Sequence[int]) -> list[Corner] | None:
        """The corner of a block that is read back, is only written whole, and stays put."""
        accesses, axes = self.of(array), {self._indices[axis]: axis for axis in parallel}
        if all(x.is_store for x in accesses):
            return None
        if not all(x.is_whole if x.is_store else x.is_view for x in accesses):
            return None
        corner = accesses[0].corner
        if any(x not in axes for form in corner for x in form.scalars):
            return None
        return [(x.constant, {axes[y]: n for y, n in x.scalars.items()}) for x in corner]
