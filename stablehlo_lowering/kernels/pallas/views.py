"""Composes views axis by axis, and moves them into loads.

The rest of the compiler flattens views into addresses. In a kernel, values keep their axes.
"""

from __future__ import annotations

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Rules, Value, replay

RULES = Rules()


@RULES.rule("reshape")
def _reshape(op: Op) -> Value | None:
    """A reshape that only adds or drops axes of length 1 is a view."""
    (x,), shape = op.operands, op.result.shape
    if (inner := x.made_by("reshape")) is not None:
        return ops.reshape(inner.operands[0], shape)
    if [n for n in x.shape if n > 1] != [n for n in shape if n > 1]:
        return None
    axes = (axis for axis, n in enumerate(x.shape) if n > 1)
    return ops.view(x, shape, [0] * x.rank, [(next(axes), 1) if n > 1 else None for n in shape])


@RULES.rule("view")
def _view(op: Op) -> Value | None:
    if (inner := op.operands[0].made_by("view")) is not None:
        return _composed(op, inner)
    load = op.operands[0].made_by("load")
    return None if load is None else _loaded_directly(op, load)


def _composed(outer: Op, inner: Op) -> Value:
    starts = list(inner["starts"])
    for start, walk in zip(outer["starts"], inner["steps"], strict=True):
        if walk is not None:
            starts[walk[0]] += start * walk[1]

    def through(walk: ops.AxisStep) -> ops.AxisStep:
        under = None if walk is None else inner["steps"][walk[0]]
        return None if walk is None or under is None else (under[0], under[1] * walk[1])

    return ops.view(inner.operands[0], outer.result.shape, starts, [*map(through, outer["steps"])])


def _loaded_directly(view: Op, load: Op) -> Value | None:
    """DMA takes slices and reorders leading axes for nothing, as long as rows stay contiguous."""
    (offset, *extent), shape = load.operands, view.result.shape
    if load.effect or tuple(map(ops.splat_value, extent)) != load.result.shape:
        return None
    walks = [x for x in view["steps"] if x is not None]
    if walks == [(axis, 1) for axis, n in enumerate(load.result.shape) if n > 1]:
        lengths = [n for n, x in zip(shape, view["steps"], strict=True) if x is not None]
        if lengths == [n for n in load.result.shape if n > 1]:
            return None  # It only repeats the load.
    strides = tuple(0 if x is None else load["strides"][x[0]] * x[1] for x in view["steps"])
    if min(strides, default=0) < 0 or next(filter(None, strides[::-1]), 1) != 1:
        return None
    offset += sum(a * b for a, b in zip(view["starts"], load["strides"], strict=True))
    extent = [ops.full((), n, dtypes.I32) for n in shape]
    return replay(load, [offset, *extent], view.types, strides=strides)[0]


@RULES.rule("barrier")
def _barrier(op: Op) -> list[Value]:
    return list(op.operands)
