"""Adds up a kernel's work for the cost model. Conditions count by their likely share."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from stablehlo_lowering.cost.lanes import elementwise_cost
from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.definitions import Effort, Products, Role
from stablehlo_lowering.ir.graph import Graph, Op, Value
from stablehlo_lowering.tiles.arrays.products import summed_products

_CYCLES_OF_ONE_OPERATION = 2  # For 64 lanes, which is the unit of `Effort.lane_operations`.


def effort_of(body: Graph, tasks: int) -> Effort:
    totals: dict[str, float] = defaultdict(float)
    products = []
    for op, times, results in _runs(body, 1):
        if op.name == "product":
            (m, k), itemsize = op.operands[0].shape, op.operands[0].dtype.itemsize
            products.append(Products(times, m, op.result.shape[1], k, itemsize, results))
        for name, amount in _work(op).items():
            totals[name] += amount * times
    counts: dict[str, Any] = {name: round(amount) for name, amount in totals.items()}
    return Effort(tasks, products=tuple(products), **counts)


def _runs(graph: Graph, times: float) -> Iterator[tuple[Op, float, float]]:
    """Each operation, how often it runs, and how often its result leaves the unit that makes it."""
    for op in graph.ops:
        if op.name != "loop":
            yield op, times, times
            continue
        (body,), trips = op.regions, times * op["likely_trips"]
        if summed_products(body):
            yield from ((x, trips, times) for x in body.ops if x.result not in body.results)
        else:
            yield from _runs(body, trips)


def _distinct(x: Value) -> int:
    """How many elements are held, since a repeated one is held once."""
    view = x.made_by("view")
    return x.size if view is None else min(x.size, view.operands[0].size)


def _work(op: Op) -> Mapping[str, float]:
    if op.name in ("load", "store"):
        moved = (op.results or op.operands)[-1]
        indices = op.operands[1 + moved.rank :][: len(op["pitches"])]
        return {"bytes": moved.bytes, "waits": max(map(_distinct, indices), default=1)}
    size = max(x.size for x in (*op.results, *op.operands))
    if op.name == "product" or op.is_free:
        return {}
    if op.role is not Role.ELEMENTWISE:
        return {"vector_calls": 1, "lane_operations": size}
    last = op.operands[-1]
    cost = elementwise_cost(op.name, last.dtype, op.result.dtype, ops.splat_value(last), True)
    if size == 1:
        return {"scalar_operations": cost.calls}
    return {
        "vector_calls": cost.calls,
        "lane_operations": size * cost.cycles / _CYCLES_OF_ONE_OPERATION,
        "scalar_operations": size * cost.scalar_operations,
    }
