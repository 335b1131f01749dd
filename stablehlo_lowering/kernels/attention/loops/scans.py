"""Reads the two loops that the gradient of a `scan` becomes.

On each trip, the forward loop writes one slice of each *stack*. The backward loop reads them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Graph, Op, Value
from stablehlo_lowering.ir.loops import Count, Loop
from stablehlo_lowering.kernels.attention.regions import Users

READ, WRITE = "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"


def is_invariant(loop: Op, place: int) -> bool:
    body = loop.regions[1]
    return place >= len(body.results) or body.results[place] is body.parameters[place]


def with_carries(
    loop: Op,
    operands: Sequence[Value],
    carried: Sequence[int],
    inside: Callable[[int], Value] | None = None,
) -> list[Value]:
    """Emits a loop again with only some places carried. It captures the other operands.

    `inside` may emit another value for such a place, in the loop's own regions.
    """

    def call(region: Graph, carries: Sequence[Value]) -> list[Value]:
        given, other = dict(zip(carried, carries, strict=True)), inside or operands.__getitem__
        return region(*(given.get(place) or other(place) for place in range(len(operands))))

    def body(*carries: Value) -> list[Value]:
        results = call(loop.regions[1], carries)
        return [results[place] for place in carried]

    starts = [operands[place] for place in carried]
    results = ops.while_loop(lambda *xs: call(loop.regions[0], xs)[0], body, starts)
    final = dict(zip(carried, results, strict=True))
    return [final.get(place, operands[place]) for place in range(len(loop.results))]


def counter_of(loop: Op) -> tuple[Value, int] | None:
    """The body's parameter that counts the trips from 0, and their number."""
    counted = Loop(loop)
    bound, trips = counted.bound(), counted.trips()
    if bound is None or trips is None or counted.counts[bound[0]] != Count(0, 1):
        return None
    return counted.parameters[bound[0]], trips


def stacks_of(loop: Op, counter: Value, trips: int, users: Users) -> dict[int, Value]:
    """The value of the body that each stack collects, by the stack's place among the carries."""
    body, stacks = loop.regions[1], {}
    for place, result in enumerate(body.results):
        write = result.made_by(WRITE)
        if write is None or users[body.parameters[place]] != [write] or users[result] != [None]:
            continue
        stack, piece, index, *_ = write.operands
        raised = piece.made_by("reshape")
        if raised is None or stack is not body.parameters[place] or index is not counter:
            continue
        (value,) = raised.operands
        if stack.shape == (trips, *value.shape) and piece.shape == (1, *value.shape):
            stacks[place] = value
    return stacks


def is_only_read(stack: Value, users: Users) -> bool:
    """Whether all that uses the stack is loops that take whole slices of it."""
    for loop in users[stack]:
        if loop is None or loop.name != "while":
            return False
        condition, body = loop.regions
        for place in (i for i, x in enumerate(loop.operands) if x is stack):
            is_returned = place < len(loop.results) and users[loop.results[place]]
            if is_returned or not is_invariant(loop, place):
                return False
            inner = body.parameters[place]
            reads = (op for op in body.ops if inner in op.operands)
            if not all(
                op.name == READ and op.result.shape == (1, *stack.shape[1:]) for op in reads
            ):
                return False
            if body.results.count(inner) > 1 or Users(condition)[condition.parameters[place]]:
                return False
    return True
