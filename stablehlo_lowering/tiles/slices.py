"""Boxes within a tile. Along the last axis, a box must start and end on a 32-byte block."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.tiles.tile import Tile, empty, shaped


def _box(starts: Sequence[int], shape: Sequence[int]) -> str:
    return f"{list(starts)} {list(shape)} {[1] * len(shape)}"


def part(tile: Tile, starts: Sequence[int], shape: tuple[int, ...]) -> Tile:
    if shape == tile.shape:
        return tile
    if tile.element == "i1":  # Masks are packed, so lanes have no address.
        return part(tile.to("f32"), starts, shape).ne(0)
    writer, types = tile.writer, f"{tile.type} to {shaped('tensor', shape, tile.element)}"
    name = writer.define(f"tensor.extract_slice {tile.name}{_box(starts, shape)} : {types}")
    box = Tile(writer, name, tile.element, shape, writer.depth)
    # The vendor compiler loops over a fourth axis that it cannot merge, and then walks off the end
    # of an operand that is repeated along it. A dense copy's axes merge.
    return box.recomputed() if len(shape) > 2 and shape[1:] != tile.shape[1:] else box


def with_part(tile: Tile, starts: Sequence[int], piece: Tile) -> Tile:
    if tile.element == "i1":
        return with_part(tile.to("f32"), starts, piece.to("f32")).ne(0)
    writer, where = tile.writer, f"{_box(starts, piece.shape)} : {piece.type} into {tile.type}"
    name = writer.define(f"tensor.insert_slice {piece.name} into {tile.name}{where}")
    return Tile(writer, name, tile.element, tile.shape, writer.depth)


def resized(tile: Tile, shape: tuple[int, ...]) -> Tile:
    """Drops lanes from the end of each axis, or adds lanes that hold anything."""
    if tile.element == "i1" and shape != tile.shape:
        return resized(tile.to("f32"), shape).ne(0)
    corner = [0] * len(shape)
    kept = part(tile, corner, tuple(map(min, tile.shape, shape)))
    if kept.shape == shape:
        return kept
    return with_part(empty(tile.writer, shape, tile.element), corner, kept)
