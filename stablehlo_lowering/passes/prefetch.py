"""Has a counted loop gather, during each trip, the sharded weights that the next one needs first.

The others can be gathered while the trip's earlier work runs. These have nothing to hide behind.
"""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Value, locate, replay, rewrite
from stablehlo_lowering.passes.simplify import SIMPLIFY
from stablehlo_lowering.program import Collective
from stablehlo_lowering.target import Target

_EARLY_SHARE = 8  # This part of what a trip gathers, and at least one array, is fetched ahead.


def prefetch_weights(graph: Graph, target: Target) -> Graph:
    if "overlap" in target.disabled or not _gathers_in_loop(graph):
        return graph
    return rewrite(graph, Rules(repeat=_prefetching).then(SIMPLIFY))


def _is_gather(op: Op) -> bool:
    step = op.attrs.get("step")
    return isinstance(step, Collective) and step.kind == "all_gather"


def _gathers_in_loop(graph: Graph) -> bool:
    regions = [region for op in graph.ops for region in op.regions]
    return any(any(map(_is_gather, x.ops)) or _gathers_in_loop(x) for x in regions)


def _prefetching(op: Op) -> Sequence[Value] | None:
    (body,), carried = op.regions, len(op.results)
    counter, *parameters = body.parameters
    if op.attrs.get("prefetches") or not (early := _early_gathers(body, parameters[:carried])):
        return None
    gathered = tuple(gather.result for gather in early)
    invariants = op.operands[carried:]
    rest = Graph(
        (*body.parameters, *gathered), tuple(x for x in body.ops if x not in early), body.results
    )

    def fetch(number: Value) -> list[Value]:
        values = dict(zip((counter, *parameters[carried:]), (number, *invariants), strict=True))

        def repeated(x: Value) -> Value:
            if x not in values:
                assert x.op is not None
                position = x.op.results.index(x)
                if x.op.name == "barrier":
                    return repeated(x.op.operands[position])
                locate(x.op.location)
                values[x] = replay(x.op, [*map(repeated, x.op.operands)])[position]
            return values[x]

        return [*map(repeated, gathered)]

    def trip(number: Value, *carries: Value) -> list[Value]:
        results = rest(number, *carries[:carried], *invariants, *carries[carried:])
        # The last trip fetches its own weights again, which costs less than a second body.
        return [*results, *fetch((number + 1).minimum(op["count"] - 1))]

    first = fetch(ops.full((), 0, dtypes.I32))
    carries = [*op.operands[:carried], *first]
    return ops.repeat(op["count"], trip, carries, tidy=True, prefetches=True)[:carried]


def _early_gathers(body: Graph, carries: Sequence[Value]) -> list[Op]:
    """The first to be used of the gathers that depend on nothing but the trip's number."""
    dependent, gathers = set(carries), {}
    for op in body.ops:
        is_simple = op.role not in (Role.OPAQUE, Role.CONTROL) and not op.effect
        if op.name == "barrier":  # A checkpoint puts the weights behind one with the carries.
            dependent.update(
                y for x, y in zip(op.operands, op.results, strict=True) if x in dependent
            )
        elif dependent.intersection(op.operands) or not (is_simple or _is_gather(op)):
            dependent.update(op.results)
        elif _is_gather(op):
            gathers[op.result] = op
            dependent.add(op.result)
    # A gather counts as used by the first operation that does more than rename it.
    views: dict[Value, Op] = dict(gathers)
    in_order: dict[Op, None] = {}
    for op in body.ops:
        sources = [views[x] for x in op.operands if x in views]
        if op.is_free and sources:
            views[op.result] = sources[0]
        else:
            in_order.update(dict.fromkeys(sources))

    allowance = sum(x.bytes for x in gathers) / _EARLY_SHARE
    early: list[Op] = []
    for gather in in_order:
        allowance -= gather.result.bytes
        if early and allowance < 0:
            break
        early.append(gather)
    return early
