"""Turns the positions of a `get` or `set` into a `load` or `store` that stays inside its array."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from stablehlo_lowering.ir import dtypes, in_kernel, ops
from stablehlo_lowering.ir.affine import Affine
from stablehlo_lowering.ir.dtypes import BOOL, I32, I64
from stablehlo_lowering.ir.graph import Type, Value, replay
from stablehlo_lowering.kernels.pallas.call import Ref
from stablehlo_lowering.kernels.pallas.ranges import Ranges


class Window:
    """The lanes at `positions` in the block of `ref` that starts at `corner`.

    As in `interpret=True`, a block or a slice that lies outside is moved back in. Under a mask,
    and past the array's edge in its last block, such lanes are left out instead.
    """

    def __init__(
        self,
        ref: Ref,
        corner: Sequence[Value],
        positions: Sequence[Value],
        mask: Value | None,
        shape: tuple[int, ...],
        ranges: Ranges,
    ) -> None:
        self._ref, self._mask, self._shape, self._ranges = ref, mask, shape, ranges
        self._offset = ops.full((), 0, I64)
        self._strides = [0] * len(shape)
        self._extent = [ops.full((), n, I32) for n in shape]
        self._indices: list[tuple[Value, int]] = []
        self._conditions: list[Value] = []  # That a lane lies inside the block and the array.
        self.corner = [self._placed(axis, x) for axis, x in enumerate(corner)]
        # Along each axis of the block, the positions as they end up, if they are evenly spaced.
        self.positions = [self._walk(axis, x) for axis, x in enumerate(positions)]

    def _placed(self, axis: int, corner: Value) -> Value:
        last, block = self._ref.type.shape[axis] - 1, self._ref.block[axis]
        if axis in self._ref.padding:
            return corner.maximum(-self._ref.padding[axis]).minimum(last + 1)
        return corner.maximum(0).minimum(last // block * block)

    def _walk(self, axis: int, position: Value) -> Affine | None:
        corner, block = self.corner[axis], self._ref.block[axis]
        length, *inner = self._ref.type.shape[axis:]
        pitch = math.prod(inner)
        limit = (length - corner).minimum(block)
        form = self._ranges.wrapping(position)
        start = None if form is None else self._start(form, block, limit)
        if form is None or start is None or self._ranges[corner][0] < 0:
            if self._mask is None:
                position = position.maximum(0).minimum(block - 1)
            index = position + corner
            self._conditions += [position >= 0, position < limit, index >= 0]
            self._indices.append((index.minimum(limit + corner - 1).maximum(0), pitch))
            return None
        for walked, step in form.steps.items():
            self._strides[walked] += step * pitch
            self._cut(walked, limit - start, step)
        self._conditions.append(start < limit)
        self._offset += ops.convert(corner + start.minimum(limit - 1), I64) * pitch
        return (self._ranges.wrapping(start) or Affine()) + Affine(0, dict(form.steps.items()))

    def _start(self, form: Affine, block: int, limit: Value) -> Value | None:
        """The first position, unless the lanes that lie inside may be other than the first few."""
        if any(step < 0 for step in form.steps.values()):
            return None
        start = form.start()
        reach = sum(step * (self._shape[axis] - 1) for axis, step in form.steps.items())
        if self._mask is None:
            start = start.minimum(block - 1 - reach).maximum(0)
        low, high = self._ranges[start]
        is_box = len(form.steps) <= 1 or high + reach < self._ranges[limit][0]
        return start if low >= 0 and is_box else None

    def _cut(self, axis: int, room: Value, step: int) -> None:
        """Leaves the lanes i along the axis for which i * step < room, and at least one."""
        count = (room.maximum(1) - 1) // step + 1
        self._extent[axis] = self._extent[axis].minimum(count)

    def _addresses(self, buffer: int, base: Value | int) -> in_kernel.Addresses:
        offset = self._offset + base
        return in_kernel.Addresses(buffer, offset, self._extent, self._strides, self._indices)

    def load(self, buffer: int, base: Value | int, *, may_change: bool) -> Value:
        """Loads the window from an array that starts `base` elements into the buffer."""
        is_dma = not self._indices and math.prod(self._shape) > 1
        pads = self._mask is not None and is_dma and all(map(ops.splat_value, self._take_mask()))
        at, type_ = self._addresses(buffer, base), Type(self._shape, self._ref.type.dtype)
        value = in_kernel.load(at, type_, may_change=may_change, pads=pads)
        return value if self._mask is None or pads else ops.select(self._mask, value, 0)

    def store(self, buffer: int, base: Value | int, value: Value, *, is_owned: bool) -> None:
        mask, is_any = self._take_mask()
        in_kernel.store(self._addresses(buffer, base), value, is_any, mask, is_owned=is_owned)

    def _take_mask(self) -> tuple[Value, Value]:
        """Cuts the extent as far as the mask allows. Gives the lanes within it that count, and a
        scalar that is false if the extent should have been empty.
        """
        masks = [] if self._mask is None else list(_conjuncts(self._mask))
        masks = [x for x in masks if not self._take_as_extent(x)]
        mask, is_any = ops.full(self._shape, True, BOOL), ops.full((), True, BOOL)
        for condition in (*self._conditions, *masks):
            if condition.shape:
                mask &= condition
            else:
                is_any &= condition
        return mask, is_any

    def _take_as_extent(self, mask: Value) -> bool:
        """Recognises `start + iota < limit`, along an axis that DMA walks."""
        test = mask.made_by("compare")
        if test is None or test["direction"] in ("EQ", "NE") or test.operands[0].dtype != I32:
            return False
        small, large = map(
            self._ranges.wrapping, test.operands[:: 1 if test["direction"][0] == "L" else -1]
        )
        if small is None or large is None:
            return False
        room = large - small
        if len(room.steps) != 1 or max(room.steps.values()) > 0:
            return False
        ((axis, step),) = room.steps.items()
        if not self._strides[axis]:
            return False
        # A limit may be any int32, so its distance from the start needs more bits.
        first, limit = (ops.convert(x.start(), I64) for x in (small, large))
        distance = limit - first + int(test["direction"][1] == "E")
        lanes = ops.convert(distance.maximum(0).minimum(dtypes.highest(I32)), I32)
        self._cut(axis, lanes, -step)
        self._conditions.append(lanes > 0)
        return True


def _conjuncts(mask: Value) -> Iterator[Value]:
    view = mask.made_by("view")
    if view is not None and (inner := view.operands[0].made_by("and", "compare")) is not None:
        moved = [replay(view, [x], [Type(mask.shape, x.dtype)])[0] for x in inner.operands]
        mask = replay(inner, moved, [mask.type])[0]
    if (both := mask.made_by("and")) is None:
        yield mask
    else:
        for operand in both.operands:
            yield from _conjuncts(operand)
