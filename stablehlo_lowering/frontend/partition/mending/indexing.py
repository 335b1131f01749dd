"""Gathers, scatters and dynamic updates."""

from __future__ import annotations

import math

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from stablehlo_lowering.frontend.importer import element_type
from stablehlo_lowering.frontend.partition.mending.arrays import Array, Site
from stablehlo_lowering.frontend.partition.mending.moves import stretch
from stablehlo_lowering.ir.sizes import round_up


def mend_dynamic_update(site: Site) -> list[Array] | None:
    """Along a sharded axis, the partitioner drops or moves an update that it should clamp."""
    (x, update, *starts), (result,) = site.operands, site.results
    clamped = [
        _clamped(start, length - size) if split and size < length else start
        for start, length, size, split in zip(
            starts, x.shape, update.shape, result.sharding.splits, strict=True
        )
    ]
    if all(new is old for new, old in zip(clamped, starts, strict=True)):
        return None
    return site.again([x, update, *clamped], result.shape, result.sharding)


def _clamped(start: Array, last: int) -> Array:
    """A constant stays one, since an update that is known to fit one shard moves no data."""
    if (number := start.literal()) is not None:
        return start if 0 <= number <= last else start.scalar(min(max(number, 0), last))
    last = min(last, np.iinfo(element_type(start.element_type)).max)
    low, high = start.scalar(0), start.scalar(last)
    return Array(stablehlo.clamp(low.value, start.value, high.value), start.sharding)


def mend_gather(site: Site) -> list[Array] | None:
    (x, given), (result,) = site.operands, site.results
    indices = _plain_indices(given, site.get("dimension_numbers")["index_vector_dim"])
    return None if indices is given else site.again([x, indices], result.shape, result.sharding)


def _plain_indices(indices: Array, coordinates: int) -> Array:
    """Puts all coordinates of an index on one device, in a type that holds any shard's offset."""
    if ir.IntegerType(indices.element_type).width < 32:
        indices = indices.converted(ir.IntegerType.get_signless(32))
    return indices.resharded(indices.sharding.whole_along(coordinates))


def mend_scatter(site: Site) -> list[Array] | None:
    """The partitioner applies the padding of uneven shards as updates."""
    numbers, arity = site.get("scatter_dimension_numbers"), len(site.results)
    xs, given, updates = site.operands[:arity], site.operands[arity], site.operands[arity + 1 :]
    indices = _plain_indices(given, numbers["index_vector_dim"])
    index_axes = [i for i in range(len(indices.shape)) if i != numbers["index_vector_dim"]]
    update_axes = [
        i for i in range(len(updates[0].shape)) if i not in numbers["update_window_dims"]
    ]

    promises = {}
    for axis, update_axis in zip(index_axes, update_axes, strict=True):
        counts = indices.sharding.count(axis), *(x.sharding.count(update_axis) for x in updates)
        even = round_up(indices.shape[axis], math.lcm(*counts))
        if axis in numbers["scatter_indices_batching_dims"]:
            # Padding here meets only padding. But the partitioner gathers uneven indices to fill
            # them up, and aborts unless they are int32.
            if indices.shape[axis] % indices.sharding.count(axis):
                indices = indices.resharded(indices.sharding.whole_along(axis))
        elif even > indices.shape[axis]:
            # An update beyond the array is dropped.
            indices = stretch(indices, indices.scalar(max(xs[0].shape)), axis, 0, even)
            updates = [stretch(x, x.scalar(0), update_axis, 0, even) for x in updates]
            promises = dict.fromkeys(
                ("indices_are_sorted", "unique_indices"), ir.BoolAttr.get(False)
            )
    if indices is given:
        return None
    return site.again([*xs, indices, *updates], xs[0].shape, site.results[0].sharding, **promises)
