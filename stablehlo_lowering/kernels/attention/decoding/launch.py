"""Emits an attention with few queries as our own kernel, which reads the cache where it lies.

The vendor's operator for this takes the lengths from the host. Ours come from the mask, on the
device: for each sequence, the span from the first key that it shows to the last.
"""

from __future__ import annotations

import functools
import math

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.addressing.domain import row_major_strides
from stablehlo_lowering.ir.dtypes import BOOL, F16, F32, I32
from stablehlo_lowering.ir.graph import Type, Value
from stablehlo_lowering.kernels.attention.axes import (
    OTHER,
    Axes,
    Label,
    Labelled,
    arranged,
    size_of,
)
from stablehlo_lowering.kernels.attention.decoding.body import DecodingKernel
from stablehlo_lowering.kernels.attention.decoding.caches import refined
from stablehlo_lowering.kernels.attention.decoding.plan import DecodingPlan
from stablehlo_lowering.kernels.attention.softmax import Output, Role
from stablehlo_lowering.kernels.attention.substitution import Substitute, Values


def decoded(plan: DecodingPlan) -> Substitute:
    attention, outputs = plan.attention, [x.array.value for x in plan.attention.outputs]
    needs = [attention.query.value, *(x.array.value for x in attention.logits.mask.conditions)]
    needs += (x for cache in plan.caches for x in cache.operands)
    return Substitute(
        needs, outputs, functools.partial(_emit, plan), attention.outputs[0].array.op.location
    )


def _emit(plan: DecodingPlan, values: Values) -> list[Value]:
    logits = plan.attention.logits

    def cut(axes: Axes) -> Axes:
        return tuple(refined(axis, plan.batch + plan.rows) for axis in axes)

    def get(x: Labelled, axes: Axes) -> Value:
        return values.arranged(x._replace(axes=cut(x.axes)), axes)

    query_axes, output_axes = ((plan.batch, plan.rows, (Label(OTHER, n),)) for n in plan.widths)
    mask_axes = plan.masked(plan.batch), plan.rows if plan.masked(plan.rows) else (), (plan.key,)
    query = ops.convert(get(plan.attention.query, query_axes), plan.attention.dtype)
    shown = logits.mask.emit(get, plan.query, plan.key, mask_axes)
    is_empty = Labelled(~ops.reduce(shown, "or", [2]), mask_axes[:2])
    fills = ops.full(is_empty.value.shape, 0, F32)
    if plan.fill is not None:  # No key is hidden from a row that is wholly masked.
        shown |= arranged(is_empty, mask_axes)
        addend = plan.fill.float32_addend if plan.fill.keeps_scores else plan.fill.value
        fills = ops.select(is_empty.value, addend, fills)

    launch = functools.partial(_attend, query=query, shown=shown, fills=fills, values=values)
    result, *statistics = launch(plan)
    if plan.heads:
        heads = size_of(plan.unmixed.batch)
        by_head = ops.reshape(result, (heads, result.size // heads))
        is_finite = ops.apply("is_finite", by_head, dtype=BOOL)
        is_spoilt = ops.reduce(ops.convert(~is_finite, F32), "maximum", [1])
        again = ops.reshape(launch(plan.unmixed, wanted=is_spoilt)[0], by_head.shape)
        by_head = ops.select(ops.broadcast(is_spoilt, by_head.shape, [0]) > 0, again, by_head)
        result = ops.reshape(by_head, result.shape)

    def finished(output: Output) -> Value:
        value = result
        axes: Axes = output_axes
        if output.role is not Role.OUTPUT:
            copies = statistics[0] if output.role is Role.ROW_MAX else statistics[1]
            value, axes = ops.slice_axis(copies, 2, 0, 1), (plan.batch, plan.rows, ())
        elif output.is_undivided:
            value *= statistics[1]
        elif plan.fill is not None and output.skips_empty_rows:
            value = ops.select(arranged(is_empty, axes), 0, value)
        if not math.isclose(output.coefficient, 1, rel_tol=1e-6):
            value *= output.coefficient
        value = arranged(Labelled(value, axes), cut(output.array.axes))
        return ops.convert(value, output.array.value.dtype)

    return [*map(finished, plan.attention.outputs)]


def _attend(
    plan: DecodingPlan,
    query: Value,
    shown: Value,
    fills: Value,
    values: Values,
    wanted: Value | None = None,
) -> list[Value]:
    """The output, and perhaps each row's maximum and sum in the same shape.

    A sequence whose number in `wanted` is 0 is not read, and gives anything.
    """
    masked, sequences, rows = plan.masked(plan.batch), size_of(plan.batch), size_of(plan.rows)
    mask_strides = dict(zip(masked, row_major_strides([x.size for x in masked]), strict=True))
    strides = [*(x.strides for x in plan.caches), mask_strides]
    flags = [] if wanted is None else [wanted]
    sums = Type((sequences, plan.parts, plan.padded_rows, plan.widths[1]), F32)
    is_divided = plan.parts == 1 and not plan.attention.shares_statistics
    types = [sums] if is_divided else [sums, sums, Type(sums.shape[:3], F32)]
    masks = ops.convert(shown, F16)
    arrays, offsets = zip(
        *((values[x.array], x.emit_offset(values)) for x in plan.caches), strict=True
    )
    results = ops.call_kernel(
        DecodingKernel(
            batch=tuple((x.size, *(y.get(x, 0) for y in strides)) for x in plan.batch),
            rows=rows,
            heads=size_of(plan.heads),
            mask_rows=shown.shape[1],
            length=plan.key.size,
            positions=plan.positions,
            widths=plan.widths,
            pitches=plan.pitches,
            scale=plan.attention.logits.scale,
            cap=plan.attention.cap,
            empty_rows=None if plan.fill is None else "add" if plan.fill.keeps_scores else "select",
            parts=plan.parts,
            is_selective=wanted is not None,
        ),
        [query, *arrays, *offsets, masks, _spans(shown), fills, *flags],
        types,
    )
    results = [ops.slice_axis(x, 2, 0, rows) for x in results]
    joined = results if is_divided else _joined(*results)
    return [ops.reshape(x, (sequences, rows, plan.widths[1])) for x in joined]


def _spans(shown: Value) -> Value:
    """Each mask's span: the first position that any of its rows shows, and one past the last."""
    shown = ops.reduce(shown, "or", [1])
    length = shown.shape[1]
    positions = ops.iota(shown.shape, 1, F32 if length < 1 << 24 else I32)
    first = ops.reduce(ops.select(shown, positions, length), "minimum", [1])
    stop = ops.reduce(ops.select(shown, positions + 1, 0), "maximum", [1])
    columns = [ops.reshape(ops.convert(x, I32), (x.size, 1)) for x in (first, stop)]
    return ops.concatenate(columns, 1)


def _joined(sums: Value, peaks: Value, totals: Value) -> list[Value]:
    """Joins the parts along axis 1, each of which has subtracted its own maximum."""
    peak = ops.reduce(peaks, "maximum", [1])
    shares = ops.apply("exponential", peaks - ops.broadcast(peak, peaks.shape, (0, 2, 3)))
    totals = ops.broadcast(totals, sums.shape, range(3))
    mixed, total = (ops.reduce(x * shares, "add", [1]) for x in (sums, totals))
    return [mixed / total, peak, total]
