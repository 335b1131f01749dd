"""Finds all-reduces of which each device keeps only its own part.

XLA's partitioner writes the gradient of a sharded weight that way. A reduce-scatter sends half as
much, and no device holds the whole sum.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

import numpy as np

from stablehlo_lowering import ops
from stablehlo_lowering.graph import Graph, Op, Type, Value, emit_many, replay
from stablehlo_lowering.legalize.collectives import split_axis

_ARITHMETIC = {"add": np.add, "multiply": np.multiply}


def find_own_parts(graph: Graph) -> dict[Value, Op]:
    """For each such sum, the dynamic slice that is its only user."""
    uses = Counter([*graph.results, *(x for op in graph.ops for x in op.operands)])
    return {
        op.operands[0]: op
        for op in graph.ops
        if op.name == "stablehlo.dynamic_slice" and uses[op.operands[0]] == 1 and _is_own_part(op)
    }


def scatter_sums(op: Op, xs: Sequence[Value], parts: Mapping[Value, Op]) -> dict[Value, Value]:
    """Emits an all-reduce on `xs`. For a sum in `parts`, only the slice's result gets a value."""
    size = len(op["replica_groups"][0])
    operands = dict(zip(op.results, xs, strict=True))
    kept = [y for y in op.results if y not in parts]
    sums = replay(op, [operands[y] for y in kept], [y.type for y in kept]) if kept else ()

    slices = [parts[y] for y in op.results if y in parts]
    stacks = [split_axis(operands[s.operands[0]], _cut_axes(s)[0], size) for s in slices]
    pieces = emit_many(
        "stablehlo.reduce_scatter",
        stacks,
        [Type((1, *s.result.shape), s.result.dtype) for s in slices],
        regions=op.regions,
        replica_groups=op["replica_groups"],
        scatter_dimension=0,
    )
    values = {s.result: ops.reshape(x, s.result.shape) for s, x in zip(slices, pieces, strict=True)}
    return values | dict(zip(kept, sums, strict=True))


def _cut_axes(slice_: Op) -> list[int]:
    whole = slice_.operands[0].shape
    return [axis for axis, length in enumerate(slice_.result.shape) if length != whole[axis]]


def _is_own_part(slice_: Op) -> bool:
    (total, *starts), axes = slice_.operands, _cut_axes(slice_)
    all_reduce = total.made_by("stablehlo.all_reduce")
    if all_reduce is None or len(axes) != 1:
        return False
    groups, length = np.array(all_reduce["replica_groups"]), slice_.result.shape[axes[0]]
    start = _value_on(groups, starts[axes[0]])
    expected = np.arange(groups.shape[1]) * length
    is_even = length * groups.shape[1] == total.shape[axes[0]]
    return is_even and start is not None and bool((start == expected).all())


def _value_on(partitions: np.ndarray, index: Value) -> np.ndarray | None:
    """What an index is on each partition, if it is computed as the partitioner computes offsets."""
    op = index.op
    if op is None or index.size != 1 or index.dtype.kind not in "iu" or index.dtype.itemsize < 4:
        return None
    if op.name == "stablehlo.partition_id":
        return partitions
    if op.name in ("stablehlo.reshape", "convert"):
        return _value_on(partitions, op.operands[0])
    if op.name == "stablehlo.dynamic_slice":
        table, position = ops.literal(op.operands[0]), _value_on(partitions, op.operands[-1])
        if table is None or table.ndim != 1 or position is None:
            return None
        return np.take(table, position, mode="clip")
    if op.name in _ARITHMETIC:
        a, b = (_value_on(partitions, x) for x in op.operands)
        return None if a is None or b is None else _ARITHMETIC[op.name](a, b)
    return ops.literal(index)
