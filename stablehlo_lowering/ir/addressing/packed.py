"""Where elements lie in a packed tile, which is one row with no padding between its short axes.

Memory is read and written through windows of long, dense runs. A shuffle on chip then takes the
elements from a window's order to a tile's, or from one tile's order to another's.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from stablehlo_lowering.ir.addressing.domain import row_major_strides
from stablehlo_lowering.ir.addressing.index import Atom, Axis, Digit, Dynamic, Index, axes_of
from stablehlo_lowering.ir.sizes import round_up
from stablehlo_lowering.target.chips import BLOCK_BYTES

_MOST_ROW_AXES = 2  # One DMA walks so many axes beside the contiguous one.
# Gaps are read through if the run then is at most so many times as long, or is very short anyway.
_MOST_WASTE, _SHORT_RUN = 4, 16


class Arrangement(NamedTuple):
    """The order of a packed tile's elements among its lanes.

    Lanes after the last element, and after each run of a window, are padding.
    """

    axes: tuple[Axis, ...]  # Outermost first.
    lengths: tuple[int, ...]
    strides: tuple[int, ...]
    lanes: int

    @property
    def place(self) -> Index:
        return Index(dict(zip(self.axes, self.strides, strict=True)))


def arrange(
    axes: Collection[Axis], tile: Mapping[Axis, int], planes: Collection[Axis]
) -> Arrangement:
    """Puts the axes in `planes` first, the reduced ones foremost. They step by whole blocks."""
    leading = sorted((x for x in tile if x in axes and x in planes), key=lambda x: not x.reduced)
    rest = [x for x in tile if x in axes and x not in planes]
    outer, inner = [tile[x] for x in leading], [tile[x] for x in rest]
    pitch = round_up(math.prod(inner), BLOCK_BYTES)
    strides = [*(pitch * x for x in row_major_strides(outer)), *row_major_strides(inner)]
    return Arrangement(
        (*leading, *rest), (*outer, *inner), tuple(strides), math.prod(outer) * pitch
    )


class Move(NamedTuple):
    """Fills `target` from a tile of `source_lanes`, in which each element lies at `place`."""

    place: Index
    source_lanes: int
    target: Arrangement

    @property
    def copies(self) -> int | None:
        """How often the target repeats each `run` of the source, if that is all there is to it."""
        axes, lengths, strides, lanes = self.target
        copies = math.prod(
            n for x, n in zip(axes, lengths, strict=True) if x not in self.place.terms
        )
        run = self.run
        expected: dict[Atom, int] = {
            axis: stride if stride < run else stride // copies
            for axis, stride in zip(axes, strides, strict=True)
            if not run <= stride < run * copies
        }
        is_whole = run % BLOCK_BYTES == 0 and run * copies in (lanes, *strides)
        fits = is_whole and lanes == copies * self.source_lanes
        return copies if fits and self.place == Index(expected) else None

    @property
    def run(self) -> int:
        """The lanes between one copy of an element and the next."""
        steps = zip(self.target.axes, self.target.strides, strict=True)
        return min((n for x, n in steps if x not in self.place.terms), default=self.target.lanes)

    @property
    def pattern(self) -> tuple[Index, Arrangement]:
        """The part of the shuffle's lanes that is the same for every tile."""
        return Index(
            {x: c for x, c in self.place.terms.items() if isinstance(x, Axis)}
        ), self.target


def between(source: Arrangement, target: Arrangement) -> Move:
    return Move(source.place, source.lanes, target)


class Window(NamedTuple):
    """What one DMA moves for a tile: a run of `length` from `corner`, for each place in `rows`."""

    corner: Index
    rows: tuple[Axis, ...]
    length: int
    pitch: int  # From one run to the next on chip.
    lanes: int

    def place(self, index: Index, tile: Mapping[Axis, int]) -> Index:
        """Where on chip the elements at `index` lie."""
        terms = dict(_within(index, tile))
        outer = row_major_strides([tile[x] for x in self.rows])
        terms.update({x: self.pitch * n for x, n in zip(self.rows, outer, strict=True)})
        return Index(terms, index.offset - self.corner.offset)

    def layout(self, index: Index, tile: Mapping[Axis, int]) -> Arrangement:
        """The order on chip of the elements at `index`, which must fill the window."""
        strides = self.place(index, tile).terms
        axes = sorted((x for x in tile if x in strides), key=lambda x: -strides[x])
        lengths = tuple(tile[x] for x in axes)
        return Arrangement(tuple(axes), lengths, tuple(strides[x] for x in axes), self.lanes)


def is_packable(index: Index, tile: Mapping[Axis, int]) -> bool:
    """Whether every tile sees the same pattern, apart from what data picks."""
    return not any(isinstance(atom, Digit) for atom, _ in _within(index, tile))


def picks_of(index: Index, tile: Mapping[Axis, int]) -> list[Dynamic]:
    """The data-dependent parts of an index that vary within the tile."""
    return [atom for atom, _ in _within(index, tile) if isinstance(atom, Dynamic)]


def load_window(indices: Sequence[Index], tile: Mapping[Axis, int], itemsize: int) -> Window:
    """The window that holds all of some indices, which differ only in their offsets."""
    offsets = [x.offset for x in indices]
    first, length = min(offsets), max(offsets) - min(offsets) + 1
    rest = _within(indices[0], tile)
    while rest:
        atom, stride = rest[0]
        fit_rows = len(rest) <= _MOST_ROW_AXES and all(
            isinstance(x, Axis) and c > 0 for x, c in rest
        )
        if fit_rows and stride > max(_MOST_WASTE * length, _SHORT_RUN):
            break
        reach = stride * (_count(atom, tile) - 1)
        first, length, rest = first + min(reach, 0), length + abs(reach), rest[1:]
    return _window(Index(indices[0].terms, first), rest, length, tile, itemsize)


def store_window(index: Index, tile: Mapping[Axis, int], itemsize: int) -> Window | None:
    """The window of just the elements at the index, or None if one DMA cannot write those."""
    length, rest = 1, _within(index, tile)
    if not all(isinstance(x, Axis) and c > 0 for x, c in rest):
        return None
    while rest and rest[0][1] == length:
        length, rest = length * _count(rest[0][0], tile), rest[1:]
    return _window(index, rest, length, tile, itemsize) if len(rest) <= _MOST_ROW_AXES else None


def _window(
    start: Index,
    outside: Sequence[tuple[Atom, int]],
    length: int,
    tile: Mapping[Axis, int],
    itemsize: int,
) -> Window:
    picks = picks_of(start, tile)
    corner = Index({x: c for x, c in start.terms.items() if x not in picks}, start.offset)
    rows = tuple(x for x, _ in reversed(outside) if isinstance(x, Axis))
    pitch = round_up(length, BLOCK_BYTES // itemsize if rows else BLOCK_BYTES)
    return Window(corner, rows, length, pitch, pitch * math.prod(tile[x] for x in rows))


def _within(index: Index, tile: Mapping[Axis, int]) -> list[tuple[Atom, int]]:
    """The terms that vary within the tile, with the shortest stride first."""
    terms = (term for term in index.terms.items() if not axes_of(term[0]).isdisjoint(tile))
    return sorted(terms, key=lambda term: abs(term[1]))


def _count(atom: Atom, tile: Mapping[Axis, int]) -> int:
    assert not isinstance(atom, Digit)
    return tile[atom] if isinstance(atom, Axis) else atom.limit + 1
