"""Any array as arrays of 32-bit elements, which the vector unit can shuffle."""

from collections.abc import Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import F32, I32, I64, U32
from stablehlo_lowering.ir.graph import Value


def as_words(x: Value) -> list[Value]:
    """The words of an i64 are in its order, with the more significant first."""
    if x.dtype.itemsize == 8:
        bits = ops.bitcast(x, I64)
        return [ops.convert(bits >> 32, I32), ops.convert(bits, I32) ^ dtypes.lowest(I32)]
    if x.dtype.itemsize == 4:
        return [x]
    return [ops.convert(x, F32 if dtypes.is_float(x.dtype) else I32)]


def from_words(words: Sequence[Value], dtype: dtypes.DType) -> Value:
    if len(words) == 1:
        return ops.convert(words[0], dtype)
    high, low = words[0], ops.bitcast(words[1] ^ dtypes.lowest(I32), U32)
    return ops.bitcast(ops.convert(high, I64) << 32 | ops.convert(low, I64), dtype)
