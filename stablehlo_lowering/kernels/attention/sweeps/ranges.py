"""Works out on the device which tiles of scores a mask hides wholly, and which it leaves alone.

Each part of a mask gives every query a run of keys. Unless the runs are solid and meet, the query
may have no key at all. JAX then weighs all keys alike, so such a query visits them all.
"""

from __future__ import annotations

import functools
import operator
from typing import NamedTuple

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import F32, I32
from stablehlo_lowering.ir.graph import Value, full
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.kernels.attention.axes import Axes, Label, Labelled, arranged, size_of
from stablehlo_lowering.kernels.attention.logits import Logits
from stablehlo_lowering.kernels.attention.regions import Region
from stablehlo_lowering.kernels.attention.substitution import Values


class _Run(NamedTuple):
    """Places from `first` to before `stop`, in f32, which the vector unit compares fastest."""

    first: Value
    stop: Value


def arrays_of(logits: Logits) -> list[Labelled]:
    """The arrays that `emit_ranges` reads."""
    arrays = [x.array for x in logits.mask.conditions]
    return [*arrays, logits.bias] if logits.bias is not None and logits.has_finite_fill else arrays


def outer_labels(logits: Logits, region: Region) -> tuple[Label, ...]:
    """The labels along which the ranges vary, beside the queries and the keys."""
    labels = {label for x in arrays_of(logits) for label in x.labels} - {region.query, region.key}
    return tuple(x for x in region.scores.labels if x in labels)


def emit_ranges(
    logits: Logits,
    region: Region,
    values: Values,
    kept: Label,
    rows: int,
    skips: bool,
) -> Value:
    """A sweep's ranges, as [outer, tiles, 4]. Unless it `skips`, it visits everything."""
    query, key = region.query, region.key
    needed, unmasked = _runs(logits, region, values)
    if not skips:
        needed = _Run(*(full(needed.first.shape, x, F32) for x in (0, key.size)))
    if kept == query:
        ends = zip((*needed, *unmasked), ("minimum", "maximum", "maximum", "minimum"), strict=True)
        columns = [ops.reduce(_in_tiles(x, rows), kind, [2]) for x, kind in ends]
    else:
        shape = (needed.first.shape[0], ceil_divide(key.size, rows), query.size)
        starts = (ops.iota(shape, 1, F32) * rows).minimum(key.size - rows)
        first, stop, plain_first, plain_stop = (
            ops.broadcast(x, shape, (0, 2)) for x in (*needed, *unmasked)
        )
        touches, _ = _hull((first < starts + rows) & (stop > starts))
        covers = _solid(*_hull((plain_first <= starts) & (plain_stop >= starts + rows)))
        columns = [*touches, *covers]
    return ops.concatenate([ops.reshape(ops.convert(x, I32), (*x.shape, 1)) for x in columns], 2)


def _runs(logits: Logits, region: Region, values: Values) -> tuple[_Run, _Run]:
    """The keys that count for each query, and some that are all shown, as [outer, queries]."""
    query, key, mask = region.query, region.key, logits.mask
    axes = outer_labels(logits, region), (query,)

    def by_rows(x: Labelled) -> tuple[Value, Axes]:
        own = tuple((label,) for label in x.labels if label != key)
        return values.arranged(x, (*own, (key,))), own

    positions = ops.iota([*map(size_of, axes)], 1, F32)
    first = (positions + max(mask.lowest, -query.size)).maximum(0)
    stop = (positions + min(mask.highest + 1, key.size)).minimum(key.size)
    flags: list[Value] = []
    for condition in mask.conditions:
        elements, own = by_rows(condition.array)
        run, is_solid = _hull(condition.holds(elements))
        low, high, is_solid = (arranged(Labelled(x, own), axes) for x in (*run, is_solid))
        first, stop, flags = first.maximum(low), stop.minimum(high), [*flags, is_solid]
    sees_a_key = functools.reduce(operator.and_, flags, first < stop)
    unmasked = _solid(_Run(first, stop), sees_a_key)

    if logits.bias in arrays_of(logits):  # A huge bias may outweigh the mask's fill.
        bias, own = by_rows(logits.bias)
        largest = ops.reduce(ops.apply("abs", ops.convert(bias, F32)), "maximum", [len(own)])
        limit = -max(fill.value for fill in logits.fills) / (4 * abs(logits.bias_scale))
        sees_a_key &= arranged(Labelled(largest < limit, own), axes)
    return _Run(ops.select(sees_a_key, first, 0), ops.select(sees_a_key, stop, key.size)), unmasked


def _hull(holds: Value) -> tuple[_Run, Value]:
    """The shortest run along the last axis that has all that hold, and whether it has no other."""
    axis = holds.rank - 1
    places = ops.iota(holds.shape, axis, F32)
    first = ops.reduce(ops.select(holds, places, holds.shape[axis]), "minimum", [axis])
    stop = ops.reduce(ops.select(holds, places, -1), "maximum", [axis]) + 1
    count = ops.reduce(ops.convert(holds, F32), "add", [axis])
    return _Run(first, stop), count.eq(stop - first)


def _solid(run: _Run, is_solid: Value) -> _Run:
    return run._replace(stop=ops.select(is_solid, run.stop, 0))


def _in_tiles(x: Value, rows: int) -> Value:
    """Cuts [outer, length] into [outer, tiles, rows], where the last tile steps back."""
    outer, length = x.shape
    if rest := length % rows:
        whole_tiles = ops.slice_axis(x, 1, 0, length - rest)
        x = ops.concatenate([whole_tiles, ops.slice_axis(x, 1, length - rows, length)], 1)
    return ops.reshape(x, (outer, x.shape[1] // rows, rows))
