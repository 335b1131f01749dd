"""The CTC lattice, forward and backward. `jax_npu._ops.ctc` has the recurrence in plain JAX.

A core takes one sample at a time and runs through its frames, with a position of the target in each
lane. A target longer than a tile is done in strips, which pass each other one value for each frame.
Work stops at the sample's own lengths, which are read on the device.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile
from stablehlo_lowering.tiles.spans import Span, for_each_tile, span

_LOWEST = float(np.finfo(np.float32).min)
_SPARE_ROWS = 8  # Labels of other tiles land there, since a branch would copy the whole tile.


@dataclass(frozen=True)
class Lattice:
    """Log-probabilities are [batch, frames, samples, classes]; labels [batch, samples, width].

    The arrays over the lattice are [batch, frames + 1, samples, width].
    """

    batch: int
    frames: int
    samples: int
    classes: int
    width: int
    lanes: int  # The positions in a strip.

    @property
    def strips(self) -> int:
        return ceil_divide(self.width, self.lanes)

    def _for_each_strip(
        self,
        k: KernelBuilder,
        targets: Sequence[Buffer],
        borders: Buffer,
        body: Callable[[_Sample, _Strip], None],
        reverse: bool,
    ) -> None:
        def run(b: Span, n: Span) -> None:
            sample = _Sample(k, self, b.start, n.start, *targets)
            last = sample.length // self.lanes
            k.loop(
                0,
                last + 1,
                lambda i: body(sample, _Strip(sample, last - i if reverse else i, borders)),
            )

        for_each_tile(k, (self.batch, self.samples), (1, 1), run)


@dataclass(frozen=True)
class Forward(Lattice):
    name: ClassVar[str] = "ctc"

    def write(self, k: KernelBuilder, log_probs: Buffer, *buffers: Buffer) -> None:
        *targets, losses, closing_odds, staying_odds, borders = buffers

        def run(sample: _Sample, strip: _Strip) -> None:
            emissions = _Emissions(sample, log_probs, [strip.blanks(), strip.labels])

            def close(t: Tile, blank: Tile, label: Tile) -> Tile:
                closed, odds = _log_add(strip.from_previous(t, label), blank)
                strip.store(closing_odds, t, odds)
                return closed

            def step(t: Tile, blank: Tile, label: Tile) -> list[Tile]:
                closed = close(t, blank, label)
                inside, odds = _log_add(label, strip.repeats.select(blank, closed))
                strip.store(staying_odds, t, odds)
                of_blank, of_label = emissions.at(t)
                return [closed + of_blank, inside + of_label]

            never = k.constant(-math.inf, "f32").splat((self.lanes,))
            start = [strip.position.eq(0).select(0, never), never]
            closed = close(sample.frames, *k.loop(0, sample.frames, step, start))
            with k.when(strip.is_last):
                losses.store(-closed[sample.length - strip.start], sample.index)

        self._for_each_strip(k, targets, borders, run, reverse=False)


@dataclass(frozen=True)
class Backward(Lattice):
    name: ClassVar[str] = "ctc_backward"

    def write(self, k: KernelBuilder, seeds: Buffer, *buffers: Buffer) -> None:
        """Writes how much of the seed passes through each state: its occupancy."""
        closing_odds, staying_odds, *targets, blanks, labels, borders = buffers

        def run(sample: _Sample, strip: _Strip) -> None:
            def reopen(t: Tile, closed: Tile) -> tuple[Tile, Tile]:
                by_label, by_blank = _divide(closed, strip.load(closing_odds, t))
                return by_blank, strip.from_next(t, by_label)

            def step(done: Tile, blank: Tile, label: Tile) -> list[Tile]:
                t = sample.frames - 1 - done
                strip.store(blanks, t, blank)
                strip.store(labels, t, label)
                stayed, entered = _divide(label, strip.load(staying_odds, t))
                by_blank, by_label = reopen(t, blank + strip.repeats.select(0, entered))
                return [by_blank + strip.repeats.select(entered, 0), by_label + stayed]

            is_end = strip.position.eq(sample.length.to("i32"))
            final = is_end.select(seeds.read(sample.index), 0)
            k.loop(0, sample.frames, step, reopen(sample.frames, final))

        self._for_each_strip(k, targets, borders, run, reverse=True)


@dataclass(frozen=True)
class ByClass(Lattice):
    name: ClassVar[str] = "ctc_by_class"

    def write(self, k: KernelBuilder, blanks: Buffer, labels: Buffer, *buffers: Buffer) -> None:
        """Adds up the occupancies of each class.

        The lanes run along the frames, so a label that occurs twice is simply added twice.
        """
        *targets, gradient = buffers
        capacity = k.target.buffer_bytes // 24
        rows = bucket(self.classes + _SPARE_ROWS, 32, capacity // 16)
        frames = bucket(self.frames, 16, min(capacity // rows, capacity // 2 // self.lanes))
        classes = rows - _SPARE_ROWS

        def run(b: Span, n: Span, t: Span, c: Span) -> None:
            sample = _Sample(k, self, b.start, n.start, *targets)
            real_frames = (sample.frames - t.start).minimum(t.length)

            def add(total: Tile, position: Tile, addend: Tile) -> Tile:
                row = sample.label(position).to("index") - c.start
                row = (row < 0).select(classes, row.minimum(classes))
                return total.updated(row, total[row] + addend)

            def add_strip(start: Tile, total: Tile) -> Sequence[Tile]:
                count = span(start, sample.length + 1, self.lanes).length

                def load(occupancies: Buffer) -> Tile:
                    offset, strides = sample.state(t.start, start), (sample.step, 1)
                    extent = (real_frames, count)
                    return occupancies.load(offset, (frames, self.lanes), strides, extent, pad=0)

                # The position after the last label holds the blank's class.
                total = add(total, sample.length, load(blanks).reduce("add", 1))
                by_position = load(labels).transpose((1, 0))
                return k.loop(0, count, lambda s, x: [add(x, start + s, by_position[s])], [total])

            positions = (real_frames > 0).select(sample.length + 1, 0)
            zeros = k.constant(0, "f32").splat((rows, frames))
            (total,) = k.loop(0, positions, add_strip, [zeros], self.lanes)
            gradient.store(
                total.transpose((1, 0)).to(gradient.element),
                sample.row(t.start) + c.start,
                (k.size(self.samples * self.classes), 1),
                (t.length, c.length),
            )

        shape = (self.batch, self.samples, self.frames, self.classes)
        for_each_tile(k, shape, (1, 1, frames, classes), run)


class _Sample:
    """One sample's lengths, and where its data lies."""

    def __init__(
        self,
        k: KernelBuilder,
        sizes: Lattice,
        b: Tile,
        n: Tile,
        labels: Buffer,
        frame_counts: Buffer,
        label_counts: Buffer,
    ) -> None:
        self.k, self.sizes, self.labels = k, sizes, labels
        samples, frames, width = map(k.size, (sizes.samples, sizes.frames, sizes.width))
        self.index = b * samples + n
        self.frames = frame_counts.read(self.index).to("index").likely(sizes.frames)
        self.length = label_counts.read(self.index).to("index").likely(sizes.width - 1)
        self.first_label = self.index * width
        self.step = samples * width
        self._first_state = b * (frames + 1) * self.step + n * width
        classes = k.size(sizes.classes)
        self._row_step = samples * classes
        self._first_row = b * frames * self._row_step + n * classes

    def label(self, position: Tile) -> Tile:
        return self.labels.read(self.first_label + position)

    def state(self, t: Tile, position: Tile) -> Tile:
        """The offset in an array over the lattice."""
        return self._first_state + position + t * self.step

    def row(self, t: Tile) -> Tile:
        """The offset of a frame's log-probabilities."""
        return self._first_row + t * self._row_step


