"""Finds all-reduces of which each device keeps only its own part.

XLA's partitioner writes the gradient of a sharded weight that way. A reduce-scatter sends half as
much, and no device holds the whole sum.
"""

from __future__ import annotations

import numpy as np

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.constants import evaluate
from stablehlo_lowering.ir.dtypes import U32
from stablehlo_lowering.ir.graph import Op, Rules, Type, Value, emit, is_used_once

RULES = Rules()


@RULES.rule("stablehlo.dynamic_slice")
def _own_part(op: Op) -> Value | None:
    (total, *starts), shape = op.operands, op.result.shape
    all_reduce = total.made_by("stablehlo.all_reduce")
    cut = [axis for axis, length in enumerate(shape) if length != total.shape[axis]]
    if all_reduce is None or len(cut) != 1 or not is_used_once(total):
        return None
    (axis,), groups = cut, np.array(all_reduce["replica_groups"])
    size, ids = groups.shape[1], groups.astype(U32)
    start = evaluate(starts[axis], lambda x: ids if x.made_by("stablehlo.partition_id") else None)
    if start is None or shape[axis] * size != total.shape[axis]:
        return None
    if (start != np.arange(size) * shape[axis]).any():
        return None
    part = emit(
        "stablehlo.reduce_scatter",
        [ops.split_axis(all_reduce.operands[all_reduce.results.index(total)], axis, size)],
        Type((1, *shape), total.dtype),
        regions=all_reduce.regions,
        replica_groups=all_reduce["replica_groups"],
        scatter_dimension=0,
    )
    return ops.reshape(part, shape)
