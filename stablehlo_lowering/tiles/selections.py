"""The vector unit's instructions in which the data decide where each element goes."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.ir.kernel.elements import Element
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles.loops import loop
from stablehlo_lowering.tiles.tile import Tile, constant, empty


def descending_order(scores: Tile) -> Tile:
    """For each row, its columns from the greatest score to the least. Equals keep their order.

    The order of NaN, -0 and subnormal numbers is unknown. This takes six more tiles of the buffer.
    """
    return _two_results("sort", [scores], ("i32", scores.shape))[1]


def compress(tile: Tile, mask: Tile, target: Target) -> tuple[Tile, Tile]:
    """A 1-D tile that starts with the lanes that `mask` picks, in order, and their number."""
    writer = tile.writer
    if "compress" in target.disabled:
        picks = mask.to("i32")

        def visit(lane: Tile, kept: Tile, count: Tile) -> list[Tile]:
            return [kept.updated(count, tile[lane]), count + picks[lane].to("index")]

        kept, zero = empty(writer, tile.shape, tile.element), constant(writer, 0, "index")
        kept, count = loop(writer, (0, tile.shape[0], 1), visit, [kept, zero])
        return kept, count
    kept, counts = _two_results("compress", [tile, mask], ("i64", (1,)))
    return kept, counts[0].to("index")


def is_below(x: Tile, limit: Tile) -> Tile:
    """`x < limit` for i32 lanes, in two calls: the vector unit only tests those for equality."""
    return x.minimum(limit.to("i32") - 1).eq(x)


def _two_results(
    name: str, operands: Sequence[Tile], second: tuple[Element, tuple[int, ...]]
) -> list[Tile]:
    """The first result has the first operand's type."""
    writer, first = operands[0].writer, (operands[0].element, operands[0].shape)
    results = [Tile(writer, *type_, writer.depth) for type_ in (first, second)]
    writer.add(name, operands, results)
    return results
