"""Reading and writing at positions that are data. Starts are clamped so that the window fits."""

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Op, Rules, Value

RULES = Rules()


@RULES.rule("stablehlo.dynamic_slice")
def _dynamic_slice(op: Op) -> Value:
    x, *starts = op.operands
    shape = op.result.shape
    limited = {axis: (start, x.shape[axis] - shape[axis]) for axis, start in enumerate(starts)}
    return ops.lookup(x, shape, [(axis, 1) for axis in range(x.rank)], limited)


@RULES.rule("stablehlo.dynamic_update_slice")
def _dynamic_update_slice(op: Op) -> Value:
    x, piece, *starts = op.operands
    return ops.update(x, piece, starts)


@RULES.rule("stablehlo.gather")
def _gather(op: Op) -> Value:
    x, indices = op.operands
    numbers, shape = op["dimension_numbers"], op.result.shape
    if x.size == 0:  # Only a collapsed axis can be empty here, and there is nothing to read.
        return ops.full(shape, 0, x.dtype)
    vector_axis = numbers["index_vector_dim"]
    if vector_axis == indices.rank:
        indices = ops.reshape(indices, (*indices.shape, 1))

    # Each axis of the result walks either a window of `x` or a batch axis of `indices`.
    batch_axes = [axis for axis in range(len(shape)) if axis not in numbers["offset_dims"]]
    index_axes = [axis for axis in range(indices.rank) if axis != vector_axis]
    result_axis = dict(zip(index_axes, batch_axes, strict=True))
    dropped = numbers["collapsed_slice_dims"] + numbers["operand_batching_dims"]
    walked = dict(
        zip(numbers["offset_dims"], (a for a in range(x.rank) if a not in dropped), strict=True)
    )
    for own, paired in zip(
        numbers["operand_batching_dims"], numbers["start_indices_batching_dims"], strict=True
    ):
        walked[result_axis[paired]] = own

    starts = {}
    for component, axis in enumerate(numbers["start_index_map"]):
        column = ops.slice_axis(indices, vector_axis, component, component + 1)
        column = ops.reshape(column, [indices.shape[a] for a in index_axes])
        starts[axis] = (
            ops.broadcast(column, shape, batch_axes),
            x.shape[axis] - max(op["slice_sizes"][axis], 1),
        )
    steps = [(walked[axis], 1) if axis in walked else None for axis in range(len(shape))]
    return ops.lookup(x, shape, steps, starts)
