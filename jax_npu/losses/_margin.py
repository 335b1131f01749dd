"""Losses that ask for a margin between scores, or between distances."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_npu._ops.arguments import (
    common_shape,
    expect_shape,
    flag,
    floating,
    integer,
    real,
    scalar,
    static_number,
    widen,
)
from jax_npu._ops.norms import norm, norm_order, norm_slope
from jax_npu.losses._common import (
    WithPullback,
    broadcast,
    custom_vjp,
    is_class,
    loss,
    pick,
    reduce,
    sample_weights,
    weigh,
)


@loss()
def margin_ranking_loss(
    input1: ArrayLike,
    input2: ArrayLike,
    target: ArrayLike,
    margin: ArrayLike = 0,
    *,
    reduction: str = "mean",
) -> Array:
    """`max(0, margin - target * (input1 - input2))`: a target of 1 ranks `input1` higher."""
    dtype, (x1, x2, y) = widen(
        floating("input1", input1), floating("input2", input2), real("target", target)
    )
    _expect_same_rank(input1=x1, input2=x2, target=y)
    return reduce(_hinge(scalar("margin", margin, y) - _lead(x1 - x2, y)), reduction, dtype)


@loss()
def hinge_embedding_loss(
    input: ArrayLike, target: ArrayLike, margin: ArrayLike = 1.0, *, reduction: str = "mean"
) -> Array:
    """`input` where `target` is 1, `max(0, margin - input)` where it is -1, otherwise both."""
    dtype, (x,) = widen(floating("input", input))
    x, y = broadcast(input=x, target=real("target", target).astype(x.dtype))
    apart = _hinge(scalar("margin", margin, x) - x)
    return reduce(jnp.where(y != -1, x, 0) + jnp.where(y != 1, apart, 0), reduction, dtype)


@loss(along=-1)
def cosine_embedding_loss(
    input1: ArrayLike,
    input2: ArrayLike,
    target: ArrayLike,
    margin: ArrayLike = 0,
    *,
    reduction: str = "mean",
) -> Array:
    """`1 - cos` where `target` is 1, `max(0, cos - margin)` where it is -1, otherwise 0.

    The inputs are `[N, D]` with a target of `[N]`, or `[D]` with a scalar target.
    """
    dtype, (x1, x2) = widen(floating("input1", input1), floating("input2", input2))
    y = real("target", target).astype(x1.dtype)
    if y.ndim > 1 or not x1.ndim == x2.ndim == y.ndim + 1:
        raise ValueError(
            "input1 and input2 must be [N, D] with a target of [N], or [D] with a scalar target; "
            f"got {x1.shape}, {x2.shape} and {y.shape}"
        )
    cosine = _cosine(*broadcast(input1=x1, input2=x2))
    cosine, y = broadcast(**{"the inputs' batch": cosine, "target": y})
    apart = _hinge(cosine - scalar("margin", margin, y))
    return reduce(jnp.where(y == 1, 1 - cosine, jnp.where(y == -1, apart, 0)), reduction, dtype)


@loss(along=-1, indices=["target"])
def multi_margin_loss(
    input: ArrayLike,
    target: ArrayLike,
    p: int = 1,
    margin: ArrayLike = 1.0,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
) -> Array:
    """`max(0, margin - input[target] + input[c]) ** p`, summed over the other classes, over C.

    `input` is `[N, C]` or `[C]`, `target` holds class indices and `weight` is `[C]`.
    """
    if static_number("p", p) not in (1, 2):
        raise ValueError(f"p must be 1 or 2, got {p}")
    dtype, scores = _score_rows(input)
    target = integer("target", target)
    expect_shape("target", target, scores.shape[:1], *([()] if scores.shape[0] == 1 else []))
    index = target.reshape(-1, 1)
    losses = _multi_margin(scores, index, scalar("margin", margin, scores), squared=p == 2)
    losses = weigh(sample_weights(weight, index, scores, 1) / scores.shape[1], losses)
    return reduce(losses.reshape(target.shape), reduction, dtype)


@loss(along=-1, indices=["target"])
def multilabel_margin_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean"
) -> Array:
    """`max(0, 1 - input[label] + input[c])`, summed over labels and unlisted classes, over C.

    `input` is `[N, C]` or `[C]`. `target` has its shape, and lists each sample's labels up to the
    first -1.
    """
    dtype, scores = _score_rows(input)
    target = integer("target", target)
    expect_shape("target", target, jnp.shape(input))
    labels, classes = jnp.atleast_2d(target), scores.shape[1]
    position = jnp.arange(classes, dtype=jnp.int32)[None]
    counts = jnp.where(labels == -1, position, classes).min(1, keepdims=True)
    weights = jnp.where(position < counts, sample_weights(None, labels, scores, 1), 1)
    losses = _multilabel_margin(scores, labels, counts) * weights.prod(1, keepdims=True) / classes
    return reduce(losses.reshape(target.shape[:-1]), reduction, dtype)


@loss(along=-1)
def triplet_margin_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    margin: ArrayLike = 1.0,
    p: float = 2,
    eps: ArrayLike = 1e-6,
    swap: bool = False,
    *,
    reduction: str = "mean",
) -> Array:
    """`max(0, margin + d(anchor, positive) - d(anchor, negative))`.

    `d(x, y)` is the p-norm of `x - y + eps` along the last axis. With `swap`, the negative distance
    is from whichever of `anchor` and `positive` is nearer.
    """
    dtype, points = widen(*_triplet(anchor, positive, negative))
    order, offset = norm_order(p), scalar("eps", eps, points[0])

    def distance(x: Array, y: Array) -> Array:
        return _norm(jnp.atleast_1d(x - y + offset), p=order)

    return reduce(_triplet_hinge(distance, points, margin, swap)[1], reduction, dtype)


def triplet_margin_with_distance_loss(
    anchor: ArrayLike,
    positive: ArrayLike,
    negative: ArrayLike,
    *,
    distance_function: Callable[[Array, Array], Array] | None = None,
    margin: ArrayLike = 1.0,
    swap: bool = False,
    reduction: str = "mean",
) -> Array:
    """`triplet_margin_loss` with any `distance_function(x, y)`; by default, the Euclidean one."""
    # Not compiled here, since the function may hold state that a cached trace would miss.
    if distance_function is None:
        return triplet_margin_loss(
            anchor, positive, negative, margin, swap=swap, reduction=reduction
        )
    if not callable(distance_function):
        raise TypeError(f"distance_function must be callable, got {distance_function!r}")
    points = _triplet(anchor, positive, negative)
    dtype, losses = _triplet_hinge(distance_function, points, margin, swap)
    return reduce(losses, reduction, dtype)


def _expect_same_rank(**named: Array) -> None:
    shapes = {name: array.shape for name, array in named.items()}
    if len(set(map(len, shapes.values()))) > 1:
        listed = ", ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"these must have the same number of axes: {listed}")
    common_shape(**shapes)


def _score_rows(input: Any) -> tuple[np.dtype, Array]:
    dtype, (scores,) = widen(floating("input", input))
    if scores.ndim > 2 or scores.shape[-1:] == (0,):
        raise ValueError(f"input must have shape [N, C] or [C] with C > 0, got {scores.shape}")
    return dtype, jnp.atleast_2d(scores)


def _triplet(anchor: Any, positive: Any, negative: Any) -> list[Array]:
    named = {"anchor": anchor, "positive": positive, "negative": negative}
    points = {name: floating(name, x) for name, x in named.items()}
    _expect_same_rank(**points)
    return list(points.values())


def _triplet_hinge(
    distance: Callable[[Array, Array], Array], points: list[Array], margin: Any, swap: bool
) -> tuple[np.dtype, Array]:
    anchor, positive, negative = points
    dtype, (near, far) = widen(distance(anchor, positive), distance(anchor, negative))
    if flag("swap", swap):
        far = jnp.minimum(far, distance(positive, negative).astype(far.dtype))
    margin = scalar("margin", margin, near, "positive", lambda margin: margin > 0)
    return dtype, _hinge(margin + near - far)


@custom_vjp
def _hinge(x: Array) -> WithPullback:
    """`max(x, 0)`, with the slope of the active side at 0."""
    return jnp.where(x < 0, 0, x), lambda g: [jnp.where(x >= 0, g, 0)]


@custom_vjp
def _lead(difference: Array, target: Array) -> WithPullback:
    """`target * difference`. If infinite, it leaves the hinge at 0, and must reach no gradient."""
    return weigh(target, difference), lambda g: [g * target, weigh(g, difference)]


@custom_vjp
def _cosine(x1: Array, x2: Array) -> WithPullback:
    scale1, scale2 = (lax.rsqrt((x * x).sum(-1, keepdims=True) + 1e-12) for x in (x1, x2))
    cosine = (x1 * x2).sum(-1, keepdims=True) * scale1 * scale2

    def pullback(g: Array) -> list[Array]:
        g, unit1, unit2 = g[..., None], x1 * scale1, x2 * scale2
        return [g * scale1 * (unit2 - cosine * unit1), g * scale2 * (unit1 - cosine * unit2)]

    return cosine[..., 0], pullback


@custom_vjp
def _norm(x: Array, *, p: float) -> WithPullback:
    def fold(term: Callable[[Array], Array], combine: Any) -> Array:
        return (jnp.sum if combine is jnp.add else jnp.max)(term(x), -1, keepdims=True, initial=0)

    length = norm(fold, p)

    def pullback(g: Array) -> list[Array]:
        slope = norm_slope(x, length, p)
        if p == math.inf:  # Unlike torch's cdist, its norm shares the gradient among ties.
            slope /= jnp.maximum(abs(slope).sum(-1, keepdims=True), 1)
        # An infinite length has no slope, which does not matter if the hinge is at 0.
        return [jnp.where((g[..., None] == 0) & jnp.isinf(length), 0, g[..., None] * slope)]

    return length[..., 0], pullback


def _shortfalls(scores: Array, index: Array, margin: ArrayLike, is_exempt: Array) -> Array:
    """By how much class `index` fails to lead each class by `margin`."""
    shortfalls = margin - pick(scores, index, 1) + scores
    return jnp.where(is_exempt | (shortfalls <= 0), 0, shortfalls)


def _against_class(slopes: Array, index: Array) -> Array:
    """The gradient in the scores, given the slope of the loss in each shortfall."""
    return slopes - jnp.where(is_class(index, slopes, 1), slopes.sum(1, keepdims=True), 0)


@custom_vjp
def _multi_margin(scores: Array, index: Array, margin: Array, *, squared: bool) -> WithPullback:
    shortfalls = _shortfalls(scores, index, margin, is_class(index, scores, 1))
    slopes = 2 * shortfalls if squared else jnp.sign(shortfalls)
    value = (shortfalls * shortfalls if squared else shortfalls).sum(1, keepdims=True)
    return value, lambda g: [_against_class(weigh(g, slopes), index)]


@custom_vjp
def _multilabel_margin(scores: Array, labels: Array, counts: Array) -> WithPullback:
    def add_over_labels(term: Callable[[Array], Array], like: Array) -> Array:
        """Visits one label of every sample at a time, so that the memory stays `[N, C]`."""

        def step(j: Array, total: Array) -> Array:
            return total + jnp.where(j < counts, term(lax.dynamic_slice_in_dim(labels, j, 1, 1)), 0)

        zeros = jnp.zeros_like(like) * counts  # Under shard_map, this varies wherever the terms do.
        return lax.fori_loop(jnp.int32(0), counts.max(initial=0), step, zeros)

    is_listed = add_over_labels(lambda index: is_class(index, scores, 1), labels) > 0

    def shortfalls(index: Array) -> Array:
        return _shortfalls(scores, index, 1, is_listed)

    def pullback(g: Array) -> list[Array]:
        return [g * add_over_labels(lambda i: _against_class(jnp.sign(shortfalls(i)), i), scores)]

    value = add_over_labels(lambda i: shortfalls(i).sum(1, keepdims=True), scores[:, :1])
    return value, pullback
