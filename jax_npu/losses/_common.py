"""What all losses share: custom VJPs, reductions and argument checks."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from jax_npu._ops.arguments import (
    P,
    as_cotangent,
    common_shape,
    compiled,
    count_as,
    expect_shape,
    real,
)
from jax_npu._ops.explicit_sharding import Models, axes_of

Pullback = Callable[[Array], Sequence[Array]]
WithPullback = tuple[Array, Pullback]

REDUCTIONS = ("none", "mean", "sum")


def loss(
    *, along: int | None = None, indices: Sequence[str] = ()
) -> Callable[[Callable[P, Array]], Callable[P, Array]]:
    """Marks a public loss. Its backward pass keeps nothing but the arguments.

    Args:
      along: The axis of the inputs that one loss sums over, unless each element has its own.
      indices: The arguments whose integers are class indices.
    """

    def decorate(function: Callable[P, Array]) -> Callable[P, Array]:
        parameters = inspect.signature(function).parameters.values()
        operands = [x.name for x in parameters if x.default is x.empty]

        def result_models(given: Mapping[str, Any]) -> list[Models]:
            models = [axes_of(given[name]) for name in operands]
            rank = len(models[0])
            for axes in models:
                if along is not None and len(axes) == rank > 0:
                    del axes[min(along, rank - 1)]
            return [models]

        return compiled(result_models, remat=True, indices=indices)(function)

    return decorate


def custom_vjp(function: Callable[..., WithPullback]) -> Callable[..., Array]:
    """Makes a `jax.custom_vjp` of a function that returns its value and its pullback.

    Arrays go by position, static options by keyword. The pullback returns the gradients of the
    leading operands, in their broadcast shape; the rest, such as weights, are left to autodiff. It
    is itself ordinary JAX code, which is what gives second derivatives.
    """

    @functools.wraps(function)
    def wrapper(*operands: Array | None, **options: Any) -> Array:
        def value(*operands: Array) -> Array:
            return function(*operands, **options)[0]

        def backward(operands: Sequence[Array], cotangent: Array) -> tuple[Array, ...]:
            gradients = function(*operands, **options)[1](cotangent)
            leading, rest = operands[: len(gradients)], operands[len(gradients) :]
            _, autodiff = jax.vjp(functools.partial(value, *leading), *rest)
            return *map(as_cotangent, gradients, leading), *autodiff(cotangent)

        differentiable = jax.custom_vjp(value)
        differentiable.defvjp(lambda *operands: (value(*operands), operands), backward)
        return differentiable(*operands)

    return wrapper


def weigh(weight: Array, x: Array) -> Array:
    """`weight * x`, where a weight of 0 also cancels an infinity. A NaN still shows."""
    return weight * jnp.where((weight == 0) & jnp.isinf(x), 0, x)


def check_reduction(reduction: str, allowed: Sequence[str] = REDUCTIONS) -> None:
    if reduction not in allowed:
        choices = ", ".join(map(repr, allowed))
        raise ValueError(f"reduction must be one of {choices}, got {reduction!r}")


def reduce(losses: Array, reduction: str, dtype: DTypeLike, weights: Array | None = None) -> Array:
    """Reduces, then rounds to `dtype`. The mean is over the sum of `weights`, or the count."""
    check_reduction(reduction)
    if reduction == "sum":
        losses = losses.sum()
    elif reduction == "mean":
        losses = losses.sum() / (
            count_as(losses.dtype, losses.shape) if weights is None else weights.sum()
        )
    return losses.astype(dtype)


def factor(name: str, value: Any, like: Array) -> Array:
    """Checks a weight that must broadcast to `like` without enlarging it. None means 1."""
    array = real(name, 1 if value is None else value)
    if common_shape(**{name: array.shape, "input": like.shape}) != like.shape:
        raise ValueError(f"{name} must broadcast to shape {like.shape}, got {array.shape}")
    return jax.lax.broadcast_to_rank(array.astype(like.dtype), like.ndim)


def broadcast(**named: Array) -> list[Array]:
    common_shape(**{name: array.shape for name, array in named.items()})
    return jnp.broadcast_arrays(*named.values())


def class_weights(weight: Any, scores: Array, axis: int) -> Array:
    """Checks one weight for each class, and lines them up with `axis` of `scores`."""
    array = real("weight", weight)
    expect_shape("weight", array, (scores.shape[axis],))
    return array.astype(scores.dtype).reshape(_along(scores, axis))


def _along(scores: Array, axis: int) -> list[int]:
    return [size if a == axis else 1 for a, size in enumerate(scores.shape)]


def is_class(index: Array, scores: Array, axis: int) -> Array:
    """Marks class `index`, which has size 1 along `axis`, among `scores`."""
    return jax.lax.broadcasted_iota(index.dtype, _along(scores, axis), axis) == index


def pick(scores: Array, index: Array, axis: int) -> Array:
    """The scores of class `index`, which has size 1 along `axis`; NaN if it is out of range."""
    return jnp.take_along_axis(scores, index, axis, "fill", jnp.nan, wrap_negative_indices=False)


def sample_weights(weight: Any, index: Array, scores: Array, axis: int) -> Array:
    """The weight of each sample's class.

    A jitted function cannot raise, so a class out of range weighs NaN, which shows in both the
    loss and its gradient.
    """
    weights = jnp.ones((), scores.dtype)
    if weight is not None:
        chosen = jnp.where(is_class(index, scores, axis), class_weights(weight, scores, axis), 0)
        weights = chosen.sum(axis, keepdims=True)
    return jnp.where((index >= 0) & (index < scores.shape[axis]), weights, jnp.nan)
