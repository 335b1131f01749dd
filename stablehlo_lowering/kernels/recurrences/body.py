"""A whole counted loop. Each core takes strips of the lanes through every trip."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.ir.graph import Op, Value
from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.kernels.recurrences.separation import Recurrence, Slot
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile, elementwise
from stablehlo_lowering.tiles.elementwise import Lanes
from stablehlo_lowering.tiles.loops import unshared
from stablehlo_lowering.tiles.tile import Integer

_MIN_LANES = 64
_TEMPORARIES = 12  # Tiles, beside those that hold state or are on their way to or from memory.


@dataclass(frozen=True)
class RecurrenceKernel:
    """Its results are the last values of the buffers in `changed`."""

    name: ClassVar[str] = "recurrence"
    recurrence: Recurrence
    count: int
    changed: tuple[int, ...]

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        lanes, step, state, writes = self.recurrence
        results = dict(zip(self.changed, buffers[len(buffers) - len(self.changed) :], strict=True))
        slots = [*state, *writes, *(op["slot"] for op in step.ops if op.name == "read")]
        tiles = 3 * sum(x.has_lanes for x in slots) + _TEMPORARIES
        share = ceil_divide(lanes, k.target.vector_cores)
        width = bucket(share, _MIN_LANES, max(k.target.buffer_bytes // (4 * tiles), _MIN_LANES))
        trips, all_lanes = k.size(self.count), k.size(lanes)

        def run(task: Tile) -> None:
            strip = _Strip(k, buffers, task * width, width, all_lanes)
            self._run(strip, trips, results)

        k.spread(ceil_divide(lanes, width), run)

    def _run(self, strip: _Strip, trips: Tile, results: dict[int, Buffer]) -> None:
        _, step, state, writes = self.recurrence
        trip_number, *carries = step.parameters
        known: dict[Value, Lanes] = {}
        in_loop = []
        for op in step.ops:
            if all(x in known for x in op.operands):
                known[op.result] = strip.evaluate(op, known)
            else:
                in_loop.append(op)

        def advance(trip: Tile, *carried: Tile) -> list[Tile]:
            known[trip_number] = Lanes(trip.to("i32"), dtypes.I32)
            known.update(
                {x: _from_carry(y, x.dtype) for x, y in zip(carries, carried, strict=True)}
            )
            for op in in_loop:
                known[op.result] = strip.evaluate(op, known)
            given = [known[x] for x in step.results]
            values, shifts = given[len(state) :: 2], given[len(state) + 1 :: 2]
            for slot, value, shift in zip(writes, values, shifts, strict=True):
                strip.write(results[slot.buffer], slot, value, shift.tile.to("index"))
            pairs = zip(given, carried, strict=False)
            return unshared([_to_carry(new).splat(old.shape) for new, old in pairs])

        first = [strip.read(slot, x.dtype) for slot, x in zip(state, carries, strict=True)]
        last = strip.k.loop(0, trips, advance, [_to_carry(x) for x in first])
        for slot, x, tile in zip(state, carries, last, strict=True):
            strip.write(results[slot.buffer], slot, _from_carry(tile, x.dtype))


class _Strip:
    """The lanes from `first` on. What is the same in all lanes is a scalar."""

    def __init__(
        self, k: KernelBuilder, buffers: Sequence[Buffer], first: Tile, width: int, lanes: Tile
    ) -> None:
        self.k, self._buffers, self._first, self._shape = k, buffers, first, (width,)
        self._extent = ((lanes - first).minimum(width),)

    def evaluate(self, op: Op, known: dict[Value, Lanes]) -> Lanes:
        operands = [replace(known[x], extent=self._extent) for x in op.operands]
        if op.name == "constant":
            return elementwise.literal(self.k.writer, ops.splat_value(op.result))
        if op.name == "read":
            return self.read(op["slot"], op.result.dtype, operands[0].tile.to("index"))
        return elementwise.apply(op.name, operands, op.result.dtype, op.attrs)

    def read(self, slot: Slot, dtype: DType, shift: Integer = 0) -> Lanes:
        buffer, offset = self._buffers[slot.buffer], shift + slot.offset
        if not slot.has_lanes:
            return elementwise.widen(buffer.read(offset), dtype)
        tile = buffer.load(self._first + offset, self._shape, extent=self._extent)
        return elementwise.widen(tile, dtype)

    def write(self, buffer: Buffer, slot: Slot, value: Lanes, shift: Integer = 0) -> None:
        tile, offset = elementwise.narrow(value), shift + slot.offset
        if slot.has_lanes:
            buffer.store(tile.splat(self._shape), self._first + offset, extent=self._extent)
        else:
            with self.k.when(self._first.eq(0)):
                buffer.store(tile, offset)


def _to_carry(x: Lanes) -> Tile:
    """A mask's lanes are packed, so a loop carries it as integers."""
    return x.tile.to("i32") if x.dtype == dtypes.BOOL else elementwise.exact(x).tile


def _from_carry(tile: Tile, dtype: DType) -> Lanes:
    return Lanes(tile.to("i1") if dtype == dtypes.BOOL else tile, dtype)
