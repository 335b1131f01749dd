"""What a `get` or `set` does: reach device memory, or a block that the core holds as a value."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.affine import Affine
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.pallas.call import Call
from stablehlo_lowering.kernels.pallas.ranges import Ranges
from stablehlo_lowering.kernels.pallas.windows import Window


@dataclass(frozen=True)
class Access:
    """A note of one `get` or `set`, for deciding how the grid runs."""

    array: int
    is_store: bool
    corner: Sequence[Affine]
    positions: Sequence[Affine | None]
    shape: tuple[int, ...]
    is_view: bool  # Whether it is a fixed slice of the block.
    is_whole: bool
    is_certain: bool  # Whether it is outside all loops and conditions.
    moment: int  # The accesses within one loop share theirs. Later ones have a greater one.


@dataclass
class Memory:
    """Emits a step's accesses. `buffers` numbers each array. Each core has its own scratch."""

    call: Call
    ranges: Ranges
    buffers: Mapping[int, int]
    core: Value
    changing: frozenset[int]  # The arrays whose memory the kernel writes.
    owned: frozenset[int] = frozenset()  # Those of which no two cores touch the same window.
    held: dict[int, Value] = field(default_factory=dict)
    accesses: list[Access] = field(default_factory=list)
    depth: int = 0
    moment: int = 0

    def get(self, array: int, operands: Sequence[Value]) -> Value:
        shape, type_ = operands[-1].shape, self.call.refs[array].type
        is_unwritten = self.call.is_scratch(array) and array not in self.call.written
        if 0 in (*shape, *type_.shape) or is_unwritten:
            return ops.full(shape, 0, type_.dtype)
        window = self._window(array, operands, is_store=False)
        if array in self.held:
            view = _as_view(window.positions, shape, self.held[array].shape)
            assert view is not None, "only blocks that are read by fixed slices are held"
            return ops.select(operands[-1], ops.view(self.held[array], shape, *view), 0)
        may_change = array in self.changing
        return window.load(self.buffers[array], self._base(array), may_change=may_change)

    def set(self, array: int, operands: Sequence[Value], value: Value) -> None:
        if 0 in (*value.shape, *self.call.refs[array].type.shape):
            return
        window = self._window(array, operands, is_store=True)
        if array in self.held:
            self.held[array] = ops.reshape(value, self.held[array].shape)
        else:
            is_owned = array in self.owned
            window.store(self.buffers[array], self._base(array), value, is_owned=is_owned)

    def _base(self, array: int) -> Value | int:
        size = math.prod(self.call.refs[array].block)
        return self.core * size if self.call.is_scratch(array) else 0

    def _window(self, array: int, operands: Sequence[Value], *, is_store: bool) -> Window:
        ref, (*indices, mask) = self.call.refs[array], operands
        corner, positions = indices[: len(ref.block)], indices[len(ref.block) :]
        is_masked = not ops.splat_value(mask)
        window = Window(
            ref, corner, positions, mask if is_masked else None, mask.shape, self.ranges
        )
        view = _as_view(window.positions, mask.shape, ref.block)
        is_whole = not is_masked and view is not None and mask.size == math.prod(ref.block)
        walks = [x for x, n in zip(view[1], mask.shape, strict=True) if n > 1] if view else []
        is_whole = is_whole and walks == [(axis, 1) for axis, n in enumerate(ref.block) if n > 1]
        self.moment += self.depth == 0
        self.accesses.append(
            Access(
                array,
                is_store,
                [self.ranges.wrapping(x) or Affine() for x in window.corner],
                window.positions,
                mask.shape,
                is_view=view is not None,
                is_whole=is_whole,
                is_certain=self.depth == 0,
                moment=self.moment,
            )
        )
        return window


def _as_view(
    positions: Sequence[Affine | None], shape: tuple[int, ...], block: tuple[int, ...]
) -> tuple[list[int], list[ops.AxisStep]] | None:
    """The starts and steps of `ops.view`, if the positions are fixed and inside the block."""
    starts: list[int] = []
    steps: list[ops.AxisStep] = [None] * len(shape)
    for own, position in enumerate(positions):
        if position is None or position.scalars or len(position.steps) > 1:
            return None
        last = position.constant
        for axis, step in position.steps.items():
            if steps[axis] is not None:
                return None
            steps[axis] = own, step
            last += step * (shape[axis] - 1)
        if last >= block[own]:
            return None
        starts.append(position.constant)
    return starts, steps
