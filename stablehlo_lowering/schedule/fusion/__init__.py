"""Fusion: from a graph of core operations to tasks, most of them kernels of many operations.

Roots are chosen and everything else is inlined into them (`roots`). Each root gives loop nests
over flat index expressions (`members`), which are then merged where their domains agree (`groups`).
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator

from stablehlo_lowering.cost.arithmetic import lane_cost
from stablehlo_lowering.ir.addressing import domain as domains
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op, Value, base
from stablehlo_lowering.kernels.fused.body import Piece, lower
from stablehlo_lowering.kernels.fused.operands import (
    is_fill,
    needed_in_memory,
    stored_operands,
    ties_of,
)
from stablehlo_lowering.schedule.fusion.groups import Group
from stablehlo_lowering.schedule.fusion.members import Members
from stablehlo_lowering.schedule.fusion.merging import merged_groups
from stablehlo_lowering.schedule.ordering import runnable
from stablehlo_lowering.schedule.task import Block, Task
from stablehlo_lowering.target import Target

_SCALAR_SLOWDOWN = 64  # A vector cycle covers so many lanes.


def fuse(graph: Graph, target: Target, copies: int = 1) -> Block:
    """Tasks in the order of the graph, as far as fusion allows. Regions become blocks.

    The program has so many `copies` of the graph, whose kernels may share launches.
    """
    members = Members(graph, target)
    groups = merged_groups(graph, members, copies)

    stored = {base(x) for x in graph.results}
    stored.update(x for op in graph.ops for x in needed_in_memory(op))
    for group in groups:
        own = {x for member in group.members for x in member.computes}
        stored.update(x for member in group.members for x, _ in member.reads if x not in own)

    positions = {op: position for position, op in enumerate(graph.ops)}
    for group in groups:
        group.members.sort(key=lambda member: positions[member.op])
    tasks: list[Task] = []
    for group in sorted(groups, key=lambda group: positions[group.operations[-1]]):
        ties = [
            (result, _filled(start, op, tasks))
            for op in group.operations
            for result, start in ties_of(op)
        ]
        if group.members:
            tasks += _fusion(group, members, stored, ties)
        else:
            op, blocks = group.op, tuple(fuse(x, target) for x in group.op.regions)
            writes = tuple(x for x in op.results if x.size)
            tasks.append(Task(op, None, tuple(stored_operands(op)), writes, tuple(ties), blocks))
    results = tuple(_filled(base(x), base(x).op, tasks) for x in graph.results)
    turns = {task: turn for turn, task in enumerate(tasks)}
    return Block(graph.parameters, runnable(turns, tasks), results)


def _fusion(
    group: Group, members: Members, stored: set[Value], ties: list[tuple[Value, Value]]
) -> Iterator[Task]:
    pieces = [x for member in group.members for x in member.pieces]
    if not (kept := [x for x in pieces if x.target in stored]):
        return
    body = group.members[0].body
    if len(group.members) > 1 or len(kept) < len(pieces):
        body = members.lower(pieces, group.domain, only=kept)
    reads = tuple(dict.fromkeys(x.value for x in body.loads))
    writes = tuple(dict.fromkeys(x.target for x in kept))
    computed = [x.op for x in body.expressions if x.kind not in ("load", "constant")]
    yield Task(
        _namesake(computed) if computed else group.operations[-1], body, reads, writes, tuple(ties)
    )


def _namesake(computed: list[Op]) -> Op:
    """Finds the costliest line of the source, and of that the reduction or the costliest step."""
    lines: dict[Hashable, list[Op]] = defaultdict(list)
    for op in reversed(computed):
        lines[op.location.statement()].append(op)
    costliest = max(lines.values(), key=lambda ops: sum(map(_effort, ops)))
    return max(costliest, key=lambda op: (op.role is Role.REDUCING, _effort(op)))


def _effort(op: Op) -> float:
    cost = lane_cost(op)
    return (cost.cycles + _SCALAR_SLOWDOWN * cost.scalar_operations) * max(
        x.size for x in (*op.operands, *op.results)
    )


def _filled(value: Value, user: Op | None, tasks: list[Task]) -> Value:
    """The value itself or, for one number repeated, a new array that a new task fills."""
    if user is None or not is_fill(value):
        return value
    array = Value(value.type, user)
    body = lower([Piece(value, array)], domains.of_size(value.size), lambda _: False)
    tasks.append(Task(user, body, (), (array,)))
    return array
