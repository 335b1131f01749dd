"""Attention of a few queries over a long cache, on the cube, with a running softmax."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar, Literal

from stablehlo_lowering.ir.sizes import floor_power, round_up
from stablehlo_lowering.kernels.attention.online_softmax import Peak, overlap_shares
from stablehlo_lowering.target.chips import CUBE_SIDE
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile
from stablehlo_lowering.tiles.elementwise.exponentials import tanh

_KEY_UNIT = 32
_BYTES_PER_SCORE = 11  # Of a vector core's buffer.


@dataclass(frozen=True)
class DecodingKernel:
    """Each of a batch of sequences has `rows` queries, and `length` positions of keys and values.

    A position holds one key for each of the `heads`, and the rows are those heads' queries in turn.
    A mask has a 1 for each position that it shows: in one row, or with one head, in each. Only the
    tiles within its span, a first position and a stop, are read. Each row of a mask has a
    fill, which is 0 unless the program masks that whole row.

    With several `parts`, each takes a share of the span. If the kernel has three results, it gives
    the sums undivided, their maxima in the same shape, so that one kernel can join the parts, and
    their divisors. Results have a multiple of 16 rows, since storing a part of a tile would idle
    one of the two vector cores.
    """

    name: ClassVar[str] = "decoding_attention"
    batch: tuple[tuple[int, ...], ...]  # A size; strides of the keys, values and masks.
    rows: int
    heads: int
    mask_rows: int
    length: int
    positions: int  # In a tile, if the buffer has room.
    widths: tuple[int, int]  # Of a key and of a value.
    pitches: tuple[int, ...]  # From one to the next.
    scale: float
    cap: float | None  # If given, a scaled score s becomes cap * tanh(s).
    empty_rows: Literal["add", "select"] | None  # How a fill meets the scores, if any is not 0.
    parts: int
    is_selective: bool  # Whether a last operand has a 0 for each sequence that is to be left out.

    def write(
        self,
        k: KernelBuilder,
        queries: Buffer,
        keys: Buffer,
        values: Buffer,
        key_offset: Buffer,
        value_offset: Buffer,
        masks: Buffer,
        spans: Buffer,
        fills: Buffer,
        *others: Buffer,
    ) -> None:
        results = others[self.is_selective :]
        rows, (key_width, value_width) = round_up(self.rows, CUBE_SIDE), self.widths
        room = k.target.buffer_bytes // (_BYTES_PER_SCORE * rows * self.heads)
        fewest = _KEY_UNIT // math.gcd(_KEY_UNIT, self.heads)
        positions = min(self.positions, floor_power(max(room, fewest)))
        tile = positions * self.heads
        length, key_pitch, value_pitch, parts = map(
            k.size, (self.length, *self.pitches, self.parts)
        )
        batch = [tuple(map(k.size, axis)) for axis in self.batch]

        def by_row(x: Tile, width: int) -> Tile:
            return x.broadcast((rows, width), [0])

        def run(task: Tile) -> None:
            sequence, part = task // parts, task % parts
            starts = [x.read(0).to("index") for x in (key_offset, value_offset)]
            starts, rest = [*starts, k.constant(0, "index")], sequence
            for size, *strides in reversed(batch):
                starts = [x + rest % size * y for x, y in zip(starts, strides, strict=True)]
                rest //= size
            key_start, value_start, mask = starts
            begin, end = (spans.read(2 * mask + i).to("index") for i in range(2))
            tiles = (end.likely(self.length) - begin.likely(0) + (positions - 1)) // positions
            if self.is_selective:
                tiles = (others[0].read(sequence) > 0).likely(0).select(tiles, 0)
            first, stop = (tiles * (part + i) // parts for i in range(2))
            place, extent = sequence * (self.rows * key_width), (self.rows, key_width)
            query = queries.load(place, (rows, key_width), (key_width, 1), extent)
            if self.mask_rows == 1:
                fill = fills.read(mask)
            else:
                fill = fills.load(mask * self.rows, (rows,), extent=(self.rows,))
            # The last tile steps back to fit. It shares these positions with the one before.
            shared = length - positions, begin + (tiles - 1) * positions

            def advance(i: Tile, peak: Tile, total: Tile, mixed: Tile) -> list[Tile]:
                at = (begin + i * positions).minimum(shared[0])
                place = key_start + at * self.heads * key_pitch
                key = keys.load(place, (tile, key_width), (key_pitch, 1))
                scores = k.dot(query, key.to(query.element).transpose((1, 0)))
                scores *= k.argument(self.scale, "f32")
                if self.cap is not None:
                    scores = tanh(scores) * k.argument(self.cap, "f32")
                if self.empty_rows == "add":
                    scores += by_row(fill, tile)
                elif self.empty_rows == "select":
                    scores = by_row(fill, tile).eq(0).select(scores, by_row(fill, tile))
                place = mask * self.mask_rows * length + at
                shown = self._shown(k, masks, (place, length), (rows, tile))
                scores = shown.select(scores, -math.inf)
                peak, shift, decay = Peak.after(peak, scores)
                weights = (scores - by_row(shift, tile)).exp()
                low, high = ((x - at) * self.heads for x in shared)
                weights *= overlap_shares(k, low, high, (rows, tile))
                total = total * decay + weights.reduce("add", 1)
                place = value_start + at * self.heads * value_pitch
                value = values.load(place, (tile, value_width), (value_pitch, 1))
                more = k.dot(weights.to(query.element), value.to(query.element))
                return [peak, total, mixed * by_row(decay, value_width) + more]

            firsts = (-math.inf, (rows,)), (0, (rows,)), (0, (rows, value_width))
            carries = [k.constant(x, "f32").splat(shape) for x, shape in firsts]
            peak, total, mixed = k.loop(first, stop, advance, carries)
            where = task * (rows * value_width), (value_width, 1)
            if len(results) == 1:
                results[0].store(mixed / by_row(total, value_width), *where)
            else:
                sums, peaks, totals = results
                sums.store(mixed, *where)
                peaks.store(by_row(peak, value_width), *where)
                totals.store(total, task * rows)

        k.deal(math.prod(size for size, *_ in self.batch) * self.parts, run)

    def _shown(
        self, k: KernelBuilder, masks: Buffer, window: tuple[Tile, Tile], shape: tuple[int, int]
    ) -> Tile:
        """Whether each query sees each key."""
        (rows, tile), (place, pitch) = shape, window
        if self.mask_rows > 1:
            return masks.load(place, shape, (pitch, 1), (self.rows, tile)).to("f32") > 0
        lanes = k.iota(tile).to("f32")
        positions = _quotients(lanes, self.heads)
        count = tile // self.heads
        flags = masks.load(place, (round_up(count, CUBE_SIDE),), extent=(count,)).to("f32")
        if self.heads > 1:
            flags = flags.shuffle(positions.to("i32"))
        owners = (flags > 0).select(lanes - positions * self.heads, -1)
        heads = _quotients(k.iota(rows).to("f32"), self.rows // self.heads)
        return owners.broadcast(shape, [1]).eq(heads.broadcast(shape, [0]))


def _quotients(numbers: Tile, divisor: int) -> Tile:
    """Divides small whole numbers in f32, rounding down."""
    return ((numbers + 0.5) * (1 / divisor)).floor()
