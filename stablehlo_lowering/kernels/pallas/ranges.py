"""Drops the checks in a kernel that could never fail, by what is known of its integers."""

from __future__ import annotations

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.affine import Integers, is_whole
from stablehlo_lowering.ir.dtypes import F32, I32
from stablehlo_lowering.ir.graph import Op, Value, replay


class Ranges(Integers):
    def fold(self, op: Op) -> Value | None:
        """A rule for elementwise operations whose outcome the ranges settle."""
        if not is_whole(op.result):
            return None
        low, high = self[op.result]
        if low == high:
            return ops.full(op.result.shape, low, op.result.dtype)
        if op.name == "compare" and self._is_outer_comparison(op):
            # The vector unit subtracts repeated operands in place, but would compare copies.
            a, b = (ops.convert(x, F32) for x in op.operands)
            return replay(op, [a - b, ops.full(a.shape, 0, F32)])[0]
        if op.name == "clamp":
            least, x, most = op.operands
            return x.maximum(least).minimum(most)
        return self.chosen_operand(op)

    def _is_outer_comparison(self, op: Op) -> bool:
        """Whether it is like a causal mask, between positions that float32 holds exactly."""
        arrays = [x for x in op.operands if x.dtype == I32 and ops.repeated_scalar(x) is None]
        if op.result.rank < 2 or len(arrays) < 2:
            return False
        return all(abs(end) < 1 << 23 for x in arrays for end in self[x])
