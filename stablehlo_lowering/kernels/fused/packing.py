"""Plans kernels over short axes: pixels, points, interleaved pairs, tiny matrices.

An ordinary tile pads its last axis to 32 bytes, and moves each short row on its own. A packed tile
takes a stretch of one axis and all of those inside it, as one long row. The cost model and the
emitter both work from the plan that is made here.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from stablehlo_lowering.cost.arithmetic import calls_of
from stablehlo_lowering.ir.addressing import packed
from stablehlo_lowering.ir.addressing.domain import Domain, kept, size_of
from stablehlo_lowering.ir.addressing.index import Axis, Index
from stablehlo_lowering.ir.addressing.packed import Arrangement, Move, Window
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.sizes import ceil_divide, floor_power
from stablehlo_lowering.kernels.fused.arithmetic import most_alive
from stablehlo_lowering.kernels.fused.body import Body, Expression, PackedTile, Store, TileShape
from stablehlo_lowering.target import Target

Axes = frozenset[Axis]

_SIZES = (8192, 6144, 4096, 3072, 2048, 1024, 512, 256)  # Lanes in a tile.
_SIZES_TRIED = 2  # Of those that fit.
_FEWEST = 1024  # Elements in all.
_LONG_ROW = 128  # Ordinary tiles serve rows that are longer, and dense.
_MOST_PLANES = 64
_NEAR = 64  # Loads that are at most so many elements apart share a window.
_CHEAP_CALLS = 3


class Packing:
    """How a body's values lie in a packed tile, and every move between those layouts."""

    def __init__(self, body: Body, tile: PackedTile) -> None:
        self.body, self.tile = body, tile
        self.moving = frozenset(x for x in body.domain if tile.get(x, 1) < x.size)
        self._layouts: dict[Axes, Arrangement] = {}
        self.spans = _spans(body, frozenset(tile), widen=all(x.reduced for x in tile.planes))
        self.windows: dict[Expression | Store, Window] = {}
        self.moves: dict[Expression | Store, Move] = {}
        for loads in self._sharing_loads():
            indices, itemsize = [x.index for x in loads], loads[0].value.dtype.itemsize
            window = packed.load_window(indices, tile, itemsize)
            for x in loads:
                self.windows[x], self.moves[x] = window, self._load_move(x, window)
        for store in body.stores:
            found = packed.store_window(store.index, tile, store.target.dtype.itemsize)
            assert found is not None
            source, target = self.layout(store.index.axes), found.layout(store.index, tile)
            self.windows[store], self.moves[store] = found, packed.between(source, target)
        self.broadcasts = {
            (x, axes): packed.between(self.layout(self.spans[x]), self.layout(axes))
            for x, axes in self._uses()
            if self.spans[x] and self.spans[x] != axes
        }

    def layout(self, axes: Axes) -> Arrangement:
        if axes not in self._layouts:
            self._layouts[axes] = packed.arrange(axes, self.tile, self.tile.planes)
        return self._layouts[axes]

    def is_invariant(self, x: Expression | Store) -> bool:
        """Whether it is the same in every tile, and so is computed ahead of the loop."""
        return isinstance(x, Expression) and x.axes.isdisjoint(self.moving)

    def has_fixed_picks(self, move: Move) -> bool:
        """Whether data says where the elements are, and says the same for every tile."""
        picks = packed.picks_of(move.place, self.tile)
        return bool(picks) and all(self.is_invariant(x.expression) for x in picks)

    def shuffles(self) -> Iterator[tuple[Expression | Store, Move]]:
        moves = [*self.moves.items(), *((x, move) for (x, _), move in self.broadcasts.items())]
        return ((x, move) for x, move in moves if move.copies is None)

    def buffer_bytes(self) -> int:
        """An estimate. Whatever DMA fills or drains has two buffers."""
        windows = {
            (array_of(x), window, isinstance(x, Store)): 1 if self.is_invariant(x) else 2
            for x, window in self.windows.items()
        }
        in_transit = sum(x.dtype.itemsize * w.lanes * n for (x, w, _), n in windows.items())
        widened = max(w.lanes * (x.dtype.itemsize < 4) for x, w, _ in windows)
        patterns = {move.pattern for x, move in self.shuffles() if not self.is_invariant(x)}
        kept_lanes = sum(layout.lanes for _, layout in patterns)
        uses = {(x, axes) for x, axes in self._uses() if self.is_invariant(x) and self.spans[x]}
        kept_lanes += sum(self.layout(axes).lanes for axes in {axes for _, axes in uses})
        changing = [x for x in self.body.expressions if self.spans[x] and not self.is_invariant(x)]
        lanes = {axes: self.layout(axes).lanes for axes in set(self.spans.values())}
        alive = most_alive(changing, lambda x: lanes[self.spans[x]])
        spreads = sum(not self.is_invariant(x) for x, _ in self.broadcasts)
        # A shuffle needs room for its addresses, and for what it spreads.
        spare = self.layout(frozenset(self.tile)).lanes * (1 + min(spreads, 2))
        return in_transit + 4 * (widened + kept_lanes + alive + spare)

    def _load_move(self, load: Expression, window: Window) -> Move:
        place = window.place(load.index, self.tile)
        return Move(place, window.lanes, self.layout(self.spans[load]))

    def _sharing_loads(self) -> Iterator[list[Expression]]:
        """Loads that need a shuffle anyway share a window with their neighbours in memory."""
        alike: dict[tuple[Value, Index], list[Expression]] = defaultdict(list)
        for x in sorted(self.body.loads, key=lambda x: x.index.offset):
            if self.spans[x]:
                own = packed.load_window([x.index], self.tile, x.value.dtype.itemsize)
                if self._load_move(x, own).copies:
                    yield [x]
                else:
                    alike[x.value, Index(x.index.terms)].append(x)
        for loads in alike.values():
            while loads:
                near = [x for x in loads if x.index.offset - loads[0].index.offset <= _NEAR]
                yield near
                loads = loads[len(near) :]

    def _uses(self) -> Iterator[tuple[Expression, Axes]]:
        """Each operand, with the axes that its user needs it over."""
        whole = frozenset(self.tile)
        for x in self.body.expressions:
            yield from ((y, whole if x.reduces else self.spans[x]) for y in x.inputs)
        yield from ((x.expression, x.index.axes & whole) for x in self.body.stores)


