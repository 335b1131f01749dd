"""Turns every way of indexing a ref into one: an array of positions for each axis of its block."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src import source_info_util
from jax._src.state import indexing, types

Shape = tuple[int, ...]


def refusal(what: str) -> NotImplementedError:
    """Names the line that is being traced, which inside a kernel is the user's."""
    line = source_info_util.summarize(source_info_util.current())
    where = f"\n  from {line}" if line else ""
    return NotImplementedError(f"jax-npu does not support {what} in a Pallas kernel{where}")


@dataclass(frozen=True, eq=False)
class Ref:
    """The block of an array that starts at `corner`. The kernel does not see `squeezed` axes."""

    array: int
    dtype: np.dtype
    block: Shape
    corner: tuple[Any, ...]
    squeezed: Shape = ()

    def load(self, transforms: Sequence[Any], mask: Array | None = None) -> Array:
        """Lanes that the mask leaves out are 0."""
        operands = self._address(transforms, mask)
        result = jax.ShapeDtypeStruct(operands[-1].shape, self.dtype)
        call = jax.ffi.ffi_call("npu_pallas_load", result, has_side_effect=True)
        return call(*operands, array=np.int32(self.array))

    def store(self, transforms: Sequence[Any], value: Array, mask: Array | None = None) -> None:
        call = jax.ffi.ffi_call("npu_pallas_store", (), has_side_effect=True)
        operands = self._address(transforms, mask)
        call(*operands, lax.convert_element_type(value, self.dtype), array=np.int32(self.array))

    def _address(self, transforms: Sequence[Any], mask: Array | None) -> list[Array]:
        """The corner, the positions and the mask. The last two have the shape of what is moved."""
        shapes = [tuple(n for axis, n in enumerate(self.block) if axis not in self.squeezed)]
        transforms = [x for x in transforms if not _is_trivial(x)]
        for transform in transforms:
            shapes.append(_shape_after(transform, shapes[-1]))
        shape = shapes[-1]
        positions = [lax.broadcasted_iota(np.int32, shape, axis) for axis in range(len(shape))]
        for n, transform in reversed(list(enumerate(transforms))):
            if isinstance(transform, indexing.NDIndexer):
                is_last = n == len(transforms) - 1
                positions = _before_indexing(transform, positions, is_last, mask is None)
            else:
                positions = _before_moving(transform, positions, shapes[n])
        for axis in self.squeezed:
            positions.insert(axis, np.int32(0))  # type: ignore[arg-type]
        return [
            *map(_int32, self.corner),
            *(jnp.broadcast_to(x, shape) for x in positions),
            jnp.broadcast_to(True if mask is None else mask, shape),
        ]


def _int32(x: Any) -> Array:
    if isinstance(x, Ref | types.TransformedRef):
        raise refusal("indexing a ref by a ref")
    return lax.convert_element_type(x, np.int32)


def placed(start: Any, span: int, length: int) -> Array:
    """Where `lax.dynamic_slice` puts a window: counted from the end if negative, and inside."""
    if isinstance(start, int) and 0 <= start <= length - span:
        return _int32(start)
    return lax.clamp(np.int32(0), _wrapped(_int32(start), length), np.int32(max(length - span, 0)))


def _wrapped(index: Array, length: int) -> Array:
    return lax.select(index < 0, index + length, index)


def _is_trivial(transform: Any) -> bool:
    return isinstance(transform, indexing.NDIndexer) and all(
        isinstance(x, indexing.Slice)
        and all(isinstance(part, int) for part in (x.start, x.size))
        and (x.start, x.size, x.stride) == (0, length, 1)
        for x, length in zip(transform.indices, transform.shape, strict=True)
    )


def _shape_after(transform: Any, shape: Shape) -> Shape:
    if isinstance(transform, indexing.NDIndexer):
        if transform.is_dynamic_size:
            raise refusal("a slice whose size is known only at run time")
        return transform.get_indexer_shape_static()
    if isinstance(transform, types.ReshapeTransform):
        return transform.shape
    if isinstance(transform, types.TransposeTransform):
        return tuple(shape[axis] for axis in transform.permutation)
    raise refusal(f"a ref under a {type(transform).__name__}")


def _before_moving(transform: Any, positions: list[Array], shape: Shape) -> list[Array]:
    """Where the positions in a transposed or reshaped ref lie in the original, of `shape`."""
    if isinstance(transform, types.TransposeTransform):
        return [positions[axis] for axis in np.argsort(transform.permutation)]
    flat = _int32(0)
    for position, length in zip(positions, transform.shape, strict=True):
        flat = flat * length + position
    strides = (np.int32(math.prod(shape[axis + 1 :])) for axis in range(len(shape)))
    return [lax.rem(lax.div(flat, x), np.int32(n)) for x, n in zip(strides, shape, strict=True)]


def _before_indexing(
    indexer: Any, positions: list[Array], is_last: bool, wraps: bool
) -> list[Array]:
    """Follows NumPy's rules. Under a mask, a negative index is out of range and does not wrap."""
    arrays = [a for a, x in enumerate(indexer.indices) if not isinstance(x, indexing.Slice)]
    are_adjacent = bool(arrays) and arrays[-1] - arrays[0] == len(arrays) - 1
    first = arrays[0] if are_adjacent else 0
    axes = range(first, first + len(indexer.int_indexer_shape))  # Those that the arrays span.
    sliced = (x for axis, x in enumerate(positions) if axis not in axes)

    def position(index: Any, length: int) -> Array:
        if isinstance(index, indexing.Slice):
            span = (int(index.size) - 1) * index.stride + 1
            start = placed(index.start, span, length) if wraps else _int32(index.start)
            return start + next(sliced) * index.stride
        index = _int32(index)
        if not index.shape:
            return placed(index, 1, length) if wraps else index
        if wraps:
            index = _wrapped(index, length)
        if is_last:  # The positions are still plain counts, so nothing need be looked up.
            return lax.broadcast_in_dim(index, positions[0].shape, axes)
        index = jnp.broadcast_to(index, indexer.int_indexer_shape)
        return index.at[tuple(positions[axis] for axis in axes)].get(mode="clip")

    return list(map(position, indexer.indices, indexer.shape))
