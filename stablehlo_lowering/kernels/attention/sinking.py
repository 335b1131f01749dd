"""Brings masks and scales back to the attention that uses them.

JAX lifts them out of a `scan`, broadcast to the full size of the scores, and `jax.checkpoint` puts
them behind a barrier. Either hides what they are, and the first also costs the memory.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Value, locate, replay, trace
from stablehlo_lowering.kernels.attention.axes import DOT, is_view
from stablehlo_lowering.kernels.attention.regions import Users, find_regions
from stablehlo_lowering.kernels.attention.scans import is_invariant

_BARRIER = "stablehlo.optimization_barrier"
_DEPTH = 32


def with_masks_sunk(graph: Graph) -> Graph:
    """Sinks them by one level: past this graph's barriers, and into its loops."""
    if not any(op.name in ("while", _BARRIER) for op in graph.ops):
        return graph
    sunk = _sunk_into_loops(graph)
    ingredients = _ingredients(graph, sunk)
    if not sunk and not any(x.made_by(_BARRIER) for x in ingredients):
        return graph

    def run(*arguments: Value) -> list[Value]:
        values = dict(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            locate(op.location)
            operands = [values[x] for x in op.operands]
            if op in sunk:
                results = _loop(op, operands, sunk[op])
            elif op.name == _BARRIER:
                results = _barrier(op, operands, [x in ingredients for x in op.results])
            else:
                results = list(replay(op, operands))
            values.update(zip(op.results, results, strict=True))
        return [values[x] for x in graph.results]

    return trace(run, [x.type for x in graph.parameters], Rules())


def is_cheap(op: Op) -> bool:
    return op.name in ELEMENTWISE or op.is_free or is_view(op)


def _ingredients(graph: Graph, sunk: dict[Op, list[int]]) -> set[Value]:
    """All that cheap operations combine into the masks, biases and scales of its attentions."""
    frontier = [op.operands[place] for op, places in sunk.items() for place in places]
    for region in find_regions(graph, Users(graph)):
        sides = (x for op in region.operands if op.name != DOT for x in op.operands)
        frontier += (x for x in sides if x not in region.members)
    found: set[Value] = set()
    while frontier:
        x = frontier.pop()
        if x not in found and x.op is not None:
            if x.op.name == _BARRIER:
                frontier.append(x.op.operands[x.op.results.index(x)])
            elif is_cheap(x.op):
                frontier += x.op.operands
        found.add(x)
    return found


def _sunk_into_loops(graph: Graph) -> dict[Op, list[int]]:
    return {op: places for op in graph.ops if (places := _wanted_invariants(op))}


def _wanted_invariants(op: Op) -> list[int]:
    """The operands of a loop that never change, and that its attentions use as ingredients."""
    if op.name != "while":
        return []
    body = op.regions[1]
    ingredients = _ingredients(body, _sunk_into_loops(body))
    return [i for i, x in enumerate(body.parameters) if x in ingredients and is_invariant(op, i)]


def _barrier(op: Op, operands: list[Value], skips: list[bool]) -> list[Value]:
    held = [x for x, skip in zip(operands, skips, strict=True) if not skip]
    results = iter(replay(op, held, [x.type for x in held]))
    return [x if skip else next(results) for x, skip in zip(operands, skips, strict=True)]


def _loop(op: Op, operands: list[Value], sunk: list[int]) -> list[Value]:
    carried = [place for place in range(len(op.results)) if place not in sunk]

    def call(region: Graph, carries: Sequence[Value]) -> list[Value]:
        @functools.cache
        def again(x: Value, depth: int = _DEPTH) -> Value:
            if x.op is None or not depth or not is_cheap(x.op):
                return x
            return replay(x.op, [again(y, depth - 1) for y in x.op.operands])[0]

        inner = dict(zip(carried, carries, strict=True)) | {i: again(operands[i]) for i in sunk}
        return region(*(inner.get(place, x) for place, x in enumerate(operands)))

    def body(*carries: Value) -> list[Value]:
        results = call(op.regions[1], carries)
        return [results[place] for place in carried]

    carries = [operands[place] for place in carried]
    results = ops.while_loop(lambda *xs: call(op.regions[0], xs)[0], body, carries)
    final = dict(zip(carried, results, strict=True))
    return [final.get(place, operands[place]) for place in range(len(op.results))]
