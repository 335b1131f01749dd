"""Moves a block's elements about on chip.

Whole aligned rows are sliced, and matrices transposed. Anything else is a shuffle.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.dtypes import BOOL, I32
from stablehlo_lowering.ir.ops import AxisStep
from stablehlo_lowering.tiles import Tile, elementwise
from stablehlo_lowering.tiles.arrays.blocks import Block, Layout, Shape, long_axes, moved
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.slices import part, resized, with_part


def view(
    layout: Layout, x: Block, shape: Shape, starts: Sequence[int], steps: Sequence[AxisStep]
) -> Block:
    """See `ops.view`."""
    walks = {axis: walk for axis, walk in enumerate(steps) if walk and walk[0] in x.axes}
    order = [own for own, _ in walks.values()]
    if not order:
        return lookup(layout, x, shape, starts, steps, {})
    last = x.axes[-1]
    is_box = all(step == 1 for _, step in walks.values()) and len(set(order)) == len(order)
    keeps_rows = last in order and starts[last] % layout.alignment == 0
    # Huawei's compiler gives other transposes 32 bytes for each element, and can get them wrong.
    permutation = [sorted(order).index(own) for own in order]
    is_transposable = order == sorted(order) or permutation in ([1, 0], [1, 0, 2], [0, 2, 1])
    if not (is_box and keeps_rows and is_transposable):
        return lookup(layout, x, shape, starts, steps, {})

    lanes, lengths = x.lanes, {own: shape[axis] for axis, (own, _) in walks.items()}
    if any(lengths.get(own) != x.shape[own] for own in x.axes):
        box = layout.padded(lengths.get(own, 1) for own in x.axes)
        kept = layout.padded(lengths[own] for own in sorted(order))
        corner = [starts[own] for own in x.axes]
        lanes = moved(layout.spread(x, x.axes), lambda t: part(t, corner, box).reshape(kept))
    if order != sorted(order):
        lanes = _transposed(layout, lanes, permutation)
    return Block(lanes, shape, tuple(walks))


def _transposed(layout: Layout, lanes: Lanes, permutation: Sequence[int]) -> Lanes:
    shape = list(lanes.tile.shape)
    (shape[permutation[-1]],) = layout.padded([shape[permutation[-1]]])
    lanes = moved(lanes, lambda tile: resized(tile, tuple(shape)))
    if lanes.stored is not None and len(shape) == 2:  # The cube reads such a factor in place.
        return elementwise.widen(lanes.stored.transpose(permutation), lanes.dtype)
    return lanes.map(lambda tile: tile.transpose(permutation))


def lookup(
    layout: Layout,
    x: Block,
    shape: Shape,
    starts: Sequence[int],
    steps: Sequence[AxisStep],
    indices: Mapping[int, tuple[Block, int]],
) -> Block:
    """A view that also moves along some axes of `x` by (indices, the most that they can be)."""
    if not x.axes:
        return Block(x.lanes, shape)
    positions = {own: layout.literal(starts[own], I32, shape) for own in x.axes}
    for axis, walk in enumerate(steps):
        if walk is not None and (own := walk[0]) in x.axes:
            counted = layout.count(shape, axis, 0, walk[1])
            positions[own] = layout.apply("add", positions[own], counted)
    for own in indices.keys() & x.axes:
        index, limit = indices[own]
        index = layout.apply("clamp", 0, index, int(min(limit, dtypes.highest(index.dtype))))
        positions[own] = layout.apply(
            "add", positions[own], layout.apply("convert", index, dtype=I32)
        )
    return _take(layout, x, positions, shape)


def _take(layout: Layout, x: Block, positions: Mapping[int, Block], shape: Shape) -> Block:
    lanes = layout.spread(x, x.axes)
    flat = layout.literal(0, I32, shape)
    for n, own in enumerate(x.axes):
        pitch = math.prod(lanes.tile.shape[n + 1 :])
        flat = layout.apply("add", flat, layout.apply("multiply", positions[own], pitch))
    return _shuffled(layout, lanes, flat)


def _shuffled(layout: Layout, lanes: Lanes, flat: Block) -> Block:
    """Picks lanes by their number in the tile. Numbers outside it give any of them."""
    size = math.prod(lanes.tile.shape)
    picks = layout.spread(flat, flat.axes).tile.maximum(0).minimum(size - 1)

    def shuffle(tile: Tile) -> Tile:
        if tile.element == "i1":
            return shuffle(tile.to("f32")).ne(0)
        row = tile.reshape((size,))
        if not picks.shape:
            return row[picks]
        return row.shuffle(picks.reshape((math.prod(picks.shape),))).reshape(picks.shape)

    return Block(lanes.map(shuffle), flat.shape, flat.axes)


def reshape(layout: Layout, x: Block, shape: Shape) -> Block:
    if not x.axes:
        return Block(x.lanes, shape)
    old, new = long_axes(x.shape), long_axes(shape)
    lanes, width, new_width = layout.filled(x, old), x.shape[old[-1]], shape[new[-1]]
    if width == new_width or width % layout.alignment == new_width % layout.alignment == 0:
        return Block(moved(lanes, lambda t: t.reshape(layout.tile_shape(shape, new))), shape, new)
    flat = _flat_positions(layout, shape)
    if len(old) > 1 and (spare := lanes.tile.shape[-1] - width):
        rows = layout.apply("divide", flat, width)
        flat = layout.apply("add", flat, layout.apply("multiply", rows, spare))
    return _shuffled(layout, lanes, flat)


def _flat_positions(layout: Layout, shape: Shape) -> Block:
    flat = layout.literal(0, I32, shape)
    for axis in long_axes(shape):
        flat = layout.apply("add", flat, layout.count(shape, axis, 0, math.prod(shape[axis + 1 :])))
    return flat


def update(
    layout: Layout, x: Block, piece: Block, starts: Sequence[int | Block], strides: Sequence[int]
) -> Block:
    """`x` with `piece` written into it, where it must fit. Starts that are blocks are scalars."""
    axes = long_axes(x.shape)
    if not axes:
        return piece
    fixed = [start for start in starts if isinstance(start, int)]
    last, own = axes[-1], long_axes(piece.shape)
    if len(fixed) == len(starts) and set(strides) == {1} and last in own:
        start, end = fixed[last], fixed[last] + piece.shape[last]
        if start % layout.alignment == 0 and (end % layout.alignment == 0 or end == x.shape[last]):
            whole, inner = layout.filled(x, axes), layout.filled(piece, own)
            rows = inner.tile.reshape(layout.tile_shape(piece.shape, axes))
            tile = with_part(whole.tile, [fixed[axis] for axis in axes], rows)
            return Block(Lanes(tile, x.dtype, whole.is_exact and inner.is_exact), x.shape, axes)

    inside, positions = layout.literal(True, BOOL, x.shape), {}
    for axis in axes:
        at = starts[axis]
        at = replace(at, shape=x.shape) if isinstance(at, Block) else at
        distance = layout.apply("subtract", layout.count(x.shape, axis), at)
        positions[axis] = position = (
            distance if strides[axis] == 1 else layout.apply("divide", distance, strides[axis])
        )
        if piece.shape[axis] < x.shape[axis]:
            nearest = layout.apply("clamp", 0, position, piece.shape[axis] - 1)
            nearest = layout.apply("multiply", nearest, strides[axis])
            hits = layout.apply("compare", nearest, distance, dtype=BOOL, direction="EQ")
            inside = layout.apply("and", inside, hits)
    placed = _take(layout, piece, positions, x.shape) if piece.axes else Block(piece.lanes, x.shape)
    return layout.apply("select", inside, placed, x)


def join(layout: Layout, pieces: Sequence[Block], shape: Shape, axis: int) -> Block:
    whole, starts = layout.literal(0, pieces[0].dtype, shape), [0] * len(shape)
    for piece in pieces:
        whole = update(layout, whole, piece, starts, [1] * len(shape))
        starts[axis] += piece.shape[axis]
    return whole


def constant(layout: Layout, array: np.ndarray) -> Block:
    """Huawei's compiler crashes on a literal tile, so each different element is selected in."""
    first, *rest = array.flat
    block = layout.literal(first, array.dtype, array.shape)
    for position, value in enumerate(rest, 1):
        if value.tobytes() != first.tobytes():
            flat = _flat_positions(layout, array.shape)
            hit = layout.apply("compare", flat, position, dtype=BOOL, direction="EQ")
            block = layout.apply(
                "select", hit, layout.literal(value, array.dtype, array.shape), block
            )
    return block
