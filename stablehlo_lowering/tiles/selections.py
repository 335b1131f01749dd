"""The vector unit's instructions in which the data decide where each element goes."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import SORT_RUN
from stablehlo_lowering.tiles.loops import loop
from stablehlo_lowering.tiles.tile import Tile, constant, empty


def descending_order(scores: Tile) -> Tile:
    """For each row, its columns from the greatest score to the least. Equals keep their order.

    The order of NaN, -0 and subnormal numbers is unknown. This takes six more tiles of the buffer.
    """
    if scores.element != "f32" or scores.shape[-1] % SORT_RUN:
        raise TypeError(f"sorting is not sound on {scores.type}")
    results = [empty(scores.writer, scores.shape, element) for element in ("f32", "i32")]
    operation = f"vsort ins({scores.name} : {scores.type})"
    return _fill(results, operation, f"descending = true sort_axis = {len(scores.shape) - 1}")[1]


def compress(tile: Tile, mask: Tile, target: Target) -> tuple[Tile, Tile]:
    """A 1-D tile that starts with the lanes that `mask` picks, in order, and their number."""
    writer = tile.writer
    kept = empty(writer, tile.shape, tile.element)
    if "compress" in target.disabled:
        picks = mask.to("i32")

        def visit(lane: Tile, kept: Tile, count: Tile) -> list[Tile]:
            return [kept.updated(count, tile[lane]), count + picks[lane].to("index")]

        zero = constant(writer, 0, "index")
        kept, count = loop(writer, (0, tile.shape[0], 1), visit, [kept, zero])
        return kept, count
    operation = f"vgathermask ins({tile.name} : {tile.type}) mask({mask.name} : {mask.type})"
    kept, counts = _fill([kept, empty(writer, (1,), "i64")], operation)
    return kept, counts[0].to("index")


def is_below(x: Tile, limit: Tile) -> Tile:
    """`x < limit` for i32 lanes, in two calls: the vector unit only tests those for equality."""
    return x.minimum(limit.to("i32") - 1).eq(x)


def _fill(results: Sequence[Tile], operation: str, attributes: str = "") -> Sequence[Tile]:
    """Runs an operation that only the vendor's lower dialect has, into these empty tiles."""
    writer, types = results[0].writer, ", ".join(x.type for x in results)
    outs = f"outs({', '.join(x.name for x in results)} : {types})"
    for result in results:
        result.name = writer.fresh()
    names = ", ".join(x.name for x in results)
    writer.statement(f"{names} = hivm.hir.{operation} {outs} {attributes} -> {types}")
    return results
