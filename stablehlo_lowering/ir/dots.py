"""What the rules read from a `dot_general`: its precision, and its operands as matrices."""

import math
from collections.abc import Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import BOOL, DType
from stablehlo_lowering.ir.graph import Op, Value

_TYPE_NAMES = {"f16": "float16", "bf16": "bfloat16", "tf32": "tensorfloat32"}  # By MLIR's names.


def precision_of(op: Op) -> str:
    """The higher of the operands'. An algorithm sets its own."""
    asked = {*op.attrs.get("precision_config", ())}
    if "algorithm" in op.attrs:
        return "ALGORITHM"
    return next((name for name in ("HIGHEST", "HIGH") if name in asked), "DEFAULT")


def single_pass_type(op: Op) -> str | None:
    """The type to which its algorithm rounds the factors, if that multiplies them only once."""
    algorithm = op.attrs.get("algorithm")
    if algorithm is None or algorithm["num_primitive_operations"] != 1:
        return None
    return _TYPE_NAMES.get(algorithm["lhs_precision_type"])


def allows_hf32(op: Op) -> bool:
    """HF32 is the chip's TensorFloat-32, which JAX also calls high precision."""
    return single_pass_type(op) == "tensorfloat32" or precision_of(op) == "HIGH"


def as_matrices(x: Value, batch: Sequence[int], contracted: Sequence[int]) -> Value:
    """`x` as [batch, free, contracted]."""
    free = [axis for axis in range(x.rank) if axis not in (*batch, *contracted)]
    groups = batch, free, contracted
    ordered = ops.transpose(x, [axis for group in groups for axis in group])
    return ops.reshape(ordered, [math.prod(x.shape[axis] for axis in group) for group in groups])


def as_sum(lhs: Value, rhs: Value, dtype: DType) -> Value:
    """Multiplies [B, M, K] by [B, N, K] with elementwise products in `dtype`, and a reduction."""
    space = (*lhs.shape[:2], *rhs.shape[1:])
    lhs = ops.broadcast(ops.convert(lhs, dtype), space, (0, 1, 3))
    rhs = ops.broadcast(ops.convert(rhs, dtype), space, (0, 2, 3))
    return ops.reduce(lhs & rhs, "or", [3]) if dtype == BOOL else ops.reduce(lhs * rhs, "add", [3])
