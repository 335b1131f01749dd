"""The two primitives under synchronised batch norm: one device's sums, and their combination."""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax_npu._ops.custom_call import CustomCall


def blend(old: Array, new: Array, momentum: Array, count: Array) -> Array:
    """Updates a running statistic, unless the batch was empty."""
    return jnp.where(count == 0, old, (1 - momentum) * old + momentum * new)


def _portable_sums(x: Array, centre: Array, mask: Array | None = None) -> list[Array]:
    deviations = x.astype(centre.dtype) - centre[..., None, :, None]
    if mask is not None:
        deviations = jnp.where(mask[..., :, None, :], deviations, 0)
    return [deviations.sum((-3, -1)), jnp.square(deviations).sum((-3, -1))]


# Its derivative is elementwise, and is left for the compiler to fuse with the layer's own.
sums = CustomCall("batch_norm_sums", _portable_sums, "...oci,...c,...oi->...c,...c")


def _moments(totals: Array, squares: Array, counts: Array) -> tuple[Array, Array, Array, Array]:
    """Returns the count, its reciprocal, the mean and the variance, which may be negative."""
    count = counts.sum(-1, keepdims=True)
    divisor = jnp.where(count == 0, jnp.inf, count)
    mean = totals.sum(-2) / divisor
    return count, 1 / divisor, mean, squares.sum(-2) / divisor - mean * mean


def _portable_gather(
    totals: Array,
    squares: Array,
    counts: Array,
    running_mean: Array,
    running_var: Array,
    momentum: Array,
    eps: Array,
) -> list[Array]:
    count, _, mean, variance = _moments(totals, squares, counts)
    variance = jnp.where(variance < 0, 0, variance)
    return [
        mean,
        lax.rsqrt(variance + eps[..., None]),
        blend(running_mean, mean, momentum[..., None], count),
        blend(running_var, variance, momentum[..., None], count),
    ]


def _portable_gather_backward(
    totals: Array, squares: Array, counts: Array, d_mean: Array, d_variance: Array
) -> list[Array]:
    """The gradients in the sums and the sums of squares, which all devices share."""
    _, share, mean, variance = _moments(totals, squares, counts)
    d_variance = jnp.where(variance < 0, 0, d_variance)
    return [(d_mean - 2 * mean * d_variance) * share, d_variance * share]


gather_stats = CustomCall(
    "batch_norm_gather_stats",
    _portable_gather,
    "...Dc,...Dc,...D,...c,...c,...,...->...c,...c,...c,...c",
)
_gather_stats_backward = CustomCall(
    "batch_norm_gather_stats_backward",
    _portable_gather_backward,
    "...Dc,...Dc,...D,...c,...c->...c,...c",
)


@gather_stats.def_pullback(operands=2, results=4)
def _gather_stats_pullback(
    cotangents: Sequence[Array], operands: Sequence[Array], results: Sequence[Array]
) -> list[Array]:
    d_mean, d_invstd, d_running_mean, d_running_var = cotangents
    totals, squares, counts, _, _, momentum, _ = operands
    d_mean += momentum[..., None] * d_running_mean
    d_variance = momentum[..., None] * d_running_var - 0.5 * results[1] ** 3 * d_invstd
    gradients = _gather_stats_backward(totals, squares, counts, d_mean, d_variance)
    return [gradient[..., None, :] for gradient in gradients]
