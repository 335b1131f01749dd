"""Leaves only reductions that have something to reduce, in the types that accumulate well."""

from __future__ import annotations

from stablehlo_lowering import dtypes, ops
from stablehlo_lowering.graph import Op, Rules, Value, full

RULES = Rules()


@RULES.rule("reduction")
def _reduction(op: Op) -> Value | None:
    (x,), kind, axes = op.operands, op["kind"], op["axes"]
    if x.size == 0:
        return full(op.result.shape, ops.identity(kind, x.dtype), x.dtype)
    if x.size == op.result.size:
        return ops.reshape(x, op.result.shape)
    if x.dtype == dtypes.BOOL:
        kind = "maximum" if kind in ("add", "or", "maximum") else "minimum"
        return ops.reduce(ops.convert(x, dtypes.F32), kind, axes) > 0
    if x.dtype.itemsize < 4:
        wide = dtypes.F32 if dtypes.is_float(x.dtype) else dtypes.I32
        return ops.convert(ops.reduce(ops.convert(x, wide), kind, axes), x.dtype)
    return None
