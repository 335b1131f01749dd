"""Moves an array's elements about on chip.

Whole aligned rows are sliced, and matrices transposed. Anything else is a shuffle.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.dtypes import BOOL, I32
from stablehlo_lowering.ir.ops import AxisStep
from stablehlo_lowering.tiles import Tile, elementwise
from stablehlo_lowering.tiles.arrays.tiler import Shape, TileArray, Tiler, long_axes, moved
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.slices import part, resized, with_part


def view(
    tiler: Tiler, x: TileArray, shape: Shape, starts: Sequence[int], steps: Sequence[AxisStep]
) -> TileArray:
    """Gives an `ops.view` of `x`, without a shuffle if it can."""
    walks = {axis: walk for axis, walk in enumerate(steps) if walk and walk[0] in x.axes}
    order = [own for own, _ in walks.values()]
    if not order:
        return lookup(tiler, x, shape, starts, steps, {})
    last = x.axes[-1]
    is_box = all(step == 1 for _, step in walks.values()) and len(set(order)) == len(order)
    keeps_rows = last in order and starts[last] % tiler.alignment == 0
    # Huawei's compiler gives other transposes 32 bytes for each element, and can get them wrong.
    permutation = [sorted(order).index(own) for own in order]
    is_transposable = order == sorted(order) or permutation in ([1, 0], [1, 0, 2], [0, 2, 1])
    if not (is_box and keeps_rows and is_transposable):
        return lookup(tiler, x, shape, starts, steps, {})

    lanes, lengths = x.lanes, {own: shape[axis] for axis, (own, _) in walks.items()}
    if any(lengths.get(own) != x.shape[own] for own in x.axes):
        box = tiler.padded(lengths.get(own, 1) for own in x.axes)
        kept = tiler.padded(lengths[own] for own in sorted(order))
        corner = [starts[own] for own in x.axes]
        lanes = moved(tiler.spread(x, x.axes), lambda t: part(t, corner, box).reshape(kept))
    if order != sorted(order):
        lanes = _transposed(tiler, lanes, permutation)
    return TileArray(lanes, shape, tuple(walks))


def _transposed(tiler: Tiler, lanes: Lanes, permutation: Sequence[int]) -> Lanes:
    shape = list(lanes.tile.shape)
    (shape[permutation[-1]],) = tiler.padded([shape[permutation[-1]]])
    lanes = moved(lanes, lambda tile: resized(tile, tuple(shape)))
    if lanes.stored is not None and len(shape) == 2:  # The cube reads such a factor in place.
        return elementwise.widen(lanes.stored.transpose(permutation), lanes.dtype)
    return lanes.map(lambda tile: tile.transpose(permutation))


def lookup(
    tiler: Tiler,
    x: TileArray,
    shape: Shape,
    starts: Sequence[int],
    steps: Sequence[AxisStep],
    indices: Mapping[int, tuple[TileArray, int]],
) -> TileArray:
    """A view that also moves along some axes of `x` by (indices, the most that they can be)."""
    if not x.axes:
        return TileArray(x.lanes, shape)
    moves = {own: clamped(tiler, *indices[own]) for own in x.axes if own in indices}
    walked = {walk[0] for walk in steps if walk}
    for n, own in enumerate(x.axes[: 2 if len(x.axes) == 3 and x.dtype != BOOL else 1]):
        if own in moves.keys() - walked and not moves[own].axes:  # It picks whole rows.
            tile = tiler.spread(x, x.axes).tile
            place = tiler.apply("add", moves.pop(own), starts[own]).integer()
            picked = (tile.transpose([1, 0, 2]) if n else tile)[place]
            lanes = Lanes(picked, x.dtype, x.lanes.is_exact)
            rest = TileArray(lanes, x.shape, x.axes[:n] + x.axes[n + 1 :])
            if moves:
                return lookup(tiler, rest, shape, starts, steps, indices)
            return view(tiler, rest, shape, starts, steps)
    positions = {own: tiler.literal(starts[own], I32, shape) for own in x.axes}
    for axis, walk in enumerate(steps):
        if walk is not None and (own := walk[0]) in x.axes:
            positions[own] = tiler.apply("add", positions[own], tiler.count(shape, axis, walk[1]))
    for own, move in moves.items():
        positions[own] = tiler.apply("add", positions[own], move)
    return _take(tiler, x, positions, shape)


def clamped(tiler: Tiler, index: TileArray, limit: int) -> TileArray:
    """An index of any type, as an int32 from 0 to `limit`."""
    if index.lanes.constant is not None:
        return tiler.literal(min(max(int(index.lanes.constant), 0), limit), I32, index.shape)
    index = tiler.apply("clamp", 0, index, int(min(limit, dtypes.highest(index.dtype))))
    return tiler.apply("convert", index, dtype=I32)


def _take(
    tiler: Tiler, x: TileArray, positions: Mapping[int, TileArray], shape: Shape
) -> TileArray:
    """The elements of `x` at positions that lie inside it."""
    lanes = tiler.spread(x, x.axes)
    flat = tiler.literal(0, I32, shape)
    for n, own in enumerate(x.axes):
        pitch = math.prod(lanes.tile.shape[n + 1 :])
        flat = tiler.apply("add", flat, tiler.apply("multiply", positions[own], pitch))
    return _shuffled(tiler, lanes, flat)


def _shuffled(tiler: Tiler, lanes: Lanes, flat: TileArray) -> TileArray:
    """Picks lanes by their number in the tile."""
    size, picks = math.prod(lanes.tile.shape), tiler.spread(flat, flat.axes).tile
    if picks.shape != tuple(flat.shape[axis] for axis in flat.axes):  # Spare lanes point anywhere.
        picks = picks.maximum(0).minimum(size - 1)

    def shuffle(tile: Tile) -> Tile:
        if tile.element == "i1":
            return shuffle(tile.to("f32")).ne(0)
        row = tile.reshape((size,))
        if not picks.shape:
            return row[picks]
        return row.shuffle(picks.reshape((math.prod(picks.shape),))).reshape(picks.shape)

    return TileArray(lanes.map(shuffle), flat.shape, flat.axes)


def copied(tiler: Tiler, x: TileArray) -> TileArray:
    """Copies `x` for a barrier. Only a shuffle makes Huawei's compiler forget a vector's stride."""
    axes = long_axes(x.shape)
    lanes = tiler.filled(x, axes)
    if len(axes) == 1:
        return _shuffled(tiler, lanes, tiler.count(x.shape, axes[0]))
    return TileArray(lanes.map(Tile.recomputed), x.shape, axes)


def reshuffled(tiler: Tiler, x: TileArray) -> TileArray:
    """Copies `x` by a shuffle, through which Huawei's compiler cannot follow a slice."""
    return _take(tiler, x, {axis: tiler.count(x.shape, axis) for axis in x.axes}, x.shape)


