"""Covers an array with tiles, of which the last along each axis may fall short."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.tiles import Integer, KernelBuilder, Tile


class Span(NamedTuple):
    """A tile's place along one axis. Only the last tile's `length` falls short of its size."""

    start: Tile
    length: Tile


def span(start: Tile, length: Integer, size: Integer) -> Span:
    return Span(start, (length - start).minimum(size))


def for_each_tile(
    k: KernelBuilder, shape: Sequence[int], tile: Sequence[int], body: Callable[..., None]
) -> None:
    """Covers `shape` with tiles, shared among the cores, and calls `body` with their spans."""
    counts = [ceil_divide(length, size) for length, size in zip(shape, tile, strict=True)]

    def run(task: Tile) -> None:
        spans: list[Span] = []
        for length, size, count in reversed(list(zip(shape, tile, counts, strict=True))):
            step, divisor = k.size(size), k.size(count)
            spans.insert(0, span(task % divisor * step, k.size(length), step))
            task //= divisor
        body(*spans)

    k.spread(math.prod(counts), run)
