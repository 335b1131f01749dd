"""Settles which arrays are in host memory, and adds the transfers that this takes.

An array is on the host if it is an argument there, or the result of a `transfer` to it. A counted
loop can read and write the slices of such a stack. Every other use needs a copy on the device.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Value, base, replay, trace, transform


def place_arrays(graph: Graph, arguments: Collection[int], results: Collection[int]) -> Graph:
    """The arguments and results at these positions are on the host, and the others are not."""
    if not arguments and not results and not _has_transfers(graph):
        return graph
    return _placed(graph, arguments, results, undecided=())


def _has_transfers(graph: Graph) -> bool:
    return any(op.name == "transfer" or any(map(_has_transfers, op.regions)) for op in graph.ops)


def _placed(
    graph: Graph, arguments: Collection[int], results: Collection[int], undecided: Collection[int]
) -> Graph:
    """An `undecided` result stays on the host if it has just been sent there."""
    on_host = {graph.parameters[position] for position in arguments}  # Values of the old graph.

    def change(op: Op, operands: list[Value]) -> Sequence[Value]:
        hosted = [position for position, x in enumerate(op.operands) if x in on_host]
        if op.name == "transfer":
            on_host.update(op.results if op["to_host"] else ())
            return operands if bool(hosted) == op["to_host"] else replay(op, operands)
        if op.role in (Role.RESHAPE, Role.RENAMING):
            on_host.update(op.results[position] for position in hosted)
            return replay(op, operands)
        sliced = {position for position, _, _ in op.attrs.get("taken", ())}.intersection(hosted)
        sliced -= set(op.ties.values())
        for position in set(hosted) - sliced:
            operands[position] = _fetched(operands[position])
        if op.role is not Role.CONTROL:
            return replay(op, operands)
        stacked = [
            position for position, _, _ in op.attrs.get("given", ()) if position not in op.ties
        ]
        regions = [_placed(x, sliced, (), undecided=stacked) for x in op.regions]
        sent = tuple(x for x in stacked if is_on_host(base(regions[0].results[x])))
        on_host.update(op.results[position] for position in sent)
        return replay(op, operands, regions=regions, **({"on_host": sent} if sent else {}))

    inner = transform(graph, change)

    def returned(position: int, x: Value) -> Value:
        if graph.results[position] not in on_host:
            return ops.transfer(x, to_host=True) if position in results else x
        may_stay = position in results or (position in undecided and base(x).made_by("transfer"))
        return x if may_stay else _fetched(x)

    types = [x.type for x in graph.parameters]
    return trace(lambda *xs: [returned(*x) for x in enumerate(inner(*xs))], types, Rules())


def _fetched(x: Value) -> Value:
    """What was sent to the host only to be fetched for its next use need not go there at all."""
    sent = base(x).made_by("transfer")
    return ops.reshape(sent.operands[0], x.shape) if sent else ops.transfer(x, to_host=False)


def is_on_host(value: Value) -> bool:
    """Whether an array that an operation of a placed graph writes lies on the host."""
    if (op := value.op) is None or op.name == "transfer":
        return op is not None and op["to_host"]
    return any(op.results[position] is value for position in op.attrs.get("on_host", ()))
