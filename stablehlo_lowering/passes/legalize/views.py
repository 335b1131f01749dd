"""Operations that only rearrange data."""

from collections.abc import Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Rules, Value, emit_many

RULES = Rules()


@RULES.rule("stablehlo.broadcast_in_dim")
def _broadcast(op: Op) -> Value:
    return ops.broadcast(op.operands[0], op.result.shape, op["broadcast_dimensions"])


@RULES.rule("stablehlo.reshape")
def _reshape(op: Op) -> Value:
    return ops.reshape(op.operands[0], op.result.shape)


@RULES.rule("stablehlo.transpose")
def _transpose(op: Op) -> Value:
    return ops.transpose(op.operands[0], op["permutation"])


@RULES.rule("stablehlo.slice")
def _slice(op: Op) -> Value:
    return ops.slice_(op.operands[0], op["start_indices"], op["limit_indices"], op["strides"])


@RULES.rule("stablehlo.reverse")
def _reverse(op: Op) -> Value:
    return ops.reverse(op.operands[0], op["dimensions"])


@RULES.rule("stablehlo.concatenate")
def _concatenate(op: Op) -> Value:
    return ops.concatenate(op.operands, op["dimension"])


@RULES.rule("stablehlo.pad")
def _pad(op: Op) -> Value:
    x, fill = op.operands
    return ops.pad(x, fill, op["edge_padding_low"], op["edge_padding_high"], op["interior_padding"])


@RULES.rule("stablehlo.iota")
def _iota(op: Op) -> Value:
    shape, dtype = op.result.type
    axis = op["iota_dimension"]
    counting = dtypes.I64 if shape[axis] >> 31 else dtypes.I32
    return ops.broadcast(ops.convert(ops.iota([shape[axis]], 0, counting), dtype), shape, [axis])


@RULES.rule("iota")
def _float64_iota(op: Op) -> Value | None:
    if op.result.dtype != dtypes.F64:
        return None
    counter = dtypes.I32 if op.result.size <= dtypes.highest(dtypes.I32) else dtypes.I64
    return ops.convert(ops.iota(op.result.shape, 0, counter), dtypes.F64)


@RULES.rule("stablehlo.optimization_barrier")
def _barrier(op: Op) -> Sequence[Value]:
    """Costs nothing, but keeps what `jax.checkpoint` recomputes from merging with the original."""
    return emit_many("barrier", op.operands, op.types)


@RULES.rule("@dce_sink")
def _keep_alive(op: Op) -> Sequence[Value]:
    emit_many("barrier", op.operands, [x.type for x in op.operands], effect=True)
    return ()