class _Strip:
    """The positions of a sample that one tile holds."""

    def __init__(self, sample: _Sample, number: Tile, borders: Buffer) -> None:
        k, sizes = sample.k, sample.sizes
        self._sample, self._borders, self._lanes = sample, borders, sizes.lanes
        self._is_alone = sizes.strips == 1
        self.start, count = span(number * sizes.lanes, sample.length + 1, sizes.lanes)
        self._extent = (count,)
        self.is_last = self.start + count > sample.length
        self._border_length = k.size(sizes.frames + 1)
        self._border = (sample.index * k.size(sizes.strips + 1) + number) * self._border_length

        lane = k.iota(sizes.lanes)
        self.position = lane + self.start.to("i32")
        self._is_first_lane = lane.eq(0)
        self._before, self._after = ((lane + by) & sizes.lanes - 1 for by in (-1, 1))
        offset = sample.first_label + self.start
        self.labels = sample.labels.load(offset, (sizes.lanes,), extent=self._extent, pad=0)
        earlier = (self.start > 0).select(sample.label((self.start - 1).maximum(0)), -1)
        earlier = self._is_first_lane.select(earlier, self.labels.shuffle(self._before))
        self.repeats = self.labels.eq(earlier)

    def blanks(self) -> Tile:
        return self._sample.label(self._sample.length).splat((self._lanes,))

    def load(self, buffer: Buffer, t: Tile) -> Tile:
        offset = self._sample.state(t, self.start)
        return buffer.load(offset, (self._lanes,), extent=self._extent, pad=0)

    def store(self, buffer: Buffer, t: Tile, x: Tile) -> None:
        buffer.store(x, self._sample.state(t, self.start), extent=self._extent)

    def from_previous(self, t: Tile, x: Tile) -> Tile:
        """Gives each position the log-probability at the one before it."""
        return self._hand_over(t, x.shuffle(self._before), 0, self.start > 0, -math.inf)

    def from_next(self, t: Tile, x: Tile) -> Tile:
        """Gives each position the occupancy at the one after it."""
        return self._hand_over(t, x, 1, ~self.is_last, 0).shuffle(self._after)

    def _hand_over(self, t: Tile, x: Tile, side: int, has_neighbour: Tile, edge: float) -> Tile:
        """Leaves lane 0 at one border, and replaces it from the other: the lower at `side` 0."""
        if self._is_alone:
            return self._is_first_lane.select(edge, x)
        inward, outward = (self._border + self._border_length * s + t for s in (side, 1 - side))
        arrived = self._borders.load(inward, x.shape, extent=(1,))
        self._borders.store(x, outward, extent=(1,))
        return self._is_first_lane.select(has_neighbour.select(arrived, edge), x)


