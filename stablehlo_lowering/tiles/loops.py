"""Counted loops, and tiles that scalar code fills lane by lane."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from stablehlo_lowering.tiles.elements import Element
from stablehlo_lowering.tiles.tile import Integer, Tile, constant, empty, opaque_one
from stablehlo_lowering.tiles.writer import Writer

_NAME = re.compile(r"%\w+")


def as_index(writer: Writer, value: Integer) -> Tile:
    return constant(writer, value, "index") if isinstance(value, int) else value.to("index")


def loop(
    writer: Writer,
    bounds: tuple[Integer, Integer, Integer],
    body: Callable[..., Sequence[Tile] | None],
    carries: Sequence[Tile],
) -> list[Tile]:
    """See `KernelBuilder.loop`."""
    start, stop, step = (as_index(writer, x) for x in bounds)
    inner = writer.depth + 1
    counter = Tile(writer, writer.fresh(), "index", (), inner)
    values = [Tile(writer, writer.fresh(), x.element, x.shape, inner) for x in carries]
    results = [Tile(writer, writer.fresh(), x.element, x.shape, writer.depth) for x in carries]
    types = ", ".join(x.type for x in carries)

    def header(name: str, start: Tile, stop: Tile) -> str:
        text = f"scf.for {name} = {start.name} to {stop.name} step {step.name}"
        if not carries:
            return f"{text} {{"
        initial = ", ".join(f"{v.name} = {x.name}" for v, x in zip(values, carries, strict=True))
        return f"{', '.join(x.name for x in results)} = {text} iter_args({initial}) -> ({types}) {{"

    with writer.block(header(counter.name, start, stop)) as block:
        updated = body(counter, *values) or ()
        if carries:
            yielded = [x.like(y).splat(x.shape) for x, y in zip(carries, updated, strict=True)]
            if start.known is None or stop.known is None or start.known >= stop.known:
                yielded = _made_in_the_loop(yielded, block.lines, counter, values)
            writer.statement(f"scf.yield {', '.join(x.name for x in yielded)} : {types}")
        # The vendor compiler overlaps the cube's trips with the vector cores' two at a time, and
        # for those it halves the stop but not the start.
        if start.known != 0 and any("linalg.matmul" in line for line in block.lines):
            done = writer.fresh()
            block.header = header(done, as_index(writer, 0), stop - start)
            block.lines.insert(0, f"{counter.name} = arith.addi {done}, {start.name} : index")
    return results


def _made_in_the_loop(
    yielded: Sequence[Tile], lines: Sequence[str], counter: Tile, carries: Sequence[Tile]
) -> list[Tile]:
    """Makes each tile depend on the trip.

    If a loop yields a tile from outside it, or one equal to that, newer compilers take the tile for
    the loop's result even when there are no trips.
    """
    varying = {x.name for x in (counter, *carries)}
    for line in lines:
        results, _, operation = line.partition(" = ")
        is_opaque = operation.startswith(("memref.alloc", "scf.for"))  # Later lines fill these.
        if is_opaque or varying.intersection(_NAME.findall(operation)):
            varying.update(_NAME.findall(results))
    return [
        x.recomputed(_one_of(counter)) if x.shape and x.name not in varying else x for x in yielded
    ]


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
    writer: Writer,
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
