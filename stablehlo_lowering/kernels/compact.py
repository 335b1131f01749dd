"""Lists the positions at which a mask is set."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import I32
from stablehlo_lowering.ir.graph import Type, Value
from stablehlo_lowering.ir.sizes import bucket, ceil_divide, round_up
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile
from stablehlo_lowering.tiles.selections import compress

_TILE = 4096


def set_positions(mask: Value, result: Type, target: Target) -> Value:
    """Past the last set element, each row of the result holds the mask's length."""
    rows, length, size = math.prod(mask.shape[:-1]), mask.shape[-1], result.shape[-1]
    mask = ops.reshape(mask, (rows, length))
    piece = round_up(ceil_divide(length, max(target.vector_cores // rows, 1)), _TILE)
    pieces = ceil_divide(length, piece)
    counts = ops.full((), 0, I32)
    if pieces > 1:
        whole = ops.view(mask, (rows, pieces - 1, piece), (0, 0), [(0, 1), (1, piece), (1, 1)])
        counts = ops.reduce(ops.convert(whole, I32), "add", [2])
    types = [Type((rows, size), I32), Type((rows,), I32)]
    columns, totals = ops.call_kernel(_Compact(rows, length, piece, size), [mask, counts], types)
    is_found = ops.iota(columns.shape, 1) < ops.broadcast(totals, columns.shape, [0])
    return ops.reshape(
        ops.convert(ops.select(is_found, columns, length), result.dtype), result.shape
    )


@dataclass(frozen=True)
class _Compact:
    """For each row of a [rows, length] mask, stores the first `size` columns that are set, and how
    many are set in all. The rest of a row's `size` results are not written.

    A task takes a `piece` of a row. `counts[row, p]` has the number set in each piece but the last.
    """

    name: ClassVar[str] = "compact"
    rows: int
    length: int
    piece: int
    size: int

    def write(
        self, k: KernelBuilder, mask: Buffer, counts: Buffer, columns: Buffer, totals: Buffer
    ) -> None:
        lanes = bucket(self.piece, 256, k.target.buffer_bytes // 32)
        pieces = ceil_divide(self.length, self.piece)
        length, piece, size, piece_count = map(k.size, (self.length, self.piece, self.size, pieces))

        def run(task: Tile) -> None:
            row, place = task // piece_count, task % piece_count
            stop = ((place + 1) * piece).minimum(length)

            def visit(left: Tile, done: Tile) -> list[Tile]:
                extent = [(stop - left).minimum(lanes)]
                is_set = mask.load(row * length + left, (lanes,), extent=extent, pad=0).to("i1")
                found, count = compress(k.iota(lanes) + left.to("i32"), is_set, k.target)
                stored = count.minimum(size - done).likely(lanes * min(self.size / self.length, 1))
                with k.when(stored > 0):
                    columns.store(found, row * size + done, extent=[stored])
                return [done + count]

            def add(i: Tile, total: Tile) -> list[Tile]:
                return [total + counts.read(row * (piece_count - 1) + i).to("index")]

            before = k.loop(0, place, add, [k.constant(0, "index")])
            (total,) = k.loop(place * piece, stop, visit, before, lanes)
            with k.when(place.eq(piece_count - 1)):
                totals.store(total.to("i32"), row)

        k.spread(self.rows * pieces, run)
