"""The ways to combine updates into the rows that their slots name, and which is the fastest."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np

from stablehlo_lowering.cost.arithmetic import ONE_CALL
from stablehlo_lowering.cost.machine import lane_seconds
from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Graph, Type, Value, constant
from stablehlo_lowering.ir.long_products import is_product
from stablehlo_lowering.ir.sizes import ceil_divide, round_up
from stablehlo_lowering.kernels.scatter.rows import RowsKernel
from stablehlo_lowering.kernels.scatter.slabs import SlabsKernel
from stablehlo_lowering.kernels.ways import Way, fastest, launch, passes
from stablehlo_lowering.target import current_target

_MAX_SLAB_ROW, _MAX_STREAMED_ROW = 8192, 1024  # Bytes.
_MIN_COLLISIONS = 4  # Updates for each row, below which they are always applied in order.
_MASKING_CALLS = 3  # A masked reduction compares, selects and combines.


def scatter_rows(
    targets: Sequence[Value], slots: Value, updates: Sequence[Value], body: Graph
) -> Way:
    """Targets are [groups, rows, pitch], and their updates [groups, count, width].

    Slots are [groups, count]. Each is -1, or a row of its group, counted through all groups.
    """
    (groups, rows, pitch), (_, count, width) = targets[0].shape, updates[0].shape
    target, kind = current_target(), ops.reduction_kind(body)
    by_dma = RowsKernel(body, pitch, slots.size, width)
    ways = [launch(by_dma, [*targets, slots, *updates], *_in_place(targets))]
    lanes = round_up(width, 8) if pitch > 1 else 1
    row_bytes = lanes * sum(max(x.dtype.itemsize, 4) for x in targets)
    if row_bytes > _MAX_SLAB_ROW:
        return ways[0]
    # One core takes all the updates of a popular row, which the model cannot foresee. Each costs
    # many times more by DMA than in a slab, so that way must win by far.
    ways[0] = ways[0]._replace(seconds=2 * ways[0].seconds)

    room, cores = target.buffer_bytes * 9 // 16 // row_bytes, target.vector_cores
    fewest_slabs, choices = ceil_divide(groups * rows, room), {1}
    # A share of a product may overflow where the whole, in order, does not.
    if kind and not is_product(body) and count >= _MIN_COLLISIONS * rows and width == pitch:
        most = max(cores // fewest_slabs, 1)
        choices |= {max(most // share, 1) for share in (1, 2, 4, 12)}
        # If slabs outnumber the cores, a few copies may fill the last round of them.
        choices.add(min(range(1, 9), key=lambda n: ceil_divide(fewest_slabs * n, cores) / n))
        if pitch == 1:
            ways.append(_by_reduction(kind, targets[0], slots, updates[0]))

    supplies: list[Literal["chunks", "rows"]] = ["chunks"] * (row_bytes <= _MAX_STREAMED_ROW)
    supplies += ["rows"] * (pitch > 1)
    for copies in sorted(choices):
        # As many slabs as fill whole rounds of the cores.
        slabs = round_up(fewest_slabs * copies, cores) // copies
        slab = ceil_divide(groups * rows, slabs)
        if slab < rows:
            slab = min(ceil_divide(rows, max(slabs // groups, 1)), room)
        ways += (_by_slabs(targets, slots, updates, body, (slab, copies), x) for x in supplies)
    return fastest(*ways)


def _in_place(targets: Sequence[Value]) -> tuple[list[Type], dict[int, int]]:
    return [x.type for x in targets], {n: n for n in range(len(targets))}


def _by_reduction(kind: str, target: Value, slots: Value, updates: Value) -> Way:
    """Each of a few elements reduces the updates that are meant for it."""
    groups, count = slots.shape
    shape = (groups, target.shape[1], count)
    slots = ops.broadcast(slots - ops.iota(slots.shape, 0, slots.dtype) * shape[1], shape, (0, 2))
    values = ops.broadcast(ops.reshape(updates, (groups, count)), shape, (0, 2))
    is_meant = slots.eq(ops.iota(shape, 1, slots.dtype))
    meant = ops.select(is_meant, values, dtypes.identity(kind, target.dtype))
    total = ops.reduce(ops.convert(meant, dtypes.total_type(target.dtype)), kind, [2])
    seconds = passes(target) + meant.size * _MASKING_CALLS * lane_seconds(
        current_target(), ONE_CALL
    )
    return Way(seconds, [_with_total(target, kind, ops.reshape(total, target.shape))])


def _with_total(target: Value, kind: str, total: Value) -> Value:
    """Rounds once. A target of -0 that nothing is added to stays as it is."""
    old = ops.convert(target, total.dtype)
    new = ops.apply(kind, old, total)
    if kind == "add" and dtypes.is_float(total.dtype) and ops.splat_value(target) is None:
        new = ops.select(total.eq(0), old, new)
    return ops.convert(new, target.dtype)


def _by_slabs(
    targets: Sequence[Value],
    slots: Value,
    updates: Sequence[Value],
    body: Graph,
    cut: tuple[int, int],
    supply: Literal["chunks", "rows"],
) -> Way:
    """Where updates far outnumber the rows, as in a histogram, cores divide the updates too. Each
    reduces into a copy of its own, and the copies are reduced in a fixed order.
    """
    (slab, copies), first, (_, count, width) = cut, targets[0], updates[0].shape
    groups, rows, pitch = first.shape
    kind, total = ops.reduction_kind(body), dtypes.total_type(first.dtype)
    (types, in_place), blanks, uniform = _in_place(targets), _numbers(targets), _numbers(updates)
    if kind and copies > 1:
        types = [Type((copies, *first.shape), total)]
        blanks = [ops.full((1,), dtypes.identity(kind, first.dtype), total)]
    design = SlabsKernel(
        body,
        count,
        groups,
        rows,
        pitch,
        width,
        slab,
        copies,
        bool(blanks),
        "uniform" if uniform else supply,
    )
    operands = [*(blanks or targets), slots, *(uniform or updates)]
    seconds, results = launch(design, operands, types, None if blanks else in_place)
    if kind and copies > 1:
        joined = _with_total(first, kind, ops.reduce(results[0], kind, [0]))
        return Way(seconds + passes(results[0]), [joined])
    return Way(seconds, results)


def _numbers(arrays: Sequence[Value]) -> list[Value] | None:
    """An array of one element for each of these, if they only repeat a constant."""
    values = [ops.splat_value(x) for x in arrays]
    return None if any(x is None for x in values) else [constant(np.array([x])) for x in values]
