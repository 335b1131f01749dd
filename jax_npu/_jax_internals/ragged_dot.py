"""Sends `ragged_dot` to the compiler whole. JAX's expansion repeats all its work for each group."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax._src import core, sharding_impls
from jax._src.interpreters import mlir
from jax._src.lax import lax as lax_internals

from jax_npu._jax_internals.patching import PLATFORM

_LIBRARY_TYPES = (jnp.float16, jnp.bfloat16, jnp.float32)
_EXPANSION = mlir._lowerings[lax_internals.ragged_dot_general_p].rule


def enable_grouped_matmul() -> None:
    mlir.register_lowering(lax_internals.ragged_dot_general_p, _lower, platform=PLATFORM)


def _lower(ctx: Any, *operands: Any, **parameters: Any) -> Any:
    numbers = parameters["ragged_dot_dimension_numbers"]
    if not (_sees_whole_arrays(ctx) and _is_plain(ctx, parameters) and _is_grouped(ctx, numbers)):
        return _EXPANSION(ctx, *operands, **parameters)
    # What the types say of a mesh no longer matters.
    local = ctx.replace(avals_in=[core.ShapedArray(x.shape, x.dtype) for x in ctx.avals_in])
    product = partial(_ragged_dot, numbers, ctx.avals_out[0])
    return mlir.lower_fun(product, multiple_results=False)(local, *operands)


def _sees_whole_arrays(ctx: Any) -> bool:
    """XLA cannot partition our custom calls, and an exported program must not depend on them."""
    if ctx.module_context.lowering_parameters.for_export:
        return False
    axes = ctx.module_context.axis_context
    if isinstance(axes, sharding_impls.SPMDAxisContext):  # Inside `shard_map`.
        return all(name in axes.manual_axes or n == 1 for name, n in axes.mesh.shape.items())
    return isinstance(axes, sharding_impls.ShardingContext) and axes.num_devices == 1


def _is_plain(ctx: Any, parameters: dict[str, Any]) -> bool:
    """Whether it multiplies floats of up to 32 bits, and asks for no particular algorithm."""
    arrays = *ctx.avals_in[:2], *ctx.avals_out
    return (
        all(jnp.issubdtype(x.dtype, jnp.floating) and x.dtype.itemsize <= 4 for x in arrays)
        and all(x.size for x in (*ctx.avals_in, *ctx.avals_out))
        and not isinstance(parameters["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)
        and parameters.get("group_offset") is None
        and parameters.get("reduction_order") is None
    )


def _is_grouped(ctx: Any, numbers: lax.RaggedDotDimensionNumbers) -> bool:
    """Whether the ragged axis is the left operand's only free axis, or its only contracted one."""
    (contracted, _), (batch, _) = numbers.dot_dimension_numbers
    ragged = list(numbers.lhs_ragged_dimensions)
    return ragged in (list(contracted), _other_axes(ctx.avals_in[0].ndim, batch, contracted))


def _other_axes(rank: int, *taken: Sequence[int]) -> list[int]:
    return [axis for axis in range(rank) if all(axis not in axes for axes in taken)]


def _merged(x: Array, batch: Sequence[int], *groups: Sequence[int]) -> Array:
    """`x` with one axis for its batch, if it has one, and then one for each group of axes."""
    groups = (batch, *groups) if batch else groups
    shape = [math.prod(x.shape[axis] for axis in axes) for axes in groups]
    return x.transpose([axis for axes in groups for axis in axes]).reshape(shape)


def _ragged_dot(
    numbers: lax.RaggedDotDimensionNumbers, result: Any, lhs: Array, rhs: Array, sizes: Array
) -> Array:
    (lhs_depth, rhs_depth), (lhs_batch, rhs_batch) = numbers.dot_dimension_numbers
    ragged, groups = numbers.lhs_ragged_dimensions, numbers.rhs_group_dimensions
    ends = _group_ends(sizes, lhs.shape[ragged[0]])
    if lhs_batch:
        batch_shape = [lhs.shape[axis] for axis in lhs_batch]
        ends = jnp.broadcast_to(ends, (*batch_shape, ends.shape[-1])).reshape(-1, ends.shape[-1])

    # The library's operands and result are of one type.
    is_uniform = lhs.dtype == rhs.dtype == result.dtype and result.dtype in _LIBRARY_TYPES
    lhs, rhs = (x.astype(result.dtype if is_uniform else jnp.float32) for x in (lhs, rhs))
    columns = _other_axes(rhs.ndim, rhs_batch, rhs_depth, groups)
    product: Callable[..., Array]
    if ragged[0] in lhs_depth:
        lhs = _merged(lhs, lhs_batch, ragged, _other_axes(lhs.ndim, lhs_batch, ragged))
        product, rhs = _sum_each_group, _merged(rhs, rhs_batch, rhs_depth, columns)
    else:
        lhs = _merged(lhs, lhs_batch, ragged, lhs_depth)
        product, rhs = _multiply_each_group, _merged(rhs, rhs_batch, groups, rhs_depth, columns)

    if lhs_batch:
        out = lax.map(lambda operands: product(*operands), (lhs, rhs, ends))
        out = out.swapaxes(0, 1) if product is _sum_each_group else out  # Groups come first.
    else:
        out = product(lhs, rhs, ends)
    return out.reshape(result.shape).astype(result.dtype)


def _group_ends(sizes: Array, rows: int) -> Array:
    """Running totals that never fall and never pass `rows`, since a card does not check them."""
    sizes = jnp.clip(sizes, 0, min(rows, jnp.iinfo(sizes.dtype).max)).astype(jnp.int32)
    ends = jnp.minimum(lax.cumsum(sizes, sizes.ndim - 1), rows)
    may_wrap = sizes.shape[-1] * rows > jnp.iinfo(jnp.int32).max
    return lax.cummax(ends, ends.ndim - 1) if may_wrap else ends


def _multiply_each_group(x: Array, weights: Array, ends: Array) -> Array:
    """[M, K] and [G, K, N] to [M, N]."""
    result = jax.ShapeDtypeStruct((len(x), weights.shape[2]), x.dtype)
    out = jax.ffi.ffi_call("npu_grouped_rows", result)(x, weights, ends)
    return jnp.where(jnp.arange(len(x), dtype=jnp.int32)[:, None] < ends[-1], out, 0)


def _sum_each_group(x: Array, y: Array, ends: Array) -> Array:
    """[M, K] and [M, N] to [G, K, N]."""
    result = jax.ShapeDtypeStruct((len(ends), x.shape[1], y.shape[1]), x.dtype)
    return jax.ffi.ffi_call("npu_grouped_depth", result)(x, y, ends)