def array_of(access: Expression | Store) -> Value:
    return access.target if isinstance(access, Store) else access.value


def _spans(body: Body, whole: Axes, *, widen: bool) -> dict[Expression, Axes]:
    """The tile's axes that each value is computed over.

    A load's shuffle can also repeat its elements, so `widen` makes a load as wide as all its users
    need, even through cheap operations.
    """
    wanted: dict[Expression, set[Axes]] = defaultdict(set)
    for store in body.stores:
        wanted[store.expression].add(store.index.axes & whole)
    spans: dict[Expression, Axes] = {}
    for x in reversed(body.expressions):
        own, varying = x.axes & whole, [y for y in x.inputs if y.axes & whole]
        is_cheap = x.kind == "load" or (len(varying) == 1 and calls_of(x.op) <= _CHEAP_CALLS)
        can_widen = widen and own and is_cheap and not x.reduces and len(wanted[x]) == 1
        spans[x] = wanted[x].pop() if can_widen else own
        for y in varying:
            wanted[y].add(whole if x.reduces else spans[x])
    for x in body.expressions:
        if x.operands and not x.reduces:
            spans[x] = frozenset().union(*(spans[y] for y in x.operands))
    return spans


def packings(body: Body, target: Target) -> Iterator[Packing]:
    """The plans that are worth timing."""
    if not _may_gain(body):
        return
    for axis in kept(body.domain):
        whole = _whole_axes(body, axis)
        choices = [frozenset(x for x in whole if x.reduced)]
        if len(whole) > 1 and size_of(whole) <= _MOST_PLANES:
            choices.append(whole)
        for planes in dict.fromkeys(choices):
            tiles = (PackedTile(x, planes) for x in _tiles(body.domain, axis, whole))
            fitting = _fitting(body, tiles, target.buffer_bytes)
            yield from itertools.islice(fitting, _SIZES_TRIED)


def _fitting(body: Body, tiles: Iterator[PackedTile], room: int) -> Iterator[Packing]:
    largest = math.inf
    for tile in tiles:
        if (size := math.prod(tile.values())) <= largest and _can_pack(body, tile):
            plan = Packing(body, tile)
            if (needed := plan.buffer_bytes()) <= room:
                yield plan
            largest = size * room / needed


def _may_gain(body: Body) -> bool:
    """There is no shuffle of 64-bit lanes, and a fold takes its elements one at a time."""
    if size_of(body.domain) < _FEWEST or any(
        x.kind == "fold" or x.value.dtype.itemsize == 8 for x in body.expressions
    ):
        return False
    last = body.domain[-1]
    strided = (last in index.axes and index.terms.get(last) != 1 for _, index in body.accesses)
    return last.size <= _LONG_ROW or any(strided)


def _whole_axes(body: Body, cut: Axis) -> Axes:
    """Those that a tile covers if it has a stretch of `cut`: the reduced and the inner ones."""
    along = [x.terms for _, x in body.accesses if cut in x.terms]

    def is_inner(axis: Axis) -> bool:
        is_inner_in_memory = any(0 < x.get(axis, 0) < x[cut] for x in along)
        return axis.stride < cut.stride or (axis.size < _LONG_ROW and is_inner_in_memory)

    return frozenset(x for x in body.domain if x.reduced or is_inner(x))


def _tiles(domain: Domain, cut: Axis, whole: Axes) -> Iterator[TileShape]:
    """Largest first."""
    others = {x: x.size for x in whole}
    inner = math.prod(others.values())
    if inner * cut.size < min(_SIZES[-1], size_of(domain)):
        return
    lengths = (_stretch(cut.size, size // inner) for size in _SIZES if size >= 2 * inner)
    for length in dict.fromkeys(lengths):
        yield {x: others.get(x, length) for x in domain if x in others or x is cut}


def _stretch(size: int, most: int) -> int:
    """Of a long axis, a round number, which keeps transfers aligned. Else an even share."""
    if size > 8 * most:
        unit = max(floor_power(most) // 4, 1)
        return most // unit * unit
    return ceil_divide(size, ceil_divide(size, most))


def _can_pack(body: Body, tile: PackedTile) -> bool:
    counted = [x.index for x in body.expressions if x.kind == "iota"]
    return (
        all(packed.is_packable(index, tile) for _, index in body.accesses)
        and all(packed.is_packable(x, tile) and not packed.picks_of(x, tile) for x in counted)
        and all(x.bounds()[1] < 1 << 31 for x in counted)
        and all(packed.store_window(x.index, tile, x.target.dtype.itemsize) for x in body.stores)
    )
