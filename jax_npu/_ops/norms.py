"""The p-norm and its derivative, with torch's conventions where it has none."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from jax_npu._ops.arguments import static_number

# Takes a function of the coordinates, and `jnp.add` or `jnp.maximum` to combine its values.
Fold = Callable[[Callable[[Array], Array], Callable[[Array, Array], Array]], Array]


def norm_order(p: Any) -> float:
    p = static_number("p", p)
    if not p >= 0:
        raise ValueError(f"p must be between 0 and infinity, got {p}")
    return p


def norm(fold: Fold, p: float) -> Array:
    """The p-norm of the coordinates that `fold` visits."""
    if p == 0:
        return fold(lambda x: jnp.minimum(jnp.ceil(abs(x)), 1), jnp.add)
    if p == 1:
        return fold(abs, jnp.add)
    if p == 2:
        return jnp.sqrt(fold(jnp.square, jnp.add))
    largest = fold(abs, jnp.maximum)
    if p == math.inf:
        return largest
    # Relative to the largest coordinate, no power overflows.
    scale = jnp.where((largest > 0) & (largest < math.inf), largest, 1)
    return scale * fold(lambda x: (abs(x) / scale) ** p, jnp.add) ** (1 / p)


def norm_slope(x: Array, length: Array, p: float) -> Array:
    """The derivative of a vector's p-norm, `length`, in its coordinate `x`.

    It is 0 at a zero coordinate, and for p = inf it is 1 in size at every largest one.
    """
    if p == 0:
        return jnp.zeros_like(x)
    if p == 1:
        return jnp.sign(x)
    if p == math.inf:
        return jnp.where(abs(x) == length, jnp.sign(x), 0)
    # Zeros are replaced before they are divided by, so that second derivatives stay finite too.
    ratio = x / jnp.where(length == 0, 1, length)
    if p == 2:
        return ratio
    return jnp.sign(ratio) * jnp.where(ratio == 0, 1, abs(ratio)) ** (p - 1)
