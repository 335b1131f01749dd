"""Losses between real-valued predictions and targets."""

import math
import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_npu._ops.arguments import expect_shape, flag, floating, real, scalar, widen
from jax_npu.losses._common import WithPullback, broadcast, custom_vjp, loss, reduce, weigh


@loss()
def l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Array:
    """`|input - target|`. A weighted mean divides by the sum of `weight`."""
    dtype, errors = _errors(input, target)
    losses, weights = _weighted(_absolute(errors), weight)
    return reduce(losses, reduction, dtype, weights)


@loss()
def mse_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", weight: ArrayLike | None = None
) -> Array:
    """`(input - target) ** 2`. A weighted mean divides by the sum of `weight`."""
    dtype, errors = _errors(input, target)
    losses, weights = _weighted(_squared(errors), weight)
    return reduce(losses, reduction, dtype, weights)


@loss()
def smooth_l1_loss(
    input: ArrayLike, target: ArrayLike, *, reduction: str = "mean", beta: ArrayLike = 1.0
) -> Array:
    """The absolute error, rounded off to a parabola below `beta`."""
    dtype, errors = _errors(input, target)
    beta = scalar("beta", beta, errors, "at least 0", lambda beta: beta >= 0)
    return reduce(_smooth_absolute(errors, beta), reduction, dtype)


@loss()
def huber_loss(
    input: ArrayLike,
    target: ArrayLike,
    reduction: str = "mean",
    delta: ArrayLike = 1.0,
    weight: ArrayLike | None = None,
) -> Array:
    """Half the squared error up to `delta`, then linear. A weighted mean divides by the count."""
    dtype, errors = _errors(input, target)
    delta = scalar("delta", delta, errors, "positive", lambda delta: delta > 0)
    losses, _ = _weighted(_huber(errors, delta), weight)
    return reduce(losses, reduction, dtype)


@loss()
def poisson_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    log_input: bool = True,
    full: bool = False,
    *,
    eps: ArrayLike = 1e-8,
    reduction: str = "mean",
) -> Array:
    """The negative log-likelihood of the counts `target` under a Poisson distribution.

    `input` is the rate, or with `log_input` its logarithm. `full` adds Stirling's approximation of
    `log(target!)`.
    """
    dtype, (x, counts) = widen(floating("input", input), real("target", target))
    x, counts = broadcast(input=x, target=counts)
    if flag("log_input", log_input):
        losses = _poisson_of_log_rate(x, counts)
    else:
        losses = _poisson_of_rate(x, counts, scalar("eps", eps, x))
    if flag("full", full):
        n = jnp.where(counts > 1, counts, 1)
        losses += jnp.where(counts > 1, n * jnp.log(n) - n + 0.5 * jnp.log(2 * math.pi * n), 0)
    return reduce(losses, reduction, dtype)


@loss()
def gaussian_nll_loss(
    input: ArrayLike,
    target: ArrayLike,
    var: ArrayLike,
    full: bool = False,
    eps: ArrayLike = 1e-6,
    reduction: str = "mean",
) -> Array:
    """The negative log-likelihood of `target` under a normal distribution of mean `input`.

    `var` is a scalar, has the shape of `input` without its last axis, or has the rank of `input`
    and broadcasts to it. It is raised to at least `eps`; a negative entry gives NaN. `full` adds
    the constant term.
    """
    if isinstance(var, int | float) and var < 0:
        raise ValueError(f"var must be at least 0, got {var}")
    dtype, (mean, y, var) = widen(
        floating("input", input), real("target", target), real("var", var)
    )
    given = var.shape
    if var.ndim and given == mean.shape[:-1]:
        var = var[..., None]
    if var.ndim and not (
        var.ndim == mean.ndim
        and all(size in (1, full) for size, full in zip(var.shape, mean.shape, strict=True))
    ):
        raise ValueError(
            f"var must be a scalar or have shape {mean.shape[:-1]}, or {mean.shape} with any sizes "
            f"replaced by 1, got {given}"
        )
    mean, y, var = broadcast(input=mean, target=y, var=var)
    floored = jnp.where(var < 0, jnp.nan, jnp.maximum(var, scalar("eps", eps, var)))
    # As in torch, the gradient passes through the floor, so a tiny variance can still grow.
    var = jnp.where(floored == var, var, lax.stop_gradient(floored - var) + var)
    constant = 0.5 * math.log(2 * math.pi) if flag("full", full) else 0
    return reduce(_gaussian(mean - y, var) + constant, reduction, dtype)


def _errors(input: Any, target: Any) -> tuple[np.dtype, Array]:
    dtype, (x, y) = widen(floating("input", input), real("target", target))
    errors = jnp.subtract(*broadcast(input=x, target=y))
    if errors.shape not in (x.shape, y.shape):
        warnings.warn(
            f"input {x.shape} and target {y.shape} broadcast to {errors.shape}, which is rarely "
            "meant; give them the same shape",
            stacklevel=2,
        )
    return dtype, errors


def _weighted(losses: Array, weight: Any) -> tuple[Array, Array | None]:
    if weight is None:
        return losses, None
    weights = real("weight", weight).astype(losses.dtype)
    expect_shape("weight", weights, losses.shape)
    return weigh(weights, losses), weights


@custom_vjp
def _absolute(error: Array) -> WithPullback:
    slope = jnp.sign(error)
    return slope * error, lambda g: [g * slope]


@custom_vjp
def _squared(error: Array) -> WithPullback:
    return error * error, lambda g: [weigh(g, 2 * error)]


@custom_vjp
def _smooth_absolute(error: Array, beta: Array) -> WithPullback:
    is_near = abs(error) < beta
    slope = jnp.where(is_near, error / jnp.where(beta > 0, beta, 1), jnp.sign(error))
    value = jnp.where(is_near, 0.5 * slope * error, slope * error - 0.5 * beta)
    return value, lambda g: [g * slope, -0.5 * g * jnp.where(is_near, slope * slope, 1)]


@custom_vjp
def _huber(error: Array, delta: Array) -> WithPullback:
    is_near = abs(error) < delta
    slope = jnp.where(is_near, error, jnp.sign(error) * delta)
    excess = jnp.where(is_near, 0, abs(error) - delta)
    return slope * (error - 0.5 * slope), lambda g: [g * slope, weigh(g, excess)]


@custom_vjp
def _poisson_of_log_rate(log_rate: Array, count: Array) -> WithPullback:
    rate = jnp.exp(log_rate)
    return rate - weigh(count, log_rate), lambda g: [weigh(g, rate - count), -weigh(g, log_rate)]


@custom_vjp
def _poisson_of_rate(rate: Array, count: Array, eps: Array) -> WithPullback:
    log_rate = jnp.log(rate + eps)

    def pullback(g: Array) -> list[Array]:
        ratio = count / jnp.where((count == 0) & (rate + eps == 0), 1, rate + eps)
        return [weigh(g, 1 - ratio), -weigh(g, log_rate), -weigh(g, ratio)]

    return rate - weigh(count, log_rate), pullback


@custom_vjp
def _gaussian(error: Array, var: Array) -> WithPullback:
    slope = error / var
    value = 0.5 * (jnp.log(var) + slope * error)
    return value, lambda g: [weigh(g, slope), weigh(g, 0.5 * (1 / var - slope * slope))]