def reshape(tiler: Tiler, x: TileArray, shape: Shape) -> TileArray:
    if not x.axes:
        return TileArray(x.lanes, shape)
    old, new = long_axes(x.shape), long_axes(shape)
    lanes, width, new_width = tiler.filled(x, old), x.shape[old[-1]], shape[new[-1]]
    if width == new_width or width % tiler.alignment == new_width % tiler.alignment == 0:
        return TileArray(
            moved(lanes, lambda t: t.reshape(tiler.tile_shape(shape, new))), shape, new
        )
    flat = _flat_positions(tiler, shape)
    if len(old) > 1 and (spare := lanes.tile.shape[-1] - width):
        rows = tiler.apply("divide", flat, width)
        flat = tiler.apply("add", flat, tiler.apply("multiply", rows, spare))
    return _shuffled(tiler, lanes, flat)


def _flat_positions(tiler: Tiler, shape: Shape) -> TileArray:
    flat = tiler.literal(0, I32, shape)
    for axis in long_axes(shape):
        flat = tiler.apply("add", flat, tiler.count(shape, axis, math.prod(shape[axis + 1 :])))
    return flat


def update(
    tiler: Tiler,
    x: TileArray,
    piece: TileArray,
    starts: Sequence[TileArray],
    strides: Sequence[int],
) -> TileArray:
    """`x` with `piece` written into it, where it must fit. The starts are int32 scalars."""
    axes, own = long_axes(x.shape), long_axes(piece.shape)
    cut = [axis for axis in axes if piece.shape[axis] < x.shape[axis]]
    if not cut:
        return piece
    last, corner = axes[-1], [starts[axis].lanes.constant for axis in axes]
    is_box = None not in corner and set(strides) == {1} and last in own
    if is_box:
        start, end = corner[-1], corner[-1] + piece.shape[last]
        is_box = start % tiler.alignment == 0 and (
            end % tiler.alignment == 0 or end == x.shape[last]
        )
    is_row = cut == [axes[0]] and own == axes[1:] != () and x.dtype != BOOL
    if not (is_box or is_row):
        return _update_by_mask(tiler, x, piece, cut, starts, strides)
    whole, inner = tiler.filled(x, axes), tiler.filled(piece, own)
    if is_box:
        rows = inner.tile.reshape(tiler.tile_shape(piece.shape, axes))
        tile = with_part(whole.tile, list(map(int, corner)), rows)
    else:
        tile = whole.tile.updated(starts[axes[0]].integer(), inner.tile)
    return TileArray(Lanes(tile, x.dtype, whole.is_exact and inner.is_exact), x.shape, axes)


