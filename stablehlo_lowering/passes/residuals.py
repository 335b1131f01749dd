"""Stacks less of what one loop keeps for another, as a forward pass does for its backward pass.

A stacked value that is a cheap function of smaller ones is not kept: those are, and each loop that
reads it computes it again. One that is only a wider copy is widened after the loop.
"""

from __future__ import annotations

import bisect
import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.arithmetic import lane_cost
from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import (
    Graph,
    Op,
    Type,
    Value,
    base,
    emit_many,
    replay,
    rewrite,
    trace,
    transform,
)
from stablehlo_lowering.kernels.fused import limits
from stablehlo_lowering.kernels.fused.operands import needed_in_memory
from stablehlo_lowering.passes.simplify import SIMPLIFY
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import COPY_ALIGNMENT

Walk = tuple[int, int]  # A slice's offset and stride, as `ops.scan` takes them.


class _Recipe(NamedTuple):
    """How another loop gets one of the body's values: by `steps`, from the `sources`."""

    seconds: float
    sources: tuple[Value, ...]
    steps: tuple[Op, ...]


@dataclass(frozen=True)
class _Replacement:
    """Stands for a stack that is not made. `arrays` hold the sources of its recipe."""

    value: Value
    recipe: _Recipe
    walk: Walk
    arrays: list[tuple[Value, Walk | None]]


def shrink_residuals(graph: Graph, target: Target) -> Graph:
    return rewrite(_shrunk(graph, target), SIMPLIFY) if graph.has_control_flow else graph


