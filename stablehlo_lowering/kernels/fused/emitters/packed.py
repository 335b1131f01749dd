"""The emitter for short axes: DMA moves long, dense runs, and shuffles rearrange them."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering import tiles as builder
from stablehlo_lowering.ir.addressing import packed
from stablehlo_lowering.ir.addressing.index import Axis, Index
from stablehlo_lowering.ir.addressing.packed import Arrangement, Move, Window
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.fused.body import Expression, PackedTile, Store, TileShape
from stablehlo_lowering.kernels.fused.emitters.emitter import Axes, Emitter, Patch
from stablehlo_lowering.kernels.fused.packing import Packing
from stablehlo_lowering.tiles import Buffer, Tile, elementwise
from stablehlo_lowering.tiles.elementwise import Lanes


class PackedEmitter(Emitter):
    """Every patch is one row, laid out as `kernels/fused/packing.py` plans."""

    kind = "packed"

    @staticmethod
    def takes(tile: TileShape) -> bool:
        return isinstance(tile, PackedTile)

    def adapt_tile(self, chosen: TileShape) -> TileShape:
        assert isinstance(chosen, PackedTile)
        self._plan = Packing(self.body, chosen)
        self._patterns: dict[tuple[Index, Arrangement], Tile] = {}
        self._picks: dict[Move, Tile] = {}
        self._fetched: dict[tuple[Value, Window], Lanes] = {}
        self._spread: dict[tuple[Tile, Axes], Lanes] = {}
        return chosen

    def shape(self, axes: Sequence[Axis]) -> tuple[int, ...]:
        return (self._layout(axes).lanes,) if axes else ()

    def loaded_axes(self, load: Expression) -> Axes:
        return self.axes_in(self._plan.spans[load])

    def span(self, reduction: Expression) -> Axes:
        return tuple(self.tile)

    def _layout(self, axes: Sequence[Axis]) -> Arrangement:
        return self._plan.layout(frozenset(axes))

    def hoist(
        self, stores: Sequence[Store], reductions: Sequence[Expression], moving: Sequence[Axis]
    ) -> None:
        super().hoist(stores, reductions, moving)
        plan = self._plan
        for x, axes in plan.broadcasts:
            if plan.is_invariant(x):
                self.spread_over(self.patches[x], self.axes_in(axes))
        for _, move in plan.shuffles():
            self._pattern(*move.pattern)
            if plan.has_fixed_picks(move):
                self.prepare(move.place)
                self._picked_lanes(move)
        for x in self.body.expressions:
            if x.kind == "iota" and plan.spans[x]:
                self._pattern(*self._counting(x.index, self.axes_in(x.axes)))

    # Memory.

    def load(self, buffer: Buffer, expression: Expression, axes: Axes) -> Lanes:
        value, window = expression.value, self._plan.windows[expression]
        skipped = self._missing(window, backwards=True)
        if (value, window) not in self._fetched:
            shape, strides, extent = self._transfer(window)
            tile = buffer.load(self.address(window.corner) + skipped, shape, strides, extent)
            self._fetched[value, window] = elementwise.widen(
                tile.reshape((window.lanes,)), value.dtype
            )
        return self._rearrange(self._fetched[value, window], self._plan.moves[expression], skipped)

    def store(self, buffer: Buffer, store: Store, patch: Patch) -> None:
        window = self._plan.windows[store]
        shape, strides, extent = self._transfer(window)
        tile = elementwise.narrow(self._rearrange(patch.lanes, self._plan.moves[store]))
        buffer.store(tile.reshape(shape), self.address(window.corner), strides, extent)

    def _transfer(
        self, window: Window
    ) -> tuple[tuple[int, ...], list[builder.Integer], list[builder.Integer]]:
        """The shape on chip, the strides in memory, and the part that is in range."""
        missing = self._missing(window, backwards=False) + self._missing(window, backwards=True)
        return (
            (*(self.tile[x] for x in window.rows), window.pitch),
            [*(self.coefficient(window.corner, x) for x in window.rows), 1],
            [*(self.extent[x] for x in window.rows), window.length - missing],
        )

    def _missing(self, window: Window, *, backwards: bool) -> builder.Integer:
        """What a ragged tile lacks of the end of a run or, if it walks backwards, of its start."""
        for axis, full in self.tile.items():
            stride = window.corner.terms.get(axis, 0) * (-1 if backwards else 1)
            if stride > 0 and axis not in window.rows and full < axis.size:
                return (full - self.extent[axis]) * stride
        return 0

    # Layouts.

    def spread_over(self, patch: Patch, axes: Axes) -> Lanes:
        if not patch.axes or patch.axes == axes:
            return patch.lanes.map(lambda x: x.splat(self.shape(axes)))
        key = patch.lanes.tile, axes
        if key not in self._spread:
            move = packed.between(self._layout(patch.axes), self._layout(axes))
            self._spread[key] = self._rearrange(patch.lanes, move)
        return self._spread[key]

    def finish(self, x: Expression, total: Patch) -> Patch:
        axes = tuple(axis for axis in total.axes if not axis.reduced)
        (lanes,), (pitch,) = self.shape(total.axes), self.shape(axes)
        rows = total.lanes.map(lambda tile: tile.reshape((lanes // pitch, pitch)))
        return Patch(elementwise.reduce(rows, x.op["kind"], 0), axes)

    def ramp(self, index: Index, axes: Axes, corner: Tile) -> Tile:
        return self._pattern(*self._counting(index, axes)) + corner if axes else corner

    def _counting(self, index: Index, axes: Axes) -> tuple[Index, Arrangement]:
        return Index({x: index.terms[x] for x in axes}), self._layout(axes)

    def _rearrange(self, lanes: Lanes, move: Move, skipped: builder.Integer = 0) -> Lanes:
        copies = move.copies
        if copies == 1:
            return lanes

        def rearranged(tile: Tile) -> Tile:
            if tile.element == "i1":  # Masks are packed, so their lanes have no address.
                return rearranged(tile.to("f32")).ne(0)
            if copies:
                runs = move.source_lanes // move.run
                shape, own = (
                    ((runs, copies, move.run), [0, 2]) if runs > 1 else ((copies, move.run), [1])
                )
                source = tile.reshape(tuple(shape[axis] for axis in own))
                return source.broadcast(shape, own).reshape((move.target.lanes,))
            picks = self._picked_lanes(move)
            if isinstance(skipped, Tile):
                picks = (picks - skipped.to("i32")).maximum(0)
            return tile.shuffle(picks)

        return lanes.map(rearranged)

    def _picked_lanes(self, move: Move) -> Tile:
        if move not in self._picks:
            lanes = self._pattern(*move.pattern) + move.place.offset
            axes = self.axes_in(frozenset(move.target.axes))
            for pick in packed.picks_of(move.place, self.tile):
                # Lanes of padding are clamped like the rest, so they too stay within the window.
                lanes += self.spread_over(self.starts[pick], axes).tile * move.place.terms[pick]
            self._picks[move] = lanes
        return self._picks[move]

    def _pattern(self, index: Index, layout: Arrangement) -> Tile:
        """The index at each lane. A lane of padding counts as one of the last elements."""
        if (index, layout) not in self._patterns:
            # Halfway between whole numbers, so that no rounding moves a quotient past one.
            rest, terms = self.k.iota(layout.lanes).to("f32") + 0.5, []
            for axis, length, stride in zip(*layout[:3], strict=True):
                position = (rest * (1 / stride)).floor()
                if axis in index.terms:
                    terms.append(position.minimum(length - 1).to("i32") * index.terms[axis])
                    if len(terms) == len(index.terms):
                        break
                rest -= position * stride
            zeros = [] if terms else [self.k.constant(0, "i32").splat((layout.lanes,))]
            first, *others = terms + zeros
            self._patterns[index, layout] = sum(others, first)
        return self._patterns[index, layout]
