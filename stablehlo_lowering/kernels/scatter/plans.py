"""The ways to combine updates into the rows that their slots name, and which is the fastest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import Effort
from stablehlo_lowering.ir.graph import Graph, Type, Value, constant
from stablehlo_lowering.ir.long_products import is_product
from stablehlo_lowering.ir.sizes import ceil_divide, round_up
from stablehlo_lowering.kernels import rough_cycles as rough
from stablehlo_lowering.kernels.rough_cycles import float64_operations
from stablehlo_lowering.kernels.scatter.rows import RowsKernel
from stablehlo_lowering.kernels.scatter.slabs import SlabsKernel
from stablehlo_lowering.target import Target

_CHUNK = 2048  # Slots that a kernel searches at once.
_MAX_SLAB_ROW, _MAX_STREAMED_ROW = 8192, 1024  # Bytes.
_MIN_COLLISIONS = 4  # Updates for each row, below which they are always applied in order.
_STEPS_TO_ADDRESS = 4  # Scalar operations that find a target, read it and write it back.
_SEARCH_CALLS = 7


class Rows(NamedTuple):
    """Targets are [groups, group_size, pitch], and their updates [groups, updates, width].

    Slots are [groups, updates]. Each is -1, or a row of its group, counted through all groups.
    """

    groups: int
    group_size: int
    updates: int
    pitch: int
    width: int


class ScatterPlan(NamedTuple):
    """`run(targets, slots, updates)` gives the results, and takes a core roughly `cycles`."""

    cycles: float
    rows: Rows
    run: Callable[[Sequence[Value], Value, Sequence[Value]], Sequence[Value]]


def plan_scatter(rows: Rows, body: Graph, target: Target) -> ScatterPlan:
    return min(_plans(rows, body, target), key=lambda plan: plan.cycles)


def _plans(rows: Rows, body: Graph, target: Target) -> Iterator[ScatterPlan]:
    updates, kind = rows.groups * rows.updates, ops.reduction_kind(body)
    share = updates / target.vector_cores
    lanes = round_up(rows.width, 8) if rows.pitch > 1 else 1
    row_bytes = lanes * sum(max(x.dtype.itemsize, 4) for x in body.results)
    cycles = updates * rough.SEARCH + 3 * share * (rough.WAIT + row_bytes * rough.BYTE)
    yield ScatterPlan(cycles, rows, partial(_by_dma, rows, body))

    if row_bytes > _MAX_SLAB_ROW:
        return
    is_crowded = rows.updates >= _MIN_COLLISIONS * rows.group_size
    # A share of a product may overflow where the whole, in order, does not.
    may_reorder = kind and not is_product(body) and is_crowded and rows.width == rows.pitch
    if kind and may_reorder and rows.pitch == 1:
        cycles = share * rows.group_size * rough.MASKED_REDUCTION
        yield ScatterPlan(cycles, rows, partial(_by_reduction, kind))
    for copies in range(1, target.vector_cores + 1 if may_reorder else 2):
        cycles, layout = _lay_out(rows, row_bytes, copies, target)
        yield ScatterPlan(cycles, rows, partial(_by_slabs, layout, body))


def _lay_out(rows: Rows, row_bytes: int, copies: int, target: Target) -> tuple[float, _Slabs]:
    """As many slabs as fill whole rounds of the cores, and their cycles."""
    cores, total = target.vector_cores, rows.groups * rows.group_size
    room = target.buffer_bytes * 9 // 16 // row_bytes
    slabs = round_up(ceil_divide(total, room) * copies, cores) // copies
    slab = ceil_divide(total, slabs)
    if slab < rows.group_size:
        slab = min(ceil_divide(rows.group_size, max(slabs // rows.groups, 1)), room)
    layout = _Slabs(rows, slab, copies, is_streamed=True)

    # These are for each update that a task sees, of which it owns one in so many parts.
    load = row_bytes * rough.BYTE
    apply = rough.CALL + row_bytes / 128 if rows.pitch > 1 else rough.SCALAR_UPDATE
    each, fetched = max(load, apply / layout.parts), (rough.WAIT + load + apply) / layout.parts
    if rows.pitch > 1 and (fetched < each or row_bytes > _MAX_STREAMED_ROW):
        each, layout = fetched, layout._replace(is_streamed=False)
    task = layout.seen * (each + rough.SEARCH * (layout.parts > 1)) + 2 * slab * load
    joining = rough.LAUNCH + 4 * copies * total * load / cores if copies > 1 else 0
    return ceil_divide(layout.tasks, cores) * task + joining, layout


class _Slabs(NamedTuple):
    rows: Rows
    slab: int
    copies: int
    is_streamed: bool  # Whether tasks load all the updates that they see, or only their own.

    @property
    def batch(self) -> int:
        return max(self.slab // self.rows.group_size, 1)

    @property
    def parts(self) -> int:
        return ceil_divide(self.rows.group_size, self.slab)

    @property
    def tasks(self) -> int:
        return ceil_divide(self.rows.groups, self.batch) * self.parts * self.copies

    @property
    def seen(self) -> int:
        """The updates that one task looks at."""
        return ceil_divide(self.batch * self.rows.updates, self.copies)


def _by_dma(
    rows: Rows, body: Graph, targets: Sequence[Value], slots: Value, updates: Sequence[Value]
) -> Sequence[Value]:
    count, owners = slots.size, ceil_divide(slots.size, 4)
    effort = Effort(
        tasks=owners,
        lane_operations=len(body.ops) * count * rows.width,
        vector_calls=len(body.ops) * count,
        calls_in_each_core=ceil_divide(count, _CHUNK) * 40,
        scalar_operations=(12 + float64_operations(body) * rows.width) * count,
        waits=2 * count,
        bytes=slots.bytes + 3 * sum(x.bytes for x in updates),
    )
    return ops.call_kernel(
        RowsKernel(body=body, pitch=rows.pitch, count=count, width=rows.width),
        [*targets, slots, *updates],
        [x.type for x in targets],
        effort,
        in_place={i: i for i in range(len(targets))},
    )


def _by_reduction(
    kind: str, targets: Sequence[Value], slots: Value, updates: Sequence[Value]
) -> Sequence[Value]:
    """Each of a few elements reduces the updates that are meant for it."""
    (target,), (groups, count) = targets, slots.shape
    shape = (groups, target.shape[1], count)
    slots = ops.broadcast(slots - ops.iota(slots.shape, 0, slots.dtype) * shape[1], shape, (0, 2))
    values = ops.broadcast(ops.reshape(updates[0], (groups, count)), shape, (0, 2))
    is_meant = slots.eq(ops.iota(shape, 1, slots.dtype))
    meant = ops.select(is_meant, values, dtypes.identity(kind, target.dtype))
    total = ops.reduce(ops.convert(meant, dtypes.total_type(target.dtype)), kind, [2])
    return [_with_total(target, kind, ops.reshape(total, target.shape))]


def _with_total(target: Value, kind: str, total: Value) -> Value:
    """Rounds once. A target of -0 that nothing is added to stays as it is."""
    old = ops.convert(target, total.dtype)
    new = ops.apply(kind, old, total)
    if kind == "add" and dtypes.is_float(total.dtype) and ops.splat_value(target) is None:
        new = ops.select(total.eq(0), old, new)
    return ops.convert(new, target.dtype)


def _by_slabs(
    layout: _Slabs, body: Graph, targets: Sequence[Value], slots: Value, updates: Sequence[Value]
) -> Sequence[Value]:
    """Where updates far outnumber the rows, as in a histogram, cores divide the updates too. Each
    reduces into a copy of its own, and the copies are reduced in a fixed order.
    """
    (rows, slab, copies, is_streamed), first = layout, targets[0]
    kind, total = ops.reduction_kind(body), dtypes.total_type(first.dtype)
    types, blanks, uniform = [x.type for x in targets], _numbers(targets), _numbers(updates)
    if kind and copies > 1:
        types = [Type((copies, *first.shape), total)]
        blanks = [ops.full((1,), dtypes.identity(kind, first.dtype), total)]
    results = ops.call_kernel(
        SlabsKernel(
            body=body,
            **rows._asdict(),
            slab=slab,
            copies=copies,
            is_blank=bool(blanks),
            supply="uniform" if uniform else "chunks" if is_streamed else "rows",
        ),
        [*(blanks or targets), slots, *(uniform or updates)],
        types,
        _slab_effort(layout, body, targets, slots, uniform or updates),
        in_place=None if blanks else {i: i for i in range(len(targets))},
    )
    if kind and copies > 1:
        return [_with_total(first, kind, ops.reduce(results[0], kind, [0]))]
    return results


def _numbers(arrays: Sequence[Value]) -> list[Value] | None:
    """An array of one element for each of these, if they only repeat a constant."""
    values = [ops.splat_value(x) for x in arrays]
    return None if any(x is None for x in values) else [constant(np.array([x])) for x in values]


def _slab_effort(
    layout: _Slabs, body: Graph, targets: Sequence[Value], slots: Value, updates: Sequence[Value]
) -> Effort:
    rows, seen = layout.rows, layout.tasks * layout.seen
    is_scalar, is_cut = rows.pitch == 1, layout.parts > 1
    chunk = min(_CHUNK, 8192 // rows.width) if layout.is_streamed else _CHUNK
    chunks = layout.tasks * ceil_divide(layout.seen, chunk)
    calls = 0 if is_scalar else len(body.ops) + (ops.reduction_kind(body) is None)
    # Scalar operations for each update. One number that stands for all of them is read only once.
    update_reads = len(updates) if updates[0].size > 1 else 0
    steps = _STEPS_TO_ADDRESS + len(body.ops) + update_reads + (1 if is_cut else 0)
    moved = layout.parts * slots.bytes + max(layout.copies, 2) * sum(x.bytes for x in targets)
    # Streamed rows arrive while earlier ones are applied, and take about as long.
    moved += sum(x.bytes for x in updates) * (layout.parts if is_scalar else 1)
    return Effort(
        layout.tasks,
        lane_operations=4 * seen + calls * slots.size * rows.width,
        vector_calls=_SEARCH_CALLS * chunks + calls * slots.size,
        scalar_operations=(steps * is_scalar + float64_operations(body) * rows.width) * slots.size,
        waits=chunks + slots.size * (not layout.is_streamed),
        compressed_lanes=seen * is_cut,
        bytes=moved,
    )
