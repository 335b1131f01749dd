"""Keeps 64-bit integers out of kernels that do not need them, as only the scalar unit has them.

`jax.random` numbers the elements of an array in uint64, and then takes the two halves.
"""

from stablehlo_lowering import dtypes, ops
from stablehlo_lowering.dtypes import DType
from stablehlo_lowering.graph import Op, Value, constant, full, replay
from stablehlo_lowering.legalize.rules import rule

_DEPTH = 16  # How far back to look, which bounds the work for each operation.
_MOVES = ("view", "reshape")


@rule("shift_right_logical")
def _shift_right(op: Op) -> Value | None:
    x, count = op.operands[0], ops.splat_value(op.operands[1])
    if x.dtype.itemsize == 8 and count is not None and count >= 0:
        bound = _upper_bound(x, {})
        if bound is not None and bound >> int(count) == 0:
            return full(x.shape, 0, x.dtype)
    return None


@rule("convert")
def _convert(op: Op) -> Value | None:
    (x,), dtype = op.operands, op.result.dtype
    if x.dtype.itemsize == 8 and dtypes.is_integer(dtype) and dtype.itemsize == 4:
        return None if _upper_bound(x, {}) is None else _truncated(x, dtype, {})
    return None


def _upper_bound(x: Value, known: dict[Value, int | None], depth: int = _DEPTH) -> int | None:
    """For a polynomial in iotas, with coefficients that are not negative."""
    if x in known or x.op is None or not depth or not dtypes.is_integer(x.dtype):
        return known.get(x)
    bound = None
    if x.op.name == "iota":
        bound = x.size - 1
    elif (array := ops.literal(x)) is not None:
        bound = int(array.max()) if array.min() >= 0 else None
    elif x.op.name in ("add", "multiply", *_MOVES):
        bounds = [_upper_bound(operand, known, depth - 1) for operand in x.op.operands]
        if len(found := [b for b in bounds if b is not None]) == len(bounds):
            bound = found[0] * found[1] if x.op.name == "multiply" else sum(found)
    known[x] = bound
    return bound


def _truncated(x: Value, dtype: DType, done: dict[Value, Value]) -> Value:
    """The same polynomial in a narrower type."""
    assert x.op is not None
    if x not in done:
        if (array := ops.literal(x)) is not None:
            done[x] = constant(array.astype(dtype))
        else:
            operands = [_truncated(operand, dtype, done) for operand in x.op.operands]
            done[x] = replay(x.op, operands, [x.type._replace(dtype=dtype)])[0]
    return done[x]
