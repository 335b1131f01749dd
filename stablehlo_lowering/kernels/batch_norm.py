"""Batch-norm statistics: one device's sums, their combination, and its gradient."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Type, Value
from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.target import current_target
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile
from stablehlo_lowering.tiles.spans import Span, for_each_tile, span

_TILE_SIZE = 2048


def sums(op: Op) -> list[Value]:
    """(x, centre, mask if any) to each channel's sums of `x - centre` and of its square."""
    target = current_target()
    x = op.operands[0]
    *batch, outer, channels, inner = x.shape
    lanes = bucket(channels if inner == 1 else inner, 32, 256)
    tasks = math.prod(batch) * ceil_divide(channels, lanes if inner == 1 else _TILE_SIZE // lanes)
    least = ceil_divide(4 * _TILE_SIZE, inner * min(lanes, channels))
    share = target.share_of(outer, tasks, least)
    parts = ceil_divide(outer, share)
    results = ops.call_kernel(
        _Sums(math.prod(batch), outer, channels, inner, lanes, share),
        op.operands,
        [Type((*batch, parts, channels), dtypes.F32)] * 2,
    )
    return [ops.reduce(x, "add", [len(batch)]) for x in results]


def gather_stats(op: Op) -> Sequence[Value]:
    return _from_moments("batch_norm_gather_stats", _statistics, op)


def gather_stats_backward(op: Op) -> Sequence[Value]:
    return _from_moments("batch_norm_gather_stats_backward", _gradients, op)


def _from_moments(name: str, finish: Callable[..., list[Tile]], op: Op) -> Sequence[Value]:
    *batch, devices, channels = op.operands[0].shape
    return ops.call_kernel(
        _Combination(name, finish, len(op.operands), math.prod(batch), devices, channels),
        op.operands,
        op.types,
    )


@dataclass(frozen=True)
class _Sums:
    """Sums a [batch, outer, channels, inner] array over `inner` and over each `share` of `outer`.

    A tile has an axis of channels and an axis of values. Its `lanes` run along whichever is
    contiguous, and it is reduced only once, after accumulating lane by lane.
    """

    name: ClassVar[str] = "batch_norm_sums"
    batch: int
    outer: int
    channels: int
    inner: int
    lanes: int
    share: int

    def write(self, k: KernelBuilder, x: Buffer, centre: Buffer, *buffers: Buffer) -> None:
        *masks, totals, squares = buffers
        tile = (max(min(_TILE_SIZE, k.target.buffer_bytes // 96) // self.lanes, 8), self.lanes)
        value_axis = int(self.inner > 1)
        channel_axis, run_length = 1 - value_axis, tile[value_axis]
        parts = ceil_divide(self.outer, self.share)
        outer, channels, inner = map(k.size, (self.outer, self.channels, self.inner))

        def run(b: Span, rows: Span, c: Span) -> None:
            own = centre.load(
                b.start * channels + c.start, (tile[channel_axis],), extent=(c.length,)
            )
            middle = own.broadcast(tile, [channel_axis])
            lane = k.iota(run_length)

            def add(row: Tile, column: Tile | int, count: Tile, *sums: Tile) -> list[Tile]:
                """Takes in `count` values of each channel, from this place on."""
                row += b.start * outer
                offset = (row * channels + c.start) * inner + column
                extent = (c.length, count) if value_axis else (count, c.length)
                values = x.load(offset, tile, (inner if value_axis else channels, 1), extent)
                counts = lane < count.to("i32")
                for mask in masks:
                    counts &= mask.load(row * inner + column, lane.shape, extent=(count,)).to("i1")
                counts = counts.to("f32").broadcast(tile, [value_axis]).ne(0)
                deviations = counts.select(values.to("f32") - middle, 0)
                return [sums[0] + deviations, sums[1] + deviations * deviations]

            def add_rows(row: Tile, *sums: Tile) -> list[Tile]:
                return add(row, 0, span(row, stop, run_length).length, *sums)

            def add_row(row: Tile, *sums: Tile) -> list[Tile]:
                def add_columns(column: Tile, *sums: Tile) -> list[Tile]:
                    return add(row, *span(column, inner, run_length), *sums)

                return k.loop(0, inner, add_columns, sums, run_length)

            stop, zeros = rows.start + rows.length, [k.constant(0, "f32").splat(tile)] * 2
            body, step = (add_row, 1) if value_axis else (add_rows, run_length)
            sums = k.loop(rows.start, stop, body, zeros, step)
            part = b.start * k.size(parts) + rows.start // k.size(self.share)
            for result, total in zip((totals, squares), sums, strict=True):
                offset = part * channels + c.start
                result.store(total.reduce("add", value_axis), offset, extent=(c.length,))

        shape = (self.batch, self.outer, self.channels)
        for_each_tile(k, shape, (1, self.share, tile[channel_axis]), run)


def _statistics(
    moments: _Moments, old_mean: Tile, old_var: Tile, momentum: Tile, eps: Tile
) -> list[Tile]:
    variance = (moments.variance < 0).select(0, moments.variance)

    def blend(old: Tile, new: Tile) -> Tile:
        return moments.is_empty.select(old, old * (1 - momentum) + new * momentum)

    invstd = 1 / (variance + eps).sqrt()
    return [moments.mean, invstd, blend(old_mean, moments.mean), blend(old_var, variance)]


def _gradients(moments: _Moments, d_mean: Tile, d_variance: Tile) -> list[Tile]:
    d_variance = (moments.variance < 0).select(0, d_variance)
    return [x / moments.divisor for x in (d_mean - moments.mean * d_variance * 2, d_variance)]


class _Moments:
    def __init__(self, total: Tile, squares: Tile, count: Tile) -> None:
        self.is_empty = count.eq(0)
        self.divisor = self.is_empty.select(math.inf, count)
        self.mean = total / self.divisor
        self.variance = squares / self.divisor - self.mean * self.mean


@dataclass(frozen=True)
class _Combination:
    """Runs `finish(moments, *rest)` on tiles of channels.

    The `arity` operands are each device's sums, sums of squares and counts, two values for each
    channel, and then any scalars.
    """

    name: str
    finish: Callable[..., list[Tile]]
    arity: int
    batch: int
    devices: int
    channels: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        (totals, squares, counts), results = buffers[:3], buffers[self.arity :]
        per_channel, scalars = buffers[3:5], buffers[5 : self.arity]
        tile, width, rows = (256,), k.size(self.channels), k.size(self.devices)

        def run(b: Span, c: Span) -> None:
            def load(buffer: Buffer, row: Tile) -> Tile:
                return buffer.load(row * width + c.start, tile, extent=(c.length,))

            def add(row: Tile, total: Tile, square: Tile, count: Tile) -> list[Tile]:
                return [
                    total + load(totals, row),
                    square + load(squares, row),
                    count + counts.read(row),
                ]

            zero, first = k.constant(0, "f32"), b.start * rows
            sums = k.loop(first, first + rows, add, [zero.splat(tile), zero.splat(tile), zero])
            rest = [load(x, b.start) for x in per_channel] + [x.read(b.start) for x in scalars]
            for result, x in zip(results, self.finish(_Moments(*sums), *rest), strict=True):
                result.store(x, b.start * width + c.start, extent=(c.length,))

        for_each_tile(k, (self.batch, self.channels), (1, *tile), run)
