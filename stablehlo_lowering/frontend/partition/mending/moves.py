"""Padding and slicing along sharded axes. The other mends are built from these.

The partitioner is trusted with padding at the edges that leaves an element for every shard. It
miscounts the halos of interior padding, and of a stride that leaves some shards empty.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from jaxlib.mlir.dialects import stablehlo

from stablehlo_lowering.frontend.partition.mending.arrays import (
    Array,
    Shape,
    Site,
    constrained,
    replacing,
)
from stablehlo_lowering.frontend.partition.mending.shardings import Sharding
from stablehlo_lowering.ir.sizes import round_up


class Padding(NamedTuple):
    low: int = 0
    high: int = 0
    interior: int = 0

    def length(self, unpadded: int) -> int:
        return self.low + unpadded + (unpadded - 1) * self.interior + self.high


def mend_pad(site: Site) -> list[Array] | None:
    (x, fill), sharding = site.operands, site.results[0].sharding
    names = "edge_padding_low", "edge_padding_high", "interior_padding"
    paddings = list(map(Padding, *map(site.get, names)))
    if not any(any(p) and split for p, split in zip(paddings, sharding.splits, strict=True)):
        return None
    return [padded(x, fill, paddings, sharding)]


def padded(x: Array, fill: Array, paddings: Sequence[Padding], sharding: Sharding) -> Array:
    shape = list(map(Padding.length, paddings, x.shape))
    edges = list(paddings)
    for axis, (low, _, interior) in enumerate(paddings):
        if any(paddings[axis]) and (count := sharding.count(axis)) > 1:
            if interior:
                x = _spread(x.resharded(sharding), fill, axis, interior)
            edges[axis] = Padding(low, max(shape[axis], count) - low - x.shape[axis])
    return cut_to(_pad(x.own_copy(), fill, edges, sharding), shape)


def _pad(x: Array, fill: Array, paddings: Sequence[Padding], sharding: Sharding) -> Array:
    shape = list(map(Padding.length, paddings, x.shape))
    if not any(map(any, paddings)):
        return x.resharded(sharding)
    if any(p.low >= length or p.high >= length for p, length in zip(paddings, shape, strict=True)):
        return constrained(stablehlo.broadcast_in_dim(x.type_for(shape), fill.value, []), sharding)
    return constrained(stablehlo.pad(x.value, fill.value, *zip(*paddings, strict=True)), sharding)


def _spread(x: Array, fill: Array, axis: int, gap: int) -> Array:
    """Puts `gap` fills after each element, and perhaps more at the end, moving no data."""
    x = evened(x, fill, axis)
    return stretch(x.split(axis, x.shape[axis]), fill, axis + 1, 0, gap + 1).merged(axis)


def stretch(x: Array, fill: Array, axis: int, start: int, length: int) -> Array:
    """`length` elements from `start` on, with `fill` where they reach beyond the array."""
    padding = Padding(-start, start + length - x.shape[axis])
    if not any(padding):
        return x
    return padded(x, fill, replacing([Padding()] * len(x.shape), axis, padding), x.sharding)


def evened(x: Array, fill: Array, axis: int) -> Array:
    """Fills the axis up at its end, so that all shards are equally long."""
    return stretch(x, fill, axis, 0, round_up(x.shape[axis], x.sharding.count(axis)))


def with_halos(x: Array, fill: Array, axis: int, start: int, step: int, length: int) -> Array:
    """Gives each shard i the `length` elements from `start + i * step` on, along a new next axis.

    Each part of them is cut from a copy of the array that is shifted as little as possible.
    """
    count, parts, stop = x.sharding.count(axis), [], start + length
    while start < stop:
        end = min(stop, (start // step + 1) * step)
        shift = start if start < 0 else max(end - step, 0)
        blocks = stretch(x, fill, axis, shift, count * step).split(axis, count)
        parts.append(sliced(blocks, axis + 1, start - shift, end - shift))
        start = end
    return _concatenated(parts, axis + 1)


def mend_slice(site: Site) -> list[Array] | None:
    (x,), (result,) = site.operands, site.results
    starts, limits, strides = map(site.get, ("start_indices", "limit_indices", "strides"))
    ranges = list(map(range, starts, limits, strides))
    sparse = [
        axis
        for axis, taken in enumerate(ranges)
        if taken.step > 1 and len(taken) < max(x.sharding.count(axis), result.sharding.count(axis))
    ]
    if not sparse:
        return None
    for axis in sparse:  # There are fewer elements to take than shards, so each goes by itself.
        x = _concatenated([sliced(x, axis, i, i + 1) for i in ranges[axis]], axis)
        ranges[axis] = range(x.shape[axis])
    return [_slice(x, ranges, result.sharding)]


def sliced(x: Array, axis: int, start: int, stop: int) -> Array:
    return _slice(x, replacing(list(map(range, x.shape)), axis, range(start, stop)), x.sharding)


def cut_to(x: Array, shape: Shape) -> Array:
    return _slice(x, list(map(range, shape)), x.sharding)


def _slice(x: Array, ranges: Sequence[range], sharding: Sharding) -> Array:
    if list(map(len, ranges)) == x.shape:
        return x
    starts, limits, strides = zip(*((r.start, r.stop, r.step) for r in ranges), strict=True)
    return constrained(stablehlo.slice(x.value, starts, limits, strides), sharding)


def _concatenated(parts: Sequence[Array], axis: int) -> Array:
    """The result is whole along that axis."""
    sharding = parts[0].sharding.whole_along(axis)
    parts = [x.resharded(sharding) for x in parts]
    if len(parts) == 1:
        return parts[0]
    return constrained(stablehlo.concatenate([x.value for x in parts], axis), sharding)
