"""Counted loops, and tiles that scalar code fills lane by lane."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from stablehlo_lowering.ir.kernel import Region
from stablehlo_lowering.ir.kernel.elements import Element
from stablehlo_lowering.tiles.recorder import Recorder
from stablehlo_lowering.tiles.tile import Integer, Tile, constant, empty, opaque_one


def as_index(writer: Recorder, value: Integer) -> Tile:
    return constant(writer, value, "index") if isinstance(value, int) else value.to("index")


def loop(
    writer: Recorder,
    bounds: tuple[Integer, Integer, Integer],
    body: Callable[..., Sequence[Tile] | None],
    carries: Sequence[Tile],
) -> list[Tile]:
    """See `KernelBuilder.loop`."""
    start, stop, step = (as_index(writer, x) for x in bounds)
    with writer.region() as region:
        counter = Tile(writer, "index", (), writer.depth)
        values = [Tile(writer, x.element, x.shape, writer.depth) for x in carries]
        region.parameters = [counter, *values]
        updated = body(counter, *values) or ()
        yielded = [x.like(y).splat(x.shape) for x, y in zip(carries, updated, strict=bool(carries))]
        if carries and (start.known is None or stop.known is None or start.known >= stop.known):
            yielded = _made_in_the_loop(yielded, region, counter)
        region.results = yielded
        # The vendor compiler overlaps the cube's trips with the vector cores' two at a time, and
        # for those it halves the stop but not the start.
        if (
            writer.uses_cube
            and start.known != 0
            and any(x.name == "product" for x in region.walk())
        ):
            done = Tile(writer, "index", (), writer.depth)
            region.parameters = [done, *values]
            writer.add("add", (done, start), (counter,))
            region.instructions.insert(0, region.instructions.pop())
            start, stop = as_index(writer, 0), stop - start
    results = [Tile(writer, x.element, x.shape, writer.depth) for x in carries]
    writer.add("loop", (start, stop, step, *carries), results, region=region)
    return results


def _made_in_the_loop(yielded: Sequence[Tile], body: Region, counter: Tile) -> list[Tile]:
    """Makes each tile depend on the trip.

    If a loop yields a tile from outside it, or one equal to that, newer compilers take the tile for
    the loop's result even when there are no trips.
    """
    varying = set(body.parameters)
    for x in body.instructions:
        if x.name == "load" or x.region is not None or not varying.isdisjoint(x.operands):
            varying.update(x.results)
    return [x.recomputed(_one_of(counter)) if x.shape and x not in varying else x for x in yielded]


def _one_of(counter: Tile) -> Tile:
    """An i32 that is 1, and that seems to the vendor compiler to change with the counter."""
    return (counter.to("i32") | opaque_one(counter.writer)) & 1


def unshared(tiles: Sequence[Tile], counter: Tile | None = None) -> list[Tile]:
    """What a loop may yield, if one of the tiles might equal another, or one that is stored.

    The vendor compiler gives a yielded tile the carry's memory, and forgets its other users. So
    each is multiplied by a 1 of its own, which that compiler can neither fold nor merge. Given the
    loop's `counter`, the tiles also depend on the trip whatever else is folded, such as `x * 0`.
    """

    def one(x: Tile) -> Tile:
        return opaque_one(x.writer) if counter is None else _one_of(counter)

    return [
        x * one(x).minimum(number).to(x.element) if x.shape else x
        for number, x in enumerate(tiles, 1)
    ]


def tabulate(
    writer: Recorder,
    shape: tuple[int, ...],
    element: Element,
    lane: Callable[..., Tile],
    extent: Sequence[Integer] | None = None,
) -> Tile:
    """See `KernelBuilder.tabulate`."""
    if element == "i1":
        return tabulate(writer, shape, "i32", lambda *at: lane(*at).to("i32"), extent).ne(0)

    def fill(tile: Tile, position: tuple[Tile, ...]) -> Tile:
        if len(position) == len(shape):
            return tile.updated(position, tile.like(lane(*position)))
        stop = (extent or shape)[len(position)]
        return loop(writer, (0, stop, 1), lambda i, tile: [fill(tile, (*position, i))], [tile])[0]

    return fill(empty(writer, shape, element), ())


def lanewise(
    function: Callable[..., Tile], first: Tile, *rest: Tile, element: Element | None = None
) -> Tile:
    """Applies a function of scalars to each lane in turn. Slow. `element` defaults to `first`'s."""
    tiles = (first, *rest)
    shape = max(x.shape for x in tiles)
    if not shape:
        return function(*tiles)
    return tabulate(
        first.writer,
        shape,
        element or first.element,
        lambda *at: function(*(x[at] if x.shape else x for x in tiles)),
    )
