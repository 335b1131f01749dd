"""Finds where keys and values lie, under the slices, transposes and repeats of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.addressing.domain import row_major_strides
from stablehlo_lowering.ir.dtypes import I64
from stablehlo_lowering.ir.graph import Value, full
from stablehlo_lowering.kernels.attention.axes import Label, Labelled, is_box, is_view, operands_of

_DYNAMIC_SLICE = "stablehlo.dynamic_slice"


@dataclass(frozen=True)
class Cache:
    """A window of `array`, which moves by a stride along each of its labels."""

    array: Value
    strides: Mapping[Label, int]
    offset: int = 0
    starts: tuple[tuple[Value, int, int], ...] = ()  # An index, its limit and its stride.

    @staticmethod
    def of(x: Labelled) -> Cache:
        while x.value.op is not None and is_view(x.op) and (operands := operands_of(x)):
            x = operands[0]
        is_slice = x.name == _DYNAMIC_SLICE or (x.name == "view" and is_box(x.op))
        array, *indices = x.op.operands if is_slice else [x.value]
        steps, strides = row_major_strides(array.shape), dict[Label, int]()
        for labels, step in zip(x.axes, steps, strict=True):
            inner = row_major_strides([label.size for label in labels])
            strides |= {label: step * n for label, n in zip(labels, inner, strict=True)}
        corner = x.op.attrs.get("starts", ()) if is_slice else ()
        limits = (whole - part for whole, part in zip(array.shape, x.value.shape, strict=True))
        starts = tuple(start for start in zip(indices, limits, steps, strict=False) if start[1])
        return Cache(array, strides, sum(map(int.__mul__, corner, steps)), starts)

    @property
    def operands(self) -> list[Value]:
        return [self.array, *(index for index, _, _ in self.starts)]

    def emit_offset(self, values: Mapping[Value, Value]) -> Value:
        offset = full((), self.offset, I64)
        for index, limit, stride in self.starts:
            offset += _clamped(values[index], limit) * stride
        return offset


def _clamped(index: Value, limit: int) -> Value:
    wide = ops.convert(index, I64)
    if index.dtype.kind == "u":  # The largest have wrapped around.
        wide = ops.select(wide < 0, limit, wide)
    return wide.maximum(0).minimum(limit)


def refined(labels: Iterable[Label], parts: Iterable[Label]) -> tuple[Label, ...]:
    """The labels, cut wherever one of `parts` begins or ends, as repeating a head cuts theirs."""
    edges = {(x.axis, x.stride * n) for x in parts for n in (1, x.size)}
    pieces = []
    for label in labels:
        top = label.stride * label.size
        inside = (at for axis, at in edges if axis == label.axis and label.stride < at < top)
        for cut in (*sorted(inside, reverse=True), label.stride):
            pieces.append(Label(label.axis, top // cut, cut))
            top = cut
    return tuple(pieces)