def _update_by_mask(
    tiler: Tiler,
    x: TileArray,
    piece: TileArray,
    cut: Sequence[int],
    starts: Sequence[TileArray],
    strides: Sequence[int],
) -> TileArray:
    """Selects between `x` and the piece, which is the shorter along the `cut` axes."""
    hits, positions = [], {}
    for axis in cut:
        places, nearest = tiler.count(x.shape, axis), replace(starts[axis], shape=x.shape)
        if piece.shape[axis] > 1:
            places = tiler.apply("subtract", places, nearest)
            steps = places if strides[axis] == 1 else tiler.apply("divide", places, strides[axis])
            positions[axis] = tiler.apply("clamp", 0, steps, piece.shape[axis] - 1)
            nearest = tiler.apply("multiply", positions[axis], strides[axis])
        hits.append(tiler.apply("compare", places, nearest, dtype=BOOL, direction="EQ"))
    placed = replace(piece, shape=x.shape)
    if positions.keys() & piece.axes:
        positions |= {axis: tiler.count(x.shape, axis) for axis in piece.axes if axis not in cut}
        placed = _take(tiler, piece, positions, x.shape)
    return tiler.apply("select", reduce(partial(tiler.apply, "and"), hits), placed, x)


def join(tiler: Tiler, pieces: Sequence[TileArray], shape: Shape, axis: int) -> TileArray:
    whole, starts = tiler.literal(0, pieces[0].dtype, shape), [0] * len(shape)
    for piece in pieces:
        corner = [tiler.literal(x, I32, ()) for x in starts]
        whole = update(tiler, whole, piece, corner, [1] * len(shape))
        starts[axis] += piece.shape[axis]
    return whole


def constant(tiler: Tiler, array: np.ndarray) -> TileArray:
    """Selects in each different element, since Huawei's compiler crashes on a literal tile."""
    shape, dtype, (first, *rest) = array.shape, array.dtype, array.flat
    result = tiler.literal(first, dtype, shape)
    for position, value in enumerate(rest, 1):
        if value.tobytes() != first.tobytes():
            flat = _flat_positions(tiler, shape)
            hit = tiler.apply("compare", flat, position, dtype=BOOL, direction="EQ")
            result = tiler.apply("select", hit, tiler.literal(value, dtype, shape), result)
    return result
