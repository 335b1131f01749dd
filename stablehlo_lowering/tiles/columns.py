"""Cuts a tile's rows into equal parts, and joins such parts. Each part must be whole blocks."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.tiles.tile import Tile, empty, shaped


def _window(shape: tuple[int, ...], part: int) -> str:
    return f"{[*[0] * (len(shape) - 1), part * shape[-1]]} {list(shape)} {[1] * len(shape)}"


def split_columns(tile: Tile, count: int) -> list[Tile]:
    writer, shape = tile.writer, (*tile.shape[:-1], tile.shape[-1] // count)
    types = f"{tile.type} to {shaped('tensor', shape, tile.element)}"
    texts = (f"tensor.extract_slice {tile.name}{_window(shape, n)} : {types}" for n in range(count))
    return [Tile(writer, writer.define(x), tile.element, shape, writer.depth) for x in texts]


def join_columns(parts: Sequence[Tile]) -> Tile:
    writer, shape = parts[0].writer, parts[0].shape
    whole = empty(writer, (*shape[:-1], shape[-1] * len(parts)), parts[0].element)
    for n, part in enumerate(parts):
        where = f"{whole.name}{_window(shape, n)} : {part.type} into {whole.type}"
        whole.name = writer.define(f"tensor.insert_slice {part.name} into {where}")
    return whole
