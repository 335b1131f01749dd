"""Takes lookups of single elements and narrow rows out of fusion, where a shuffle is faster.

A fused kernel shuffles only within short rows. Otherwise it waits on memory for each index.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import I32
from stablehlo_lowering.ir.graph import Op, Type, Value
from stablehlo_lowering.ir.sizes import bucket, ceil_divide, round_coarsely
from stablehlo_lowering.ir.words import as_words, from_words
from stablehlo_lowering.kernels.ways import launch, passes
from stablehlo_lowering.target import Target, current_target
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile

_MIN_SHARE = 256
_WIDEST_ROW = 32  # Longer ones are worth a DMA each.
_SHORT_ROW = 4096  # A fused kernel's tile holds such a row.


class _Tables(NamedTuple):
    """A lookup as `groups` separate ones, each with `picks` from a flat table of `size`.

    The groups lie along the axes that are walked from end to end. Both orders put those first.
    """

    groups: int
    size: int
    picks: int
    share: int  # Of the elements, for one task.
    stacked: int  # How many such axes there are.
    table_order: list[int]
    result_order: list[int]


def lower(op: Op) -> Value | None:
    target = current_target()
    x, run = op.operands[0], _contiguous_run(op)
    if run > _WIDEST_ROW or ops.splat_value(x) is not None or x.size > dtypes.highest(I32):
        return None
    tables = _as_tables(op, target)
    if run == op.result.size or _is_within_short_rows(op, tables, run):
        return None
    # A fused kernel would wait for each run. Ours also needs a launch to work out the places.
    waiting = op.result.size / run * target.chip.latency_seconds / target.vector_cores
    if waiting < 2 * target.chip.launch_seconds:
        return None
    order, shape = tables.result_order, op.result.shape
    places = ops.transpose(_places(op, tables), order)
    design = _Elements(tables.groups, tables.size, tables.picks, tables.share)
    words = as_words(ops.transpose(x, tables.table_order))
    ways = [launch(design, [word, places], [Type(places.shape, word.dtype)]) for word in words]
    transposed = [
        y for y, axes in ((x, tables.table_order), (places, order)) if axes != sorted(axes)
    ]
    if sum(way.seconds for way in ways) + passes(places, *transposed) > waiting:
        return None
    found = [way.results[0] for way in ways]
    return ops.transpose(from_words(found, x.dtype), [order.index(a) for a in range(len(shape))])


def _as_tables(op: Op, target: Target) -> _Tables:
    x, shape, indexed = op.operands[0], op.result.shape, dict(op["indexed"])
    stacked = {
        axis: step[0]
        for axis, step in enumerate(op["steps"])
        if step and step[0] not in indexed and shape[axis] == x.shape[step[0]]
    }
    groups = math.prod(shape[axis] for axis in stacked)
    count = op.result.size // groups
    share = max(ceil_divide(count, max(target.vector_cores // groups, 1)), _MIN_SHARE)
    return _Tables(
        groups,
        x.size // groups,
        count,
        min(share, count),
        len(stacked),
        [*stacked.values(), *(a for a in range(x.rank) if a not in stacked.values())],
        [*stacked, *(a for a in range(len(shape)) if a not in stacked)],
    )


def _places(op: Op, tables: _Tables) -> Value:
    """For each element of the result, its place in its own table."""
    (x, *indices), shape = op.operands, op.result.shape
    inner = tables.table_order[tables.stacked :]
    strides = {a: math.prod(x.shape[b] for b in inner if b > a) for a in inner}
    places = ops.full(shape, 0, I32)
    for (axis, limit), index in zip(op["indexed"], indices, strict=True):
        wide = ops.convert(index, I32) if index.dtype.itemsize < 4 else index
        if wide.dtype == I32 and limit == tables.size - 1 and len(indices) == 1:
            return wide  # The kernel clamps it.
        places += ops.convert(wide.maximum(0).minimum(limit), I32) * strides[axis]
    for axis in tables.result_order[tables.stacked :]:
        if step := op["steps"][axis]:
            places += ops.iota(shape, axis) * (step[1] * strides[step[0]])
    return places


def _is_within_short_rows(op: Op, tables: _Tables, run: int) -> bool:
    """Whether it picks elements, or short runs such as pixels, from rows that fit a tile."""
    x, ((axis, _), *others) = op.operands[0], op["indexed"]
    row = math.prod(x.shape[axis:])
    is_within_row = not others and row == run * x.shape[axis] and (run == 1 or axis > 0)
    return is_within_row and row <= min(_SHORT_ROW, 4 * tables.picks * run) and x.dtype.itemsize < 8


def _varying_axes(index: Value) -> set[int]:
    view = index.made_by("view")
    return {a for a, n in enumerate(index.shape) if n > 1 and (not view or view["steps"][a])}


def _contiguous_run(op: Op) -> int:
    """How many neighbouring elements of the operand one index fetches, at a regular stride."""
    (x, *indices), run = op.operands, 1
    varying = set().union(*map(_varying_axes, indices))
    if not varying:
        return op.result.size
    walked = {s[0]: op.result.shape[a] for a, s in enumerate(op["steps"]) if s and a not in varying}
    for axis in reversed(range(x.rank)):
        if axis not in walked and x.shape[axis] > 1:
            break
        run *= walked.get(axis, 1)
    return run


@dataclass(frozen=True)
class _Elements:
    """`result[g, i] = table[g, indices[g, i]]`, for 32-bit elements. Indices are clamped.

    A task takes a `share` of one group's `picks`.
    """

    name: ClassVar[str] = "gather_elements"
    groups: int
    size: int
    picks: int
    share: int

    def write(self, k: KernelBuilder, table: Buffer, indices: Buffer, result: Buffer) -> None:
        lanes = bucket(self.share, 64, k.target.buffer_bytes // 96)
        room = k.target.buffer_bytes * 7 // 40 // 256 * 256 or 256
        slabs = ceil_divide(self.size, room)
        slab_lanes = min(round_coarsely(ceil_divide(self.size, slabs), 256), room)
        pieces = ceil_divide(self.picks, self.share)
        size, count, share, piece_count = map(k.size, (self.size, self.picks, self.share, pieces))
        step = k.size(ceil_divide(self.share, ceil_divide(self.share, lanes)))

        def run(task: Tile) -> None:
            group, left = task // piece_count, task % piece_count * share
            stop = group * count + (left + share).minimum(count)

            def visit_slab(start: Tile, *, is_first: bool = False) -> None:
                length = (size - start).minimum(slab_lanes)
                slab = table.load(group * size + start, (slab_lanes,), extent=[length])

                def gather(first: Tile) -> None:
                    extent = [(stop - first).minimum(step)]
                    places = indices.load(first, (lanes,), extent=extent)
                    raised = places.maximum(start.to("i32"))
                    local = raised if is_first else raised - start.to("i32")
                    # What lies past this slab is put right by a later one.
                    found = slab.shuffle(local.minimum(length.to("i32") - 1))
                    if not is_first:
                        earlier = result.load(first, (lanes,), extent=extent)
                        found = raised.eq(places).select(found, earlier)
                    result.store(found, first, extent=extent)

                k.loop(group * count + left, stop, gather, step=step)

            visit_slab(k.constant(0, "index"), is_first=True)
            if slabs > 1:
                k.loop(slab_lanes, size, visit_slab, step=slab_lanes)

        k.spread(self.groups * pieces, run)