def _shrunk(graph: Graph, target: Target) -> Graph:
    if not graph.has_control_flow:
        return graph
    readers: dict[Value, list[tuple[Op | None, int]]] = defaultdict(list)
    for op in (op for op in graph.ops if op.name != "reshape"):
        for position, operand in enumerate(op.operands):
            readers[base(operand)].append((op, position))
    for result in graph.results:
        readers[base(result)].append((None, 0))
    replacements: dict[Value, _Replacement] = {}

    def change(op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.role is not Role.CONTROL:
            return replay(op, operands)
        if op.name != "scan":
            return replay(op, operands, regions=[_shrunk(x, target) for x in op.regions])
        loop = _Loop(op, shrink_residuals(op.regions[0], target), operands)
        loop.recompute(
            {i: replacements[x] for i, x in enumerate(map(base, op.operands)) if x in replacements}
        )
        results, dropped = loop.emit(_Chooser(loop, readers, target).recipes())
        replacements.update((op.results[position], x) for position, x in dropped.items())
        return results

    return transform(graph, change)


class _Loop:
    """A scan that is being changed."""

    def __init__(self, op: Op, body: Graph, operands: list[Value]) -> None:
        self.op, self.body, self.operands = op, body, operands
        self.taken: dict[int, Walk] = {x: (offset, stride) for x, offset, stride in op["taken"]}
        given: dict[int, Walk] = {x: (offset, stride) for x, offset, stride in op["given"]}
        self.given = {x: walk for x, walk in given.items() if x not in op.ties}
        self.changed = {x: walk for x, walk in given.items() if x in op.ties}  # In place.

    def recompute(self, replaced: dict[int, _Replacement]) -> None:
        """Has the body compute these of its slices from others. They stay as unused parameters."""
        added: dict[tuple[Value, Walk | None], Type] = {}
        keys: dict[int, list[tuple[Value, Walk | None]]] = {}
        for position, stack in replaced.items():
            # Our trip j reads what the other loop made in its trip first + j * step.
            offset, stride = self.taken[position]
            first, step = (offset - stack.walk[0]) // stack.walk[1], stride // stack.walk[1]
            keys[position] = [
                (array, walk and (walk[0] + first * walk[1], step * walk[1]))
                for array, walk in stack.arrays
            ]
            added.update(zip(keys[position], (x.type for x in stack.recipe.sources), strict=True))
        if not replaced:
            return
        body, count = self.body, len(self.operands)

        def run(*parameters: Value) -> list[Value]:
            own, extra = list(parameters[:count]), dict(zip(added, parameters[count:], strict=True))
            for position, stack in replaced.items():
                recipe = Graph(stack.recipe.sources, stack.recipe.steps, (stack.value,))
                (value,) = recipe(*(extra[key] for key in keys[position]))
                own[position] = ops.reshape(value, own[position].shape)
            return body(*own)

        self.body = trace(run, [*(x.type for x in body.parameters), *added.values()])
        for array, walk in added:
            if walk is not None:
                self.taken[len(self.operands)] = walk
            self.operands.append(array)

    def emit(self, recipes: dict[int, _Recipe]) -> tuple[list[Value], dict[int, _Replacement]]:
        """Emits the loop with each stack once, and without those that have a recipe."""
        body, count = self.body, self.op["count"]
        ties = self.op.ties
        carries = set(ties.values())
        arrays: dict[Value, tuple[Value, Walk | None]] = {
            x: (self.operands[i], self.taken.get(i))
            for i, x in enumerate(body.parameters)
            if i not in carries
        }
        # What the body gives for each stack, and how that stack is laid out.
        kept = {
            i: (_narrowest(base(body.results[i])), w)
            for i, w in self.given.items()
            if i not in recipes
        }
        stacks = dict.fromkeys(
            (x, _scaled(walk, x, body.results[i])) for i, (x, walk) in kept.items()
        )
        walks = dict(list(stacks))
        for source in (x for recipe in recipes.values() for x in recipe.sources):
            if source not in arrays:
                stacks[source, walks.setdefault(source, (0, source.bytes))] = None

        results = (*(body.results[i] for i in ties), *(x for x, _ in stacks))
        pruned = rewrite(Graph(body.parameters, body.ops, results), SIMPLIFY)
        used = {*pruned.results, *(x for op in pruned.ops for x in op.operands)}
        inputs = [i for i, x in enumerate(pruned.parameters) if x in used or i in carries]
        made = ops.scan(
            count,
            Graph(tuple(pruned.parameters[i] for i in inputs), pruned.ops, pruned.results),
            [self.operands[i] for i in inputs],
            [
                *(self.op.types[i] for i in ties),
                *(Type((count * x.size,), x.dtype) for x, _ in stacks),
            ],
            ties=[
                (new, bisect.bisect_left(inputs, operand))
                for new, operand in enumerate(ties.values())
            ],
            taken=[(new, *self.taken[i]) for new, i in enumerate(inputs) if i in self.taken],
            given=[
                *((new, *self.changed[i]) for new, i in enumerate(ties) if i in self.changed),
                *((len(ties) + new, *walk) for new, (_, walk) in enumerate(stacks)),
            ],
        )

        stack_of = dict(zip(stacks, made[len(ties) :], strict=True))
        arrays |= {x: (stack_of[x, walk], walk) for x, walk in walks.items() if x not in arrays}
        finals = dict(zip(ties, made, strict=False))
        for i, (x, walk) in kept.items():
            shape, dtype = self.op.types[i]
            stack = stack_of[x, _scaled(walk, x, body.results[i])]
            finals[i] = ops.convert(ops.reshape(stack, shape), dtype)
        dropped = {}
        for i, recipe in recipes.items():
            (finals[i],) = emit_many("empty", (), [self.op.types[i]])  # Nothing will read it.
            sources = [arrays[x] for x in recipe.sources]
            dropped[i] = _Replacement(base(body.results[i]), recipe, self.given[i], sources)
        return [finals[i] for i in range(len(finals))], dropped


def _narrowest(value: Value) -> Value:
    """What a value is a wider copy of, or else itself."""
    op = value.made_by("convert")
    source = base(op.operands[0]) if op else value
    return source if source.bytes < value.bytes and source.bytes % COPY_ALIGNMENT == 0 else value


def _scaled(walk: Walk, narrow: Value, wide: Value) -> Walk:
    ratio = wide.bytes // narrow.bytes
    return walk[0] // ratio, walk[1] // ratio


def _fused_slices(scan: Op) -> dict[int, tuple[Walk, int]]:
    """By operand, the walk and the bytes of each slice that only fused kernels read."""
    (body,) = scan.regions
    stored = {x for op in body.ops for x in needed_in_memory(op)}
    return {
        position: ((offset, stride), body.parameters[position].bytes)
        for position, offset, stride in scan["taken"]
        if body.parameters[position] not in stored and position not in scan.ties.values()
    }


class _Chooser:
    """Goes through a body in order, and keeps each stacked value unless a recipe costs less."""

    def __init__(
        self, loop: _Loop, readers: dict[Value, list[tuple[Op | None, int]]], target: Target
    ) -> None:
        self._loop, self._readers, self._target = loop, readers, target
        body, carries = loop.body, set(loop.op.ties.values())
        self._stored = {x for op in body.ops for x in needed_in_memory(op)}
        self._stored.update(x for op in body.ops if op.role is Role.OPAQUE for x in op.results)
        self._paid: dict[Value, _Recipe] = {}  # What the other loop computes anyway.
        self._fused_slices = functools.cache(_fused_slices)
        self._at_hand = {x for i, x in enumerate(body.parameters) if i not in carries}

    def recipes(self) -> dict[int, _Recipe]:
        body, recipes = self._loop.body, {}
        stacks: dict[Value, list[int]] = defaultdict(list)
        for position in self._loop.given:
            stacks[base(body.results[position])].append(position)
        for value in (*body.parameters, *(x for op in body.ops for x in op.results)):
            if value not in stacks:
                continue
            recipe = self._recipe(value, limits.MOST_REPEATED_CALLS)
            if all(self._is_only_fused_in_loops(x) for x in stacks[value]):
                recipes.update(dict.fromkeys(stacks[value], recipe))
                self._at_hand.update(recipe.sources)
                self._paid[value] = recipe._replace(seconds=0)
            else:
                self._at_hand.add(_narrowest(value))
        return recipes

    def _is_only_fused_in_loops(self, position: int) -> bool:
        """Whether only loops read the stack, slice by slice, and none needs a slice in memory."""
        size = self._loop.body.results[position].bytes
        for reader, operand in self._readers[self._loop.op.results[position]]:
            if reader is None or reader.name != "scan":
                return False
            walk, taken = self._fused_slices(reader).get(operand, ((0, 0), 0))
            if taken != size or any(n % size for n in walk):
                return False
        return True

    def _recipe(self, value: Value, steps_left: int) -> _Recipe:
        if value in self._paid:
            return self._paid[value]
        if value in self._at_hand:
            return _Recipe(0, (value,), ())
        # A value that is written anyway only has to be read back.
        written = 0 if value in self._stored else value.bytes
        seconds = machine.memory_seconds(self._target, value.bytes, written)
        stacked = _Recipe(math.inf if value.bytes % COPY_ALIGNMENT else seconds, (value,), ())
        op = value.op
        if op is None or not (op.is_free or op.role is Role.ELEMENTWISE) or steps_left <= 0:
            return stacked
        share = (steps_left - 1) // max(sum(not x.made_by("constant") for x in op.operands), 1)
        parts = [self._recipe(x, steps_left if op.is_free else share) for x in op.operands]
        computed = _Recipe(
            sum(x.seconds for x in parts) + (0 if op.is_free else self._seconds(op)),
            tuple(dict.fromkeys(x for part in parts for x in part.sources)),
            (*dict.fromkeys(x for part in parts for x in part.steps), op),
        )
        return computed if computed.seconds < stacked.seconds else stacked

    def _seconds(self, op: Op) -> float:
        return op.result.size * machine.lane_seconds(self._target, lane_cost(op))
