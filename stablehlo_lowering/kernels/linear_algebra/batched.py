"""Runs a routine as ordinary operations, which take any type and size, but launch at every step."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Op, Value
from stablehlo_lowering.ir.vectorizer import Vectorizer
from stablehlo_lowering.kernels.linear_algebra import blocks


class AsOrdinaryOperations(Vectorizer):
    """Emits launches. Vectors are read and written through masks, which fuse with their sources."""

    def compute(self, op: Op, *operands: Value) -> Value:
        if op.name == "product":
            return blocks.product(*operands)
        if op.name == "lookup" and not op.result.rank:
            return self.lookup_by_mask(op, *operands)
        if op.name == "update" and op.result.rank == 1 and operands[0].op is not None:
            return self.update_by_mask(op, *operands)
        return super().compute(op, *operands)

    def loop(
        self, op: Op, bounds: list[Value], trip: Callable[..., list[Value]], carries: list[Value]
    ) -> Sequence[Value]:
        start, stop, _ = bounds
        first, last = ops.splat_value(start), ops.splat_value(stop)
        if first is not None and last is not None:
            count = max(int(last - first), 0)
            return ops.repeat(count, lambda i, *xs: trip(i + int(first), *xs), carries)
        return ops.while_loop(
            lambda i, *_: i < stop, lambda i, *xs: [i + 1, *trip(i, *xs)], [start, *carries]
        )[1:]
