"""Batch-norm statistics: one device's sums, their combination, and its gradient."""

from __future__ import annotations

import math

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import BOOL
from stablehlo_lowering.ir.graph import Op, Rules, Value

RULES = Rules()


@RULES.rule("@npu_batch_norm_sums")
def _sums(op: Op) -> list[Value]:
    """(x, centre, mask if any) to each channel's sums of `x - centre` and of its square."""
    x, centre, *masks = op.operands
    *batch, outer, channels, inner = range(x.rank)
    deviations = ops.convert(x, centre.dtype) - ops.broadcast(centre, x.shape, [*batch, channels])
    for mask in masks:
        counts = ops.broadcast(ops.convert(mask, BOOL), x.shape, [*batch, outer, inner])
        deviations = ops.select(counts, deviations, 0)
    return [ops.reduce(y, "add", [outer, inner]) for y in (deviations, deviations * deviations)]


@RULES.rule("@npu_batch_norm_gather_stats")
def _gather_stats(op: Op) -> list[Value]:
    moments, (old_mean, old_variance, *options) = _Moments(op), op.operands[3:]
    momentum, eps = map(moments.for_each_channel, options)
    variance = ops.select(moments.variance < 0, 0, moments.variance)

    def blend(old: Value, new: Value) -> Value:
        return ops.select(moments.is_empty, old, old * (1 - momentum) + new * momentum)

    invstd = 1 / ops.apply("sqrt", variance + eps)
    return [moments.mean, invstd, blend(old_mean, moments.mean), blend(old_variance, variance)]


@RULES.rule("@npu_batch_norm_gather_stats_backward")
def _gather_stats_backward(op: Op) -> list[Value]:
    moments, (d_mean, d_variance) = _Moments(op), op.operands[3:]
    d_variance = ops.select(moments.variance < 0, 0, d_variance)
    return [x / moments.divisor for x in (d_mean - moments.mean * d_variance * 2, d_variance)]


class _Moments:
    """Combines a call's first operands: each device's sums, sums of squares and counts."""

    def __init__(self, op: Op) -> None:
        devices = op.operands[2].rank - 1
        total, squares, count = (ops.reduce(x, "add", [devices]) for x in op.operands[:3])
        self._shape, count = total.shape, ops.broadcast(count, total.shape, range(devices))
        self.is_empty = count.eq(0)
        self.divisor = ops.select(self.is_empty, math.inf, count)
        self.mean = total / self.divisor
        self.variance = squares / self.divisor - self.mean * self.mean

    def for_each_channel(self, x: Value) -> Value:
        return ops.broadcast(x, self._shape, range(x.rank))
