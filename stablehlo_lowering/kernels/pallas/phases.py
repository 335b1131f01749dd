"""Moves a step's `pl.when(first)` and `pl.when(last)` out of the grid's innermost loop.

What is left of a product that accumulates over the grid can then stay on the cube.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.affine import Range
from stablehlo_lowering.ir.graph import Graph, Op, Value, trace
from stablehlo_lowering.kernels.pallas.call import Call
from stablehlo_lowering.kernels.pallas.control import kernel_rules
from stablehlo_lowering.kernels.pallas.ranges import Ranges


class Phases(NamedTuple):
    """Parts of a step, to run at the first index along an axis, at each, and at the last."""

    first: Graph
    each: Graph
    last: Graph


def phases_of(call: Call, axis: int) -> Phases:
    step, length = call.step, call.grid[axis] or 0
    # Reading an input early, late or twice changes nothing.
    settled = set(call.inputs) - call.written - call.aliases.keys()
    effects = [x for x in step.ops if x.effect and x.attrs.get("array") not in settled]

    def leading(candidates: Iterable[Op], others: Range) -> list[Op]:
        """The conditions that do nothing while the index is in the range of the `others`."""

        def is_movable(op: Op) -> bool:
            stands_alone = not op.results and set(effects) & set(_part(step, [op]).ops) == {op}
            return (
                length > 1
                and op.name == "case"
                and stands_alone
                and _is_idle(step, op, axis, others)
            )

        return list(itertools.takewhile(is_movable, candidates))

    first = leading(effects, (1, length - 1))
    last = leading(reversed(effects[len(first) :]), (0, length - 2))
    each = effects[len(first) : len(effects) - len(last)]
    return Phases(*(_part(step, roots) for roots in (first, each, last)))


def _part(step: Graph, roots: Collection[Op], results: Sequence[Value] = ()) -> Graph:
    """Cuts the step down to the roots, the results, and whatever they need."""
    kept, needed = [], set(results)
    for op in reversed(step.ops):
        if op in roots or needed.intersection(op.results):
            kept.append(op)
            needed.update(op.operands)
    return Graph(step.parameters, tuple(reversed(kept)), tuple(results))


def _is_idle(step: Graph, case: Op, axis: int, indices: Range) -> bool:
    choose, ranges = _part(step, (), case.operands[:1]), Ranges()

    def chosen(*grid: Value) -> list[Value]:
        ranges[grid[axis]] = indices
        return choose(*grid)

    folded = trace(chosen, [x.type for x in step.parameters], kernel_rules(ranges))
    branch = ops.splat_value(folded.results[0])
    return branch in range(len(case.regions)) and not any(
        x.effect for x in case.regions[branch].ops
    )
