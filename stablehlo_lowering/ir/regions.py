"""What the rules need of a region: a function of scalars, such as a reducer or a comparator."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Type, Value, full, replay, rewrite

_T = TypeVar("_T")


def interpret(
    graph: Graph, arguments: Sequence[_T], step: Callable[[Op, list[_T]], Sequence[_T]]
) -> list[_T]:
    """Walks the graph in order. `step` gives what stands for each operation's results."""
    values = dict(zip(graph.parameters, arguments, strict=True))
    for op in graph.ops:
        values.update(zip(op.results, step(op, [values[x] for x in op.operands]), strict=True))
    return [values[x] for x in graph.results]


def scalar_region(op: Op, index: int = 0) -> Graph:
    """One of the operation's regions, which must hold nothing but elementwise operations."""
    region = op.regions[index]
    if region.has_control_flow:
        region = rewrite(region, Rules(case=every_branch))
    for inner in region.ops:
        if inner.role is not Role.ELEMENTWISE and (inner.name != "constant" or inner.result.shape):
            raise op.unsupported(f"its body holds {inner.name}, which is not elementwise")
    return region


def every_branch(case: Op) -> Sequence[Value] | None:
    """Runs all the branches and selects, which lanes can do even if each takes another."""
    if case.effect:
        return None
    index, *captured = case.operands
    results = case.regions[-1](*captured)
    for number, branch in enumerate(case.regions[:-1]):
        pairs = zip(branch(*captured), results, strict=True)
        results = [ops.select(index.eq(number), own, other) for own, other in pairs]
    return results


def vectorized(region: Graph, arrays: Sequence[Value]) -> list[Value]:
    """Applies the region to each element of arrays of one shape."""
    shape = arrays[0].shape

    def step(op: Op, operands: list[Value]) -> Sequence[Value]:
        if operands:
            return replay(op, operands, [Type(shape, op.result.dtype)])
        return [full(shape, replay(op, [])[0], op.result.dtype)]

    return interpret(region, arrays, step)


def plain_comparison(region: Graph) -> str:
    """The direction in which the region compares its first two parameters, or "" if it does not."""
    op = region.results[0].made_by("compare")
    is_plain = op is not None and op.operands == region.parameters[:2] and not op["total_order"]
    return op["direction"] if op is not None and is_plain else ""
