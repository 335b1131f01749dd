"""Constant folding and identities for elementwise operations."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.dtypes import BOOL, F32, F64
from stablehlo_lowering.ir.graph import Op, Rules, Type, Value, constant, full, replay

RULES = Rules()

# Only what NumPy computes exactly as the device does. Integer division is left to the device.
_FOLDS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "negate": np.negative,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "select": np.where,
    "EQ": operator.eq,
    "NE": operator.ne,
    "LT": operator.lt,
    "LE": operator.le,
    "GT": operator.gt,
    "GE": operator.ge,
}
_FLOAT_FOLDS: dict[str, Callable[..., Any]] = {**_FOLDS, "divide": np.divide, "sqrt": np.sqrt}
_FOLDED_FLOATS = (F32, dtypes.F16, dtypes.BF16)
# The right operand that leaves the left as it is, and whether the two may swap.
_NEUTRAL = {
    "add": (0, True),
    "subtract": (0, False),
    "multiply": (1, True),
    "divide": (1, False),
    "or": (0, True),
    "xor": (0, True),
    "shift_left": (0, False),
    "shift_right_logical": (0, False),
    "shift_right_arithmetic": (0, False),
}


def exact_function(op: Op) -> Callable[..., Any] | None:
    """A NumPy function that gives what the device does for an elementwise operation, if any."""
    if op.role is not Role.ELEMENTWISE:
        return None
    source, target = op.operands[-1].dtype, op.result.dtype
    is_float = source in (*_FOLDED_FLOATS, F64)
    if not (is_float or source.kind in "biu") or op.attrs.get("total_order"):
        return None
    if op.name == "convert":
        is_exact = target in (*_FOLDED_FLOATS, F64, BOOL) or (target.kind in "iu" and not is_float)
        is_exact &= (source, target) != (F64, dtypes.BF16)  # ml_dtypes would round twice.
        return (lambda x: np.asarray(x).astype(target)) if is_exact else None
    return (_FLOAT_FOLDS if is_float else _FOLDS).get(op.attrs.get("direction", op.name))


def _simpler(op: Op, known: list[Any]) -> Value | None:
    dtype = op.result.dtype
    if op.name == "select":
        if known[0] is not None:
            return op.operands[1 if known[0] else 2]
        return op.operands[1] if op.operands[1] is op.operands[2] else None
    if op.name == "convert":
        return _shorter_conversion(op.operands[0], dtype)
    if op.name == "and" and dtype == BOOL:
        for flag, other in zip(known, op.operands[::-1], strict=True):
            if flag is not None:
                return other if flag else full(other.shape, False, BOOL)
    if op.name in _NEUTRAL:
        neutral, commutes = _NEUTRAL[op.name]
        if known[1] is not None and known[1] == neutral:
            return op.operands[0]
        if commutes and known[0] is not None and known[0] == neutral:
            return op.operands[1]
    if (
        op.name == "divide"
        and dtype == F32
        and known[1] is not None
        and 1e-37 < abs(known[1]) < 1e37
    ):
        return op.operands[0] * (1 / known[1])  # As XLA does; dividing takes four times as long.
    return None


def _shorter_conversion(x: Value, dtype: dtypes.DType) -> Value | None:
    if x.dtype == dtype:
        return x
    inner = x.made_by("convert")
    if inner is not None and x.dtype == F32 and inner.operands[0].dtype in _FOLDED_FLOATS:
        return ops.convert(inner.operands[0], dtype)
    return None


@RULES.rule(Role.ELEMENTWISE)
def _elementwise(op: Op) -> Value | None:
    shape, dtype = op.result.type
    known = [ops.splat_value(x) for x in op.operands]
    with np.errstate(all="ignore"):
        if all(x is not None for x in known) and (function := exact_function(op)):
            return full(shape, constant(np.array(function(*known), dtype)), dtype)
        if (simpler := _simpler(op, known)) is not None:
            return simpler
    scalars = [scalar for x in op.operands if (scalar := ops.repeated_scalar(x)) is not None]
    if shape and len(scalars) == len(op.operands):
        return full(
            shape, replay(op, [ops.reshape(x, ()) for x in scalars], [Type((), dtype)])[0], dtype
        )
    return None
