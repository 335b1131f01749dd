"""Makes one kernel of a counted loop whose state is a few numbers, or a few for each of many lanes.

An ODE's steps, a leapfrog or a running average would otherwise launch kernels in every trip. The
state stays on the chip, and only what a trip reads from or writes to a stack crosses memory.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Value, emit, replay, rewrite, transform
from stablehlo_lowering.ir.regions import every_branch
from stablehlo_lowering.kernels.recurrences.body import Recurrence
from stablehlo_lowering.kernels.recurrences.elements import MOST_ELEMENTS, Inseparable
from stablehlo_lowering.kernels.recurrences.separation import (
    Separation,
    lane_runs,
    stacks_of,
)
from stablehlo_lowering.kernels.recurrences.worth import compiles_in_good_time, is_faster
from stablehlo_lowering.passes.simplify import SIMPLIFY
from stablehlo_lowering.passes.speculation import work_at_risk
from stablehlo_lowering.passes.stacks import covers_its_stack, without_idle_guards
from stablehlo_lowering.target import Target

_FEWEST_LANES = 8  # For fewer, the scalar unit is done before vector instructions have started.
_MOST_OPERATIONS, _MOST_ARRAYS = 2000, 48


def fuse_recurrences(graph: Graph, target: Target) -> Graph:
    return rewrite(_fused(graph, target), SIMPLIFY) if graph.has_control_flow else graph


def _fused(graph: Graph, target: Target) -> Graph:
    """Tries outer loops first, since they may take in their inner ones."""

    def change(op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.role is not Role.CONTROL:
            return replay(op, operands)
        if op.name == "repeat" and not op.effect and _size(op.regions[0]) <= _MOST_OPERATIONS:
            if (results := _as_kernel(op, operands, target)) is not None:
                return results
        return replay(op, operands, regions=[_fused(x, target) for x in op.regions])

    return transform(graph, change) if graph.has_control_flow else graph


def _size(graph: Graph) -> int:
    """Counts operations, with inner loops written out."""
    return sum(1 + op.attrs.get("count", 1) * sum(map(_size, op.regions)) for op in graph.ops)


def _written_out(op: Op) -> Sequence[Value]:
    carries, captured = op.operands[: len(op.results)], op.operands[len(op.results) :]
    for trip in range(op["count"]):
        carries = tuple(op.regions[0](ops.full((), trip, dtypes.I32), *carries, *captured))
    return carries


def _as_selects(carried: int, case: Op) -> Sequence[Value] | None:
    """Runs every branch and selects, if none does more than a trip of the kernel could."""
    most = MOST_ELEMENTS * max(carried, MOST_ELEMENTS)
    is_harmless = all(work_at_risk(op) <= most for branch in case.regions for op in branch.ops)
    return every_branch(case) if is_harmless else None


def _as_kernel(op: Op, operands: Sequence[Value], target: Target) -> Sequence[Value] | None:
    (body,), carried, count = op.regions, len(op.results), op["count"]
    if body.has_control_flow:
        as_selects = partial(_as_selects, sum(x.size for x in op.results))
        body = rewrite(body, Rules(case=as_selects, repeat=_written_out).then(SIMPLIFY))
    body = without_idle_guards(body, count)
    outside = dict(zip(body.parameters[1 + carried :], operands[carried:], strict=True))
    invariants, invariant_ops = set(outside), []
    for inner in body.ops:
        if invariants.issuperset(inner.operands):
            invariants.update(inner.results)
            invariant_ops.append(inner)

    carries = body.parameters[1 : 1 + carried]
    outside.update(zip(carries, operands, strict=False))
    for lanes in _lane_counts(body):
        try:
            found = Separation(body, invariants, lanes)
        except Inseparable:
            continue
        design = Recurrence(found.lane_body, lanes, count)
        if len(found.buffers) > _MOST_ARRAYS or not compiles_in_good_time(design):
            continue
        # Whatever is emitted for a kernel that is not taken has no users, and is dropped.
        for inner in invariant_ops:
            results = replay(inner, [outside[x] for x in inner.operands])
            outside.update(zip(inner.results, results, strict=True))
        for stack, update in found.stacks.items():
            if covers_its_stack(update, body.parameters[0], count):
                outside[stack] = emit("empty", (), stack.type)
        launch = _launch(found, design, outside)
        if is_faster(launch, op, body, target):
            pairs = zip(found.changed, launch.results, strict=True)
            finals = {x.array: _swapped(result, x.stride, lanes) for x, result in pairs}
            return [finals.get(x, outside[x]) for x in carries]
    return None


def _lane_counts(body: Graph) -> Iterator[int]:
    stacks = stacks_of(body)
    carries = body.parameters[1 : 1 + len(body.results)]
    arrays = [stacks[x].operands[1] if x in stacks else x for x in carries]
    counts = {n for x in arrays for n in lane_runs(x.shape) if n > 1}
    yield from sorted((n for n in counts if n >= _FEWEST_LANES), reverse=True)
    yield 1
    yield from sorted((n for n in counts if n < _FEWEST_LANES), reverse=True)


def _launch(found: Separation, design: Recurrence, outside: dict[Value, Value]) -> Op:
    """Emits the kernel. All carries work in place, but for state that every core reads."""
    shared = {x.buffer for x in found.state_slots if not x.has_lanes}
    first, *_ = ops.call_kernel(
        design,
        [_swapped(outside[x.array], design.lanes, x.stride) for x in found.buffers],
        [x.array.type for x in found.changed],
        in_place={n: x for n, x in enumerate(found.changed.values()) if x not in shared},
    )
    assert first.op is not None
    return first.op


def _swapped(x: Value, rows: int, columns: int) -> Value:
    """Transposes each block of so many rows and columns, where it lies."""
    if 1 in (rows, columns) or x.made_by("empty"):
        return x
    blocks = ops.reshape(x, (x.size // (rows * columns), rows, columns))
    return ops.reshape(ops.transpose(blocks, (0, 2, 1)), x.shape)
