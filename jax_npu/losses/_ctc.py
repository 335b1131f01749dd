"""Connectionist temporal classification: checks and target layouts around the lattice."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jax_npu._ops.arguments import (
    compiled,
    expect_shape,
    flag,
    floating,
    integer,
    static_integer,
)
from jax_npu._ops.ctc import negative_log_likelihood
from jax_npu._ops.explicit_sharding import Models, axes_of
from jax_npu.losses._common import reduce


def ctc_loss(
    log_probs: ArrayLike,
    targets: ArrayLike,
    input_lengths: ArrayLike | Sequence[int],
    target_lengths: ArrayLike | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Array:
    """The negative log-likelihood of each target, summed over all its alignments to the frames.

    Args:
      log_probs: `[T, N, C]` log-probabilities for T frames, N samples and C classes, or `[T, C]`.
      targets: `[N, S]` labels padded with any value, or all targets concatenated in one vector.
      input_lengths: `[N]` frame counts, at most T. They may be traced.
      target_lengths: `[N]` label counts. They may be traced.
      blank: The class that stands for no label.
      reduction: "none", "sum", or "mean", which first divides each loss by its target's length.
      zero_infinity: Whether a target that cannot be aligned gives a loss and a gradient of 0,
        instead of `inf` and NaN.

    A length that is out of range raises if it is a Python or NumPy value. On the device it cannot,
    and like a label that is out of range it makes its sample's loss NaN. Concatenated targets must
    be as long as their lengths add up to; with lengths on the device, they may end in padding.
    """
    log_probs, targets = floating("log_probs", log_probs), integer("targets", targets)
    if log_probs.ndim not in (2, 3):
        raise ValueError(f"log_probs must have shape [T, N, C] or [T, C], got {log_probs.shape}")
    frames, classes = log_probs.shape[0], log_probs.shape[-1]
    samples = log_probs.shape[1] if log_probs.ndim == 3 else 1
    if not (targets.ndim == 1 or (targets.ndim == 2 and targets.shape[0] == samples)):
        raise ValueError(
            f"targets must have shape [{samples}, S] or be one vector, got {targets.shape}"
        )
    if not 0 <= static_integer("blank", blank) < classes:
        raise ValueError(f"blank must be a class from 0 to {classes - 1}, got {blank}")

    longest = targets.shape[-1]
    frame_counts, _ = _lengths("input_lengths", input_lengths, samples, frames)
    label_counts, known = _lengths("target_lengths", target_lengths, samples, longest)
    if targets.ndim == 1 and known is not None and not jax.export.is_symbolic_dim(longest):
        if known.sum() != longest:
            raise ValueError(f"target_lengths add up to {known.sum()}, but targets has {longest}")
        # A power of two, so that batches of similar targets share a compilation.
        longest = min(longest, 1 << int(known.max(initial=0)).bit_length())
    # A target of T + 1 labels cannot be aligned, so it can stand for every longer one.
    width = jax.core.min_dim(longest, frames + 1)
    return _ctc_loss(
        log_probs, targets, frame_counts, label_counts, (width,), blank, reduction, zero_infinity
    )


def _lengths(name: str, value: Any, samples: int, limit: int) -> tuple[Array, np.ndarray | None]:
    """Returns checked lengths, and their values if those are known without asking a device."""
    lengths = integer(name, value)
    expect_shape(name, lengths, (samples,), *([()] if samples == 1 else []))
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        return lengths, None
    known = np.asarray(value)
    if (known < 0).any() or (not jax.export.is_symbolic_dim(limit) and (known > limit).any()):
        raise ValueError(f"{name} must be between 0 and {limit}, got {known}")
    return lengths, known


def _samples(given: Mapping[str, Any]) -> list[Models]:
    counts = (axes_of(given[name]) for name in ("frame_counts", "label_counts"))
    return [[axes_of(given["log_probs"])[1:-1], axes_of(given["targets"])[:-1], *counts]]


@compiled(_samples)
def _ctc_loss(
    log_probs: Array,
    targets: Array,
    frame_counts: Array,
    label_counts: Array,
    label_shape: tuple[int],
    blank: int,
    reduction: str,
    zero_infinity: bool,
) -> Array:
    (width,) = label_shape  # In a tuple, it is static even if it is symbolic.
    is_batched = log_probs.ndim == 3
    log_probs = log_probs if is_batched else log_probs[:, None]
    frames, _, classes = log_probs.shape
    frame_counts, label_counts = jnp.atleast_1d(frame_counts), jnp.atleast_1d(label_counts)

    position = jnp.arange(width, dtype=jnp.int32)[None]
    if targets.ndim == 2:
        ends, labels = label_counts, targets[:, :width]
    else:
        ends = jnp.cumsum(jnp.maximum(label_counts, 0))
        labels = jnp.take(targets, (ends - label_counts)[:, None] + position, mode="clip")
    labels = jnp.where(position < label_counts[:, None], labels, blank)

    is_valid = (
        ((labels >= 0) & (labels < classes)).all(1)
        & (frame_counts >= 0)
        & (frame_counts <= frames)
        & (label_counts >= 0)
        & (ends <= targets.shape[-1])
    )
    labels = jnp.pad(labels, ((0, 0), (0, 1)), constant_values=blank)
    losses = negative_log_likelihood(
        log_probs,
        jnp.clip(labels, 0, classes - 1).astype(jnp.int32),
        jnp.clip(frame_counts, 0, frames).astype(jnp.int32),
        jnp.clip(label_counts, 0, width).astype(jnp.int32),
    )
    losses *= jnp.where(is_valid, 1, jnp.nan).astype(losses.dtype)
    if flag("zero_infinity", zero_infinity):
        losses = jnp.where(losses == jnp.inf, 0, losses)
    if reduction == "mean":
        losses /= jnp.maximum(label_counts, 1).astype(losses.dtype)
    return reduce(losses if is_batched else losses[0], reduction, log_probs.dtype)
