"""Has the backward loop of a `scan` compute attention's scores again, instead of reading them.

JAX stacks every layer's scores for the backward pass, unless `jax.checkpoint` stopped it while
tracing. Here the queries and keys are stacked in their place.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import (
    Graph,
    Op,
    Rules,
    Type,
    Value,
    emit,
    full,
    locate,
    replay,
    trace,
)
from stablehlo_lowering.kernels.attention.axes import DOT
from stablehlo_lowering.kernels.attention.loops import scans
from stablehlo_lowering.kernels.attention.loops.sinking import is_cheap
from stablehlo_lowering.kernels.attention.regions import Region, Users, find_regions

# Emits the slice of a stack at an index.
Slicer = Callable[[Value], Value]


def with_scores_unstacked(graph: Graph, is_large: Callable[[Region], bool]) -> Graph:
    loops = [op for op in graph.ops if op.name == "while"]
    if len(loops) < 2:
        return graph
    users = Users(graph)
    forwards = {op: found for op in loops if (found := _ForwardLoop.of(op, users, is_large))}
    if not forwards:
        return graph

    # A stack that no longer exists has a stand-in. A rule computes each slice that is read from it.
    slicers: dict[Value, Slicer] = {}

    def read(op: Op) -> Value | None:
        slicer = slicers.get(op.operands[0])
        return slicer and ops.reshape(slicer(op.operands[1]), op.result.shape)

    def run(*arguments: Value) -> list[Value]:
        values = dict(zip(graph.parameters, arguments, strict=True))
        results: Sequence[Value]
        for op in graph.ops:
            locate(op.location)
            operands = [values[x] for x in op.operands]
            if any(x in slicers for x in operands):
                # Invariants become captures, so that a stack is one value however the body gets it.
                carried = [i for i in range(len(op.results)) if not scans.is_invariant(op, i)]
                results = scans.with_carries(op, operands, carried)
            elif op in forwards:
                results = forwards[op].emit(operands, slicers)
            else:
                results = replay(op, operands)
            values.update(zip(op.results, results, strict=True))
        return [values[x] for x in graph.results]

    return trace(run, [x.type for x in graph.parameters], Rules({scans.READ: read}))


class _ForwardLoop:
    """A loop whose `dropped` stacks can be computed from smaller ones."""

    @staticmethod
    def of(loop: Op, users: Users, is_large: Callable[[Region], bool]) -> _ForwardLoop | None:
        if (counting := scans.counter_of(loop)) is None:
            return None
        body = loop.regions[1]
        inner = Users(body)
        stacks = scans.stacks_of(loop, *counting, inner)
        members: set[Value] = set()
        for region in filter(is_large, find_regions(body, inner)):
            # One that stacks only the statistics of its rows is best left as it is.
            if any(region.is_score_like(x) and x.value in stacks.values() for x in region.arrays):
                members.update(region.members)
        if not members:
            return None
        recomputed = _with_masks(_with_row_arithmetic(members, body))
        dropped = [place for place, x in stacks.items() if x in recomputed]
        if not all(scans.is_only_read(loop.results[place], users) for place in dropped):
            return None
        return _ForwardLoop(loop, *counting, stacks, dropped, recomputed)

    def __init__(
        self,
        loop: Op,
        counter: Value,
        trips: int,
        stacks: dict[int, Value],
        dropped: list[int],
        recomputed: set[Value],
    ) -> None:
        self._loop, self._counter, self._trips = loop, counter, trips
        self._stacks, self._dropped = stacks, dropped
        body = loop.regions[1]
        self._invariants = {
            x: place for place, x in enumerate(body.parameters) if scans.is_invariant(loop, place)
        }
        needed = dict.fromkeys(stacks[place] for place in dropped)
        self._steps: list[Op] = []
        for op in reversed(body.ops):
            if any(x in needed and x in recomputed for x in op.results):
                self._steps.insert(0, op)
                needed |= dict.fromkeys(op.operands)
        self._kept = [x for x in needed if x not in recomputed and x not in self._invariants]

    def emit(self, operands: list[Value], slicers: dict[Value, Slicer]) -> list[Value]:
        """Gives the loop's results. A dropped one is a stand-in, which is added to `slicers`."""
        loop, (condition, body) = self._loop, self._loop.regions
        carried = [place for place in range(len(loop.results)) if place not in self._dropped]
        added = [x for x in self._kept if x not in self._stacks.values()]
        returned = (*(body.results[place] for place in carried), self._counter, *added)
        opened = Graph(body.parameters, body.ops, returned)

        def arguments(carries: Sequence[Value]) -> list[Value]:
            inner = dict(zip(carried, carries, strict=False))
            return [inner.get(place, x) for place, x in enumerate(operands)]

        def trip(*carries: Value) -> list[Value]:
            results = opened(*arguments(carries))
            index, *pieces = results[len(carried) :]
            stacks = zip(carries[len(carried) :], pieces, strict=True)
            return [*results[: len(carried)], *(_written(*pair, index) for pair in stacks)]

        starts = [operands[place] for place in carried]
        starts += [full((self._trips, *x.shape), 0, x.dtype) for x in added]
        results = ops.while_loop(lambda *xs: condition(*arguments(xs))[0], trip, starts)
        final = dict(zip(carried, results, strict=False))

        stacks = dict(zip(added, results[len(carried) :], strict=True))
        stacks |= {x: final[place] for place, x in self._stacks.items() if place in carried}

        def sliced(wanted: Value, index: Value) -> Value:
            values = {x: operands[place] for x, place in self._invariants.items()}
            values |= {x: _read(stacks[x], index) for x in self._kept}
            for op in self._steps:  # Those that are repeated or unused vanish as they are traced.
                locate(op.location)
                (values[op.result],) = replay(op, [values[x] for x in op.operands])
            return values[wanted]

        for place in self._dropped:
            final[place] = Value(loop.results[place].type)
            slicers[final[place]] = functools.partial(sliced, self._stacks[place])
        return [final[place] for place in range(len(loop.results))]


def _with_row_arithmetic(members: set[Value], body: Graph) -> set[Value]:
    """Adds what JAX derives from a row's sum for the backward pass, such as its inverse square."""
    found = set(members)
    for op in filter(is_cheap, body.ops):
        if any(x in found and x.size == op.result.size for x in op.operands):
            found.add(op.result)
    return found


def _with_masks(members: set[Value]) -> set[Value]:
    """Adds the cheap operations that make masks, biases and scales."""
    found = set(members)
    frontier = [y for x in members if x.op and x.op.name != DOT for y in x.op.operands]
    while frontier:
        x = frontier.pop()
        if x not in found and x.op is not None and is_cheap(x.op):
            found.add(x)
            frontier += x.op.operands
    return found


def _starts(stack: Value, index: Value) -> list[Value]:
    return [index, *[full((), 0, index.dtype)] * (stack.rank - 1)]


def _written(stack: Value, value: Value, index: Value) -> Value:
    piece = ops.reshape(value, (1, *value.shape))
    return emit(scans.WRITE, [stack, piece, *_starts(stack, index)], stack.type)


def _read(stack: Value, index: Value) -> Value:
    """Reads a slice as JAX spells it, so that it merges with the loop's own read of the same."""
    shape = (1, *stack.shape[1:])
    operands = [stack, *_starts(stack, index)]
    piece = emit(scans.READ, operands, Type(shape, stack.dtype), slice_sizes=shape)
    return ops.reshape(piece, shape[1:])
