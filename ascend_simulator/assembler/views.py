"""Operations that make one view of memory from another. All of them fold into an Operand."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Sequence

from ascend_simulator.assembler.code import Code, Operand, Value
from ascend_simulator.assembler.ir import Operation, Type

_DYNAMIC = -(1 << 63)


def dynamic_fields(view: Operand, of: Type) -> list[Value]:
    """The parts of `view` that its type leaves open: what a loop carries, or a branch yields."""
    values = (view.offset, *view.sizes, *view.strides)
    static = (of.offset, *of.sizes, *of.strides)
    return [view.base, *(v for v, s in zip(values, static, strict=True) if s is None)]


def from_dynamic_fields(fields: Iterator[Value], of: Type) -> Operand:
    def fill(static: Sequence[int | None]) -> tuple[Value, ...]:
        return tuple(next(fields) if s is None else s for s in static)

    assert of.space is not None
    base, offset = fill([None, of.offset])
    return Operand(of.element, of.space, base, offset, fill(of.sizes), fill(of.strides))


def element_offset(code: Code, view: Operand, indices: Sequence[Value]) -> Value:
    offset = view.offset
    for index, stride in zip(indices, view.strides, strict=True):
        offset = code.multiply_add(index, stride, offset)
    return offset


def _view(
    op: Operation, base: Value, offset: Value, sizes: Sequence[Value], strides: Sequence[Value]
) -> Operand:
    """`op`'s result. What its type states wins, which settles the strides of unit axes."""
    (result,) = op.result_types
    view = Operand("", "", base, offset, tuple(sizes), tuple(strides))
    return from_dynamic_fields(iter(dynamic_fields(view, result)), result)


def _mixed(op: Operation, name: str, dynamic: Iterator[Value]) -> list[Value]:
    return [next(dynamic) if n == _DYNAMIC else n for n in op.integers(name)]


def _window(op: Operation, operands: Sequence[Value]) -> list[list[Value]]:
    dynamic = iter(operands)
    return [_mixed(op, f"static_{part}", dynamic) for part in ("offsets", "sizes", "strides")]


def _groups(op: Operation) -> list[list[int]]:
    return json.loads(op.attribute("reassociation", r"(\[\]|\[\[.*?\]\])"))


def _packed_strides(code: Code, sizes: Sequence[Value], innermost: Value = 1) -> list[Value]:
    strides = [innermost]
    for size in reversed(sizes):
        strides.insert(0, code.multiply_add(strides[0], size))
    return strides[1:]


def _packed_view(code: Code, op: Operation, address: Value, lengths: Sequence[Value]) -> Operand:
    dynamic = iter(lengths)
    sizes = [next(dynamic) if size is None else size for size in op.result_types[0].sizes]
    return _view(op, address, 0, sizes, _packed_strides(code, sizes))


def _pointer_cast(code: Code, op: Operation, *operands: Value) -> Operand:
    # A double buffer outside any loop keeps both its addresses, and never leaves the first.
    addresses = op.integers("operandSegmentSizes")[0]
    return _packed_view(code, op, operands[0], operands[addresses:])


def _cast(code: Code, op: Operation, source: Operand) -> Operand:
    return source


def _bitcast(code: Code, op: Operation, source: Operand | Value) -> Operand | Value:
    if not isinstance(source, Operand):
        return source
    return _view(op, source.base, source.offset, source.sizes, source.strides)


def _reinterpret_cast(code: Code, op: Operation, source: Operand, *operands: Value) -> Operand:
    (offset,), sizes, strides = _window(op, operands)
    return _view(op, source.base, offset, sizes, strides)


def _subview(code: Code, op: Operation, source: Operand, *operands: Value) -> Operand:
    offsets, sizes, steps = _window(op, operands)
    wanted = [_DYNAMIC if size is None else size for size in op.result_types[0].sizes]
    kept: list[int] = []  # The result may drop axes of size one.
    for axis, size in enumerate(op.integers("static_sizes")):
        if wanted[len(kept) : len(kept) + 1] == [size]:
            kept.append(axis)
    strides = [code.multiply_add(source.strides[axis], steps[axis]) for axis in kept]
    offset = element_offset(code, source, offsets)
    return _view(op, source.base, offset, [sizes[axis] for axis in kept], strides)


def _collapse_shape(code: Code, op: Operation, source: Operand) -> Operand:
    sizes, strides = [], []
    for group in _groups(op):
        sizes.append(functools.reduce(code.multiply_add, [source.sizes[axis] for axis in group]))
        long_axes = [axis for axis in group if source.sizes[axis] != 1]
        strides.append(source.strides[(long_axes or group)[-1]])
    return _view(op, source.base, source.offset, sizes, strides)


def _expand_shape(code: Code, op: Operation, source: Operand, *operands: Value) -> Operand:
    sizes = _mixed(op, "static_output_shape", iter(operands))
    strides: list[Value] = []
    for group, stride in zip(_groups(op), source.strides, strict=True):
        strides += _packed_strides(code, [sizes[axis] for axis in group], stride)
    return _view(op, source.base, source.offset, sizes, strides or [1] * len(sizes))


def _view_bytes(code: Code, op: Operation, source: Operand, shift: Value, *rest: Value) -> Operand:
    return _packed_view(code, op, code.multiply_add(shift, 1, source.base), rest)


def _metadata(code: Code, op: Operation, source: Operand) -> tuple[Operand | Value, ...]:
    buffer = dataclasses.replace(source, offset=0, sizes=(), strides=())
    return (buffer, source.offset, *source.sizes, *source.strides)


def _dim(code: Code, op: Operation, source: Operand, axis: int) -> Value:
    return source.sizes[axis]


RULES: dict[str, Callable[..., Operand | Value | tuple[Operand | Value, ...]]] = {
    "hivm.hir.bitcast": _bitcast,
    "hivm.hir.pointer_cast": _pointer_cast,
    "memref.cast": _cast,
    "memref.collapse_shape": _collapse_shape,
    "memref.dim": _dim,
    "memref.expand_shape": _expand_shape,
    "memref.extract_strided_metadata": _metadata,
    "memref.reinterpret_cast": _reinterpret_cast,
    "memref.subview": _subview,
    "memref.view": _view_bytes,
}
