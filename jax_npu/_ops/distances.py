"""Pairwise p-norm distances between two sets of points."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_npu._ops.arguments import common_shape, compiled, floating, widen
from jax_npu._ops.custom_call import CustomCall, Function
from jax_npu._ops.explicit_sharding import WHOLE, Models, axes_of
from jax_npu._ops.norms import norm, norm_order, norm_slope

_COMPUTE_MODES = (
    "use_mm_for_euclid_dist_if_necessary",
    "use_mm_for_euclid_dist",
    "donot_use_mm_for_euclid_dist",
)


def _rows_of_both(given: Mapping[str, Any]) -> list[Models]:
    (*batch1, rows1, _), (*batch2, rows2, _) = axes_of(given["x1"]), axes_of(given["x2"])
    return [[[*batch1, rows1, WHOLE], [*batch2, WHOLE, rows2]]]


@compiled(_rows_of_both)
def cdist(
    x1: ArrayLike, x2: ArrayLike, p: float = 2.0, compute_mode: str = _COMPUTE_MODES[0]
) -> Array:
    """Returns the p-norm distance from every row of `x1` to every row of `x2`.

    Args:
      x1: Points of shape `[..., P, M]`.
      x2: Points of shape `[..., R, M]`. The leading axes broadcast with those of `x1`.
      p: A Python number from 0 to infinity. At 0, the coordinates that differ are counted.
      compute_mode: Any of torch's values. It has no effect: distances always come from
        differences, so that a point is exactly 0 from itself.

    Returns:
      Distances of shape `[..., P, R]`. Neither they nor their gradients take `P * R * M` memory.
    """
    x1, x2, p = floating("x1", x1), floating("x2", x2), norm_order(p)
    if compute_mode not in _COMPUTE_MODES:
        raise ValueError(f"compute_mode must be one of {_COMPUTE_MODES}, got {compute_mode!r}")
    for name, points in (("x1", x1), ("x2", x2)):
        if points.ndim < 2:
            raise ValueError(f"{name} must have at least 2 axes, got shape {points.shape}")
    if x1.shape[-1] != x2.shape[-1]:
        raise ValueError(
            f"x1 and x2 must have the same number of columns, got {x1.shape} and {x2.shape}"
        )
    rank = 2 + len(common_shape(**{"x1's batch": x1.shape[:-2], "x2's batch": x2.shape[:-2]}))
    dtype, operands = widen(x1, x2)
    (distances,) = _forward(*(lax.broadcast_to_rank(x, rank) for x in operands), p=p)
    return (lax.stop_gradient(distances) if p == 0 else distances).astype(dtype)


# The portable form visits one coordinate at a time, to hold no more than [..., P, R] values.


def _by_coordinate(*points: Array) -> list[Array]:
    return [jnp.moveaxis(x, -1, 0) for x in points]


def _differences(column1: Array, column2: Array) -> Array:
    return column1[..., :, None] - column2[..., None, :]


def _fold(
    term: Callable[..., Array], combine: Callable[[Array, Array], Array], *pairs: Array
) -> Array:
    """Combines `term` of the differences within each pair of arrays, over all coordinates."""

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def step(total: Array, columns: list[Array]) -> tuple[Array, None]:
        return combine(total, term(*map(_differences, columns[::2], columns[1::2]))), None

    zeros = jnp.zeros_like(_differences(pairs[0].sum(-1), pairs[1].sum(-1)))
    return lax.scan(step, zeros, _by_coordinate(*pairs), unroll=4)[0]


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def _distances(x1: Array, x2: Array, p: float) -> Array:
    return norm(lambda term, combine: _fold(term, combine, x1, x2), p)


@_distances.defjvp
def _distances_jvp(p: float, points: Sequence[Array], tangents: Sequence[Array]) -> tuple:
    distances = _distances(*points, p)

    def term(difference: Array, tangent: Array) -> Array:
        return norm_slope(difference, distances, p) * tangent

    return distances, _fold(term, jnp.add, *points, *tangents)


def _portable_forward(x1: Array, x2: Array, *, p: float) -> list[Array]:
    return [_distances(x1, x2, p)]


def _portable_backward(
    x1: Array, x2: Array, distances: Array, cotangent: Array, *, p: float
) -> list[Array]:
    """The gradient in `x1`, summed over the batch axes along which it is broadcast."""
    shared = _unit_axes(x1)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def column(columns: list[Array]) -> Array:
        terms = cotangent * norm_slope(_differences(*columns), distances, p)
        return terms.sum((*shared, -1), keepdims=True)[..., 0]

    return [jnp.moveaxis(lax.map(column, _by_coordinate(x1, x2)), 0, -1)]


_forward = CustomCall("cdist", _portable_forward, "...iK,...jK->...ij", broadcasts=(0, 1))
_backward = CustomCall(
    "cdist_backward", _portable_backward, "...iK,...jK,...ij,...ij->...iK", broadcasts=(1,)
)


@_forward.def_pullback(operands=2, results=1)
def _pullback(
    cotangents: Sequence[Array], points: Sequence[Array], results: Sequence[Array], *, p: float
) -> list[Array]:
    (cotangent,), (x1, x2), (distances,) = cotangents, points, results
    return [
        *_backward(x1, x2, distances, cotangent, p=p),
        *_backward(x2, x1, distances.mT, cotangent.mT, p=p),
    ]


# The kernels take one batch axis and do not broadcast. A batch axis that only one operand has
# simply gives that operand more points.


def _unit_axes(points: Array) -> list[int]:
    return [axis for axis, size in enumerate(points.shape[:-2]) if size == 1]


class _Folding:
    """Moves arrays between their broadcast form and the kernels' form, of rank 3."""

    def __init__(self, x1: Array, x2: Array) -> None:
        row, column = x1.ndim - 2, x1.ndim - 1
        only2 = _unit_axes(x1)
        only1 = [axis for axis in _unit_axes(x2) if axis not in only2]
        both = [axis for axis in range(row) if axis not in only1 + only2]
        self.points = [both, [*only1, *only2, row], [column]]
        self.pairs = [both, [*only1, row], [*only2, column]]

    @staticmethod
    def fold(x: Array, groups: list[list[int]]) -> Array:
        sizes = [math.prod(x.shape[axis] for axis in group) for group in groups]
        return x.transpose(np.concatenate(groups).astype(int)).reshape(sizes)

    @staticmethod
    def unfold(x: Array, groups: list[list[int]], shape: Sequence[int]) -> Array:
        order = np.concatenate(groups).astype(int)
        return x.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))


@_forward.def_adapter
def _forward_adapter(kernel: Function, x1: Array, x2: Array, *, p: float) -> list[Array]:
    axes = _Folding(x1, x2)
    (distances,) = kernel(axes.fold(x1, axes.points), axes.fold(x2, axes.points), p=p)
    batch = jnp.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    return [axes.unfold(distances, axes.pairs, (*batch, x1.shape[-2], x2.shape[-2]))]


@_backward.def_adapter
def _backward_adapter(
    kernel: Function, x1: Array, x2: Array, *per_pair: Array, p: float
) -> list[Array]:
    axes = _Folding(x1, x2)
    points = [axes.fold(x, axes.points) for x in (x1, x2)]
    (gradient,) = kernel(*points, *(axes.fold(x, axes.pairs) for x in per_pair), p=p)
    return [axes.unfold(gradient, axes.points, x1.shape)]