class _Emissions:
    """Picks the log-probabilities of some tiles of classes out of each frame."""

    def __init__(self, sample: _Sample, log_probs: Buffer, wanted: Sequence[Tile]) -> None:
        k, classes = sample.k, sample.sizes.classes
        self._sample, self._log_probs, self._wanted = sample, log_probs, wanted
        self._lanes = bucket(classes, 256, k.target.buffer_bytes // 24)
        self._classes = k.size(classes)
        self._is_whole = classes <= self._lanes

    def at(self, t: Tile) -> Sequence[Tile]:
        def pick(start: Tile, lanes: Sequence[Tile]) -> list[Tile]:
            extent = (span(start, self._classes, self._lanes).length,)
            row = self._log_probs.load(self._sample.row(t) + start, (self._lanes,), extent=extent)
            return [row.to("f32").shuffle(x) for x in lanes]

        def pick_more(start: Tile, *picked: Tile) -> list[Tile]:
            lanes = [x - start.to("i32") for x in self._wanted]
            found = pick(start, [x.maximum(0).minimum(self._lanes - 1) for x in lanes])
            return [(x >= 0).select(*both) for x, *both in zip(lanes, found, picked, strict=True)]

        k = self._sample.k
        if self._is_whole:
            return pick(k.constant(0, "index"), self._wanted)
        nothing = [k.constant(0, "f32").splat(x.shape) for x in self._wanted]
        return k.loop(0, self._classes, pick_more, nothing, self._lanes)


def _log_add(a: Tile, b: Tile) -> tuple[Tile, Tile]:
    """Returns `log(exp(a) + exp(b))` and the log-odds of `a`; neither is NaN at `-inf`."""
    odds = a - b.maximum(_LOWEST)
    return a.maximum(b) + ((-abs(odds)).exp() + 1).log(), odds


def _divide(whole: Tile, odds: Tile) -> tuple[Tile, Tile]:
    """Splits `whole` between the two terms of a `_log_add`."""
    first = whole / ((-odds).exp() + 1)
    return first, whole - first
