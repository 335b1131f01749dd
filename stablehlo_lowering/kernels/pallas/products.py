"""`dot_general` in a kernel: the cube's `product` of two matrices, or else vector code."""

from __future__ import annotations

from stablehlo_lowering.ir import dtypes, in_kernel, ops
from stablehlo_lowering.ir.dots import allows_hf32, as_matrices, as_sum
from stablehlo_lowering.ir.dtypes import BF16, BOOL, F16, F32, I8, DType, fits_int8, holds
from stablehlo_lowering.ir.graph import Op, Value

_MOST_PRODUCTS = 64  # Each of a batch is written out.
_LARGEST_ON_VECTOR_UNIT = 1 << 13  # The elements of a matrix that meets a vector.


def dot_general(op: Op) -> Value:
    shape, dtype = op.result.type
    if op.operands[0].size == 0:
        return ops.full(shape, 0, dtype)
    numbers = op["dot_dimension_numbers"]
    lhs, rhs = (
        as_matrices(x, numbers[f"{s}_batching_dimensions"], numbers[f"{s}_contracting_dimensions"])
        for x, s in zip(op.operands, ("lhs", "rhs"), strict=True)
    )
    (batch, rows, depth), columns = lhs.shape, rhs.shape[1]
    factor = _factor_type(lhs.dtype, rhs.dtype, dtype)
    is_small_vector = min(rows, columns) == 1 and rows * columns * depth <= _LARGEST_ON_VECTOR_UNIT
    if factor is None or depth == 1 or rows == columns == 1 or is_small_vector:
        wide = dtypes.F64 if dtypes.F64 in (lhs.dtype, rhs.dtype) else dtypes.total_type(dtype)
        return ops.reshape(ops.convert(as_sum(lhs, rhs, wide), dtype), shape)
    if batch > _MOST_PRODUCTS:
        raise op.unsupported(f"in a Pallas kernel, a batch has at most {_MOST_PRODUCTS} products")
    if columns == 1:  # A row is easier to take from the result than a column.
        lhs, rhs, rows, columns = rhs, lhs, columns, rows
    lhs = ops.broadcast(lhs, (batch, max(rows, 2), depth), range(3))

    def matrix(x: Value, n: int) -> Value:
        return ops.convert(ops.at(x, 0, n), factor)

    def product(n: int) -> Value:
        factors = matrix(lhs, n), ops.transpose(matrix(rhs, n), (1, 0))
        result = in_kernel.product(*factors, hf32=allows_hf32(op))
        return ops.convert(ops.slice_axis(result, 0, 0, rows), dtype)

    return ops.reshape(ops.concatenate([product(n) for n in range(batch)], 0), shape)


def _factor_type(lhs: DType, rhs: DType, result: DType) -> DType | None:
    """The narrowest of the cube's types that holds both."""
    if fits_int8(lhs) and fits_int8(rhs) and result != BOOL:
        return I8
    if not dtypes.is_float(result) or dtypes.F64 in (lhs, rhs, result):
        return None
    halves = (x for x in (BF16, F16) if all(y == x or holds(x, y) for y in (lhs, rhs)))
    return next(halves, F32)
