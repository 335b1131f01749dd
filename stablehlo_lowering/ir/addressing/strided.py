"""Views as maps between flat positions, which makes reshapes free."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from stablehlo_lowering.ir.addressing.domain import (
    Domain,
    cut,
    flat,
    helpful_cuts,
    row_major_strides,
)
from stablehlo_lowering.ir.addressing.index import Axis, Index
from stablehlo_lowering.ir.graph import Op, Value, base


class Strided(NamedTuple):
    """Takes a position in a row-major array of `runs`' sizes to a position in another array.

    Each of `dynamic` adds a stride times an array of indices, clamped to a limit.
    """

    runs: tuple[tuple[int, int], ...]  # (size, stride), outermost first.
    offset: int = 0
    dynamic: tuple[tuple[Value, int, int], ...] = ()  # (indices, limit, stride)

    @staticmethod
    def of(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Strided:
        runs: list[tuple[int, int]] = []
        for size, stride in zip(shape, strides, strict=True):
            if runs and runs[-1][1] == size * stride:
                runs[-1] = (runs[-1][0] * size, stride)
            elif size > 1:
                runs.append((size, stride))
        return Strided(tuple(runs), offset)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(size for size, _ in self.runs)

    @property
    def varies(self) -> bool:
        return any(stride for _, stride in self.runs)

    @property
    def is_dense(self) -> bool:
        """Whether it walks one contiguous range, in order."""
        return not self.dynamic and [stride for _, stride in self.runs] in ([], [1])

    def __call__(self, position: Index) -> Index:
        """The static part of the map."""
        parts, inner = [], 1
        for size, stride in reversed(self.runs):
            if stride:
                parts.append((position // inner % size, stride))
            inner *= size
        return Index.sum(reversed(parts), self.offset)


def axes_for(shape: Sequence[int]) -> Domain:
    return tuple(
        Axis(*axis) for axis in zip(row_major_strides(shape), shape, strict=True) if axis[1] > 1
    )


def as_strided(shape: Sequence[int], mapping: Callable[[Index], Index]) -> Strided | None:
    """A map from the positions in `shape` as strides, if some finer shape makes it affine."""
    domain = axes_for(shape)
    while True:
        index, coarse = mapping(flat(domain)), domain
        if all(isinstance(atom, Axis) for atom in index.terms):
            sizes, strides = [x.size for x in domain], [index.terms.get(x, 0) for x in domain]
            return Strided.of(sizes, strides, index.offset)
        for position in helpful_cuts(index):
            domain = cut(domain, position) or domain
        if domain == coarse:
            return None


def window_of(op: Op) -> Strided:
    """Where a `view` or `lookup` reads its operand, or an `update` writes it."""
    strides = row_major_strides(op.operands[0].shape)
    window, *indices = op.operands[1:] if op.name == "update" else (op.result, *op.operands[1:])
    static = Strided.of(
        window.shape,
        [strides[step[0]] * step[1] if step else 0 for step in op["steps"]],
        sum(start * stride for start, stride in zip(op["starts"], strides, strict=True)),
    )
    indexed = zip(indices, op.attrs.get("indexed", ()), strict=True)
    return static._replace(dynamic=tuple((x, limit, strides[axis]) for x, (axis, limit) in indexed))


def inverse_of(value: Value) -> Strided | None:
    """Where each element of a view's operand ends up, if the view only reorders them."""
    op = value.made_by("view")
    if op is None or op.operands[0].size != value.size:
        return None
    window = window_of(op)
    places = row_major_strides(window.shape)
    runs = sorted(zip(window.runs, places, strict=True), key=lambda run: -run[0][1])
    sizes = [size for (size, _), _ in runs]
    if window.offset or [stride for (_, stride), _ in runs] != row_major_strides(sizes):
        return None
    return Strided.of(sizes, [place for _, place in runs])


def runs_down_columns(x: Value) -> bool:
    """Whether `x` is a view whose source's neighbours lie in different rows of one matrix."""
    if (view := base(x).made_by("view")) is None:
        return False
    window, rows, columns = window_of(view), *x.shape[-2:]
    places = zip(window.runs, row_major_strides(window.shape), strict=True)
    return any(stride == 1 and columns <= at < rows * columns for (_, stride), at in places)


def dense_part(value: Value) -> tuple[Value, int]:
    """A larger array that holds this one in one piece, and where; otherwise this one itself."""
    op = base(value).made_by("view")
    if op is not None and (window := window_of(op)).is_dense:
        return base(op.operands[0]), window.offset
    return base(value), 0
