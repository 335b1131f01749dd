"""Losses on class scores and probabilities."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_npu._ops.arguments import (
    count_as,
    expect_shape,
    flag,
    floating,
    integer,
    real,
    scalar,
    static_integer,
    widen,
)
from jax_npu.losses._common import (
    REDUCTIONS,
    WithPullback,
    broadcast,
    check_reduction,
    class_weights,
    custom_vjp,
    factor,
    is_class,
    loss,
    pick,
    reduce,
    sample_weights,
    weigh,
)

_DEFAULT_IGNORE_INDEX = -100


@loss(along=1, indices=["target"])
def nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = _DEFAULT_IGNORE_INDEX,
    reduction: str = "mean",
) -> Array:
    """Minus the log-probability of each sample's class.

    `input` is `[C]` or `[N, C, ...]`, and `target` holds class indices in that shape without C.
    `weight` is `[C]`; the mean divides by the total weight of the samples not ignored.
    """
    dtype, (log_probs,) = widen(floating("input", input))
    targets = _Targets(log_probs, target, weight, ignore_index)
    losses = targets.weighted(_negated_score(log_probs, targets.index, axis=targets.axis))
    return reduce(losses, reduction, dtype, targets.weights)


@loss(along=1, indices=["target"])
def cross_entropy(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    ignore_index: int = _DEFAULT_IGNORE_INDEX,
    reduction: str = "mean",
    label_smoothing: ArrayLike = 0.0,
) -> Array:
    """`nll_loss` of the log-softmax of the logits `input`, along axis 1 (or their only axis).

    `target` holds class indices, or class probabilities in the shape of `input`; with those the
    mean divides by the count. `label_smoothing` mixes in that much of the uniform distribution.
    """
    input, target = floating("input", input), real("target", target)
    is_smoothed = not (isinstance(label_smoothing, int | float) and label_smoothing == 0)
    has_probabilities = jnp.issubdtype(target.dtype, jnp.floating)
    dtype, (logits, *probabilities) = widen(input, target) if has_probabilities else widen(input)
    axis = _class_axis(logits)
    smoothing = scalar(
        "label_smoothing", label_smoothing, logits, "between 0 and 1", lambda s: 0 <= s <= 1
    )
    per_class = 1 if weight is None else class_weights(weight, logits, axis)
    uniform = smoothing / logits.shape[axis]

    if has_probabilities:
        if target.shape != input.shape:
            raise TypeError(
                f"target must hold integer class indices, or probabilities of shape {input.shape}; "
                f"got {target.dtype} of shape {target.shape}"
            )
        if static_integer("ignore_index", ignore_index) >= 0:
            raise ValueError("ignore_index cannot be used when target holds probabilities")
        mass = (1 - smoothing) * probabilities[0] + uniform if is_smoothed else probabilities[0]
        losses = _soft_cross_entropy(logits, mass * per_class, axis=axis)
        return reduce(losses.squeeze(axis), reduction, dtype)

    targets = _Targets(logits, target, weight, ignore_index)
    losses = targets.weighted(_hard_cross_entropy(logits, targets.index, axis=axis))
    if is_smoothed:
        mass = jnp.where(targets.is_counted, uniform * per_class * jnp.ones_like(logits), 0)
        spread = targets.counted(_soft_cross_entropy(logits, mass, axis=axis))
        losses = weigh(1 - smoothing, losses) + spread
    return reduce(losses, reduction, dtype, targets.weights)


@loss()
def kl_div(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", log_target: bool = False
) -> Array:
    """`target * (log(target) - input)`, for log-probabilities `input`; 0 where `target` is 0.

    With `log_target`, `target` holds log-probabilities too. The divergence itself is the reduction
    "batchmean", which divides by the size of axis 0; "mean" divides by the number of elements.
    """
    check_reduction(reduction, (*REDUCTIONS, "batchmean"))
    dtype, (log_q, p) = widen(floating("input", input), real("target", target))
    divergence = _divergence_of_logs if flag("log_target", log_target) else _divergence
    losses = divergence(*broadcast(input=log_q, target=p))
    if reduction == "batchmean":
        return (losses.sum() / count_as(losses.dtype, log_q.shape[:1])).astype(dtype)
    return reduce(losses, reduction, dtype)


@loss()
def binary_cross_entropy(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Array:
    """The cross entropy of the probabilities `input`. Logarithms are floored at -100."""
    dtype, (x, y) = _same_shape(input, target)
    return reduce(_weighted(_binary_cross_entropy(x, y), weight), reduction, dtype)


@loss()
def binary_cross_entropy_with_logits(
    input: ArrayLike,
    target: ArrayLike,
    weight: ArrayLike | None = None,
    *,
    reduction: str = "mean",
    pos_weight: ArrayLike | None = None,
) -> Array:
    """`binary_cross_entropy` of `sigmoid(input)`. `pos_weight` scales the positive term."""
    dtype, (x, y) = _same_shape(input, target)
    positive = y if pos_weight is None else weigh(y, factor("pos_weight", pos_weight, x))
    return reduce(_weighted(_logistic(x, positive, 1 - y), weight), reduction, dtype)


@loss(along=-1)
def multilabel_soft_margin_loss(
    input: ArrayLike, target: ArrayLike, weight: ArrayLike | None = None, *, reduction: str = "mean"
) -> Array:
    """`binary_cross_entropy_with_logits`, averaged over the classes on the last axis."""
    dtype, (x, y) = widen(floating("input", input), real("target", target))
    if x.ndim == 0:
        raise ValueError("input must have a class axis, got a scalar")
    y = factor("target", y, x)
    losses = _weighted(_logistic(x, y, 1 - y), weight)
    return reduce(losses.mean(-1), reduction, dtype)


@loss()
def soft_margin_loss(input: ArrayLike, target: ArrayLike, *, reduction: str = "mean") -> Array:
    """`log(1 + exp(-target * input))`, for targets of 1 or -1."""
    dtype, (x, y) = widen(floating("input", input), real("target", target))
    return reduce(_softplus(-weigh(factor("target", y, x), x)), reduction, dtype)


def _class_axis(scores: Array) -> int:
    axis = min(scores.ndim - 1, 1)
    if scores.ndim == 0 or scores.shape[axis] == 0:
        raise ValueError(f"input must have shape [C] or [N, C, ...] with C > 0, got {scores.shape}")
    return axis


class _Targets:
    """Checked class indices and their weights, with the class axis kept at size 1."""

    def __init__(self, scores: Array, target: Any, weight: Any, ignore_index: int) -> None:
        self.axis = _class_axis(scores)
        index = integer("target", target)
        shape = scores.shape[: self.axis] + scores.shape[self.axis + 1 :]
        expect_shape("target", index, shape, shape or (1,))
        index = jnp.expand_dims(index.reshape(shape), self.axis)
        self.is_counted = index != static_integer("ignore_index", ignore_index)
        self.index = jnp.where(self.is_counted, index, 0)
        weights = sample_weights(weight, self.index, scores, self.axis)
        self._weights = jnp.where(self.is_counted, weights, 0)
        self.weights = self._weights.squeeze(self.axis)

    def counted(self, losses: Array) -> Array:
        """Drops the class axis, and puts 0 for the ignored samples."""
        return jnp.where(self.is_counted, losses, 0).squeeze(self.axis)

    def weighted(self, losses: Array) -> Array:
        return self.counted(weigh(self._weights, losses))


def _weighted(losses: Array, weight: Any) -> Array:
    return losses if weight is None else weigh(factor("weight", weight, losses), losses)


def _same_shape(input: Any, target: Any) -> tuple[Any, list[Array]]:
    x, y = floating("input", input), real("target", target)
    expect_shape("target", y, x.shape)
    return widen(x, y)


@custom_vjp
def _negated_score(scores: Array, index: Array, *, axis: int) -> WithPullback:
    def pullback(g: Array) -> list[Array]:
        # A NaN, as for a class out of range, must show although no class matches.
        return [jnp.where(is_class(index, scores, axis) | jnp.isnan(g), -g, 0)]

    return -pick(scores, index, axis), pullback


def _softmax_parts(logits: Array, axis: int) -> tuple[Array, Array, Array]:
    """Returns the largest logit, the exponentials relative to it, and their sum."""
    largest = lax.stop_gradient(logits.max(axis, keepdims=True))
    exponentials = jnp.exp(logits - largest)
    return largest, exponentials, exponentials.sum(axis, keepdims=True)


@custom_vjp
def _hard_cross_entropy(logits: Array, index: Array, *, axis: int) -> WithPullback:
    largest, exponentials, total = _softmax_parts(logits, axis)

    def pullback(g: Array) -> list[Array]:
        return [exponentials * (g / total) - jnp.where(is_class(index, logits, axis), g, 0)]

    return jnp.log(total) - (pick(logits, index, axis) - largest), pullback


@custom_vjp
def _soft_cross_entropy(logits: Array, mass: Array, *, axis: int) -> WithPullback:
    largest, exponentials, total = _softmax_parts(logits, axis)
    surprisal = jnp.log(total) - (logits - largest)
    # A forbidden class with no mass adds nothing, to the loss or to the gradient in the mass.
    surprisal = jnp.where((mass == 0) & (surprisal == jnp.inf), 0, surprisal)

    def pullback(g: Array) -> list[Array]:
        scale = g * mass.sum(axis, keepdims=True) / total
        return [exponentials * scale - g * mass, weigh(g, surprisal)]

    return (mass * surprisal).sum(axis, keepdims=True), pullback


@custom_vjp
def _divergence(log_q: Array, p: Array) -> WithPullback:
    is_zero = p == 0
    log_ratio = jnp.where(is_zero, 0, jnp.log(jnp.where(is_zero, 1, p)) - log_q)
    return p * log_ratio, lambda g: [-g * p, jnp.where(is_zero, 0, weigh(g, log_ratio + 1))]


@custom_vjp
def _divergence_of_logs(log_q: Array, log_p: Array) -> WithPullback:
    p = jnp.exp(log_p)
    log_ratio = jnp.where(p == 0, 0, log_p - log_q)
    return p * log_ratio, lambda g: [-g * p, weigh(g * p, log_ratio + 1)]


@custom_vjp
def _binary_cross_entropy(x: Array, y: Array) -> WithPullback:
    log_yes, log_no = jnp.maximum(jnp.log(x), -100), jnp.maximum(jnp.log1p(-x), -100)

    def pullback(g: Array) -> list[Array]:
        return [g * (x - y) / jnp.maximum((1 - x) * x, 1e-12), g * (log_no - log_yes)]

    return (y - 1) * log_no - y * log_yes, pullback


def _softplus_both_ways(x: Array) -> tuple[Array, Array]:
    """`softplus(x)` and `softplus(-x)`, from one exponential that cannot overflow."""
    tail = jnp.log1p(jnp.exp(-abs(x)))
    return jnp.where(x >= 0, x, 0) + tail, jnp.where(x >= 0, 0, -x) + tail


@custom_vjp
def _softplus(x: Array) -> WithPullback:
    return _softplus_both_ways(x)[0], lambda g: [g * lax.logistic(x)]


@custom_vjp
def _logistic(x: Array, positive: Array, negative: Array) -> WithPullback:
    """The cross entropy of the logit `x`, given how much of each outcome was seen."""
    if_negative, if_positive = _softplus_both_ways(x)

    def pullback(g: Array) -> list[Array]:
        slope = negative * lax.logistic(x) - positive * lax.logistic(-x)
        return [g * slope, weigh(g, if_positive), weigh(g, if_negative)]

    return weigh(positive, if_positive) + weigh(negative, if_negative), pullback
