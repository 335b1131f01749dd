"""Operations that are short for a few others."""

import math
from collections.abc import Callable, Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Rules, Value, emit_many, full
from stablehlo_lowering.ir.regions import scalar_region, vectorized

RULES = Rules()


@RULES.rule("stablehlo.map")
def _map(op: Op) -> Sequence[Value]:
    return vectorized(scalar_region(op), op.operands)


@RULES.rule("stablehlo.pad")
def _pad(op: Op) -> Value:
    x, fill = op.operands
    return ops.pad(x, fill, op["edge_padding_low"], op["edge_padding_high"], op["interior_padding"])


@RULES.rule("stablehlo.optimization_barrier")
def _barrier(op: Op) -> Sequence[Value]:
    """Costs nothing, but keeps what `jax.checkpoint` recomputes from merging with the original."""
    return emit_many("barrier", op.operands, op.types)


@RULES.rule("@dce_sink")
def _keep_alive(op: Op) -> Sequence[Value]:
    emit_many("barrier", op.operands, [x.type for x in op.operands], effect=True)
    return ()


@RULES.rule("stablehlo.get_dimension_size")
def _dimension_size(op: Op) -> Value:
    return full((), op.operands[0].shape[op["dimension"]], dtypes.I32)


def _by_feature(op: Op) -> tuple[Callable[[Value], Value], Callable[[Value], Value], int]:
    """How a batch norm spreads and sums the values of each feature, and how many there are."""
    shape, feature = op.operands[0].shape, op["feature_index"]
    others = [axis for axis in range(len(shape)) if axis != feature]
    return (
        lambda x: ops.broadcast(x, shape, [feature]),
        lambda x: ops.reduce(x, "add", others),
        math.prod(shape[axis] for axis in others),
    )


def _normalized(op: Op, mean: Value, variance: Value) -> Value:
    (x, scale, offset), spread = op.operands[:3], _by_feature(op)[0]
    gain = scale * ops.apply("rsqrt", variance + op["epsilon"])
    return (x - spread(mean)) * spread(gain) + spread(offset)


@RULES.rule("stablehlo.batch_norm_inference")
def _batch_norm_inference(op: Op) -> Value:
    return _normalized(op, *op.operands[3:])


@RULES.rule("stablehlo.batch_norm_training")
def _batch_norm_training(op: Op) -> list[Value]:
    x, (spread, total, count) = op.operands[0], _by_feature(op)
    mean = total(x) / count
    centred = x - spread(mean)
    variance = total(centred * centred) / count
    return [_normalized(op, mean, variance), mean, variance]


@RULES.rule("stablehlo.batch_norm_grad")
def _batch_norm_grad(op: Op) -> list[Value]:
    (x, scale, mean, variance, slope), (spread, total, count) = op.operands, _by_feature(op)
    inverse = ops.apply("rsqrt", variance + op["epsilon"])
    unit = (x - spread(mean)) * spread(inverse)
    for_scale, for_offset = total(slope * unit), total(slope)
    through_statistics = (spread(for_offset) + unit * spread(for_scale)) / count
    return [(slope - through_statistics) * spread(scale * inverse), for_scale, for_offset]
