"""Batch normalisation whose statistics span several devices."""

import operator
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax_npu._ops.arguments import (
    compiled,
    count_as,
    expect_shape,
    flag,
    floating,
    is_hashable,
    real,
    scalar,
    static_integer,
    wide_type,
)
from jax_npu._ops.batch_statistics import blend, gather_stats, sums
from jax_npu._ops.explicit_sharding import Models, ResultModels, axes_of


def _sums_follow_channels(given: Mapping[str, Any]) -> list[Models]:
    channels = [axes_of(given["input"])[given.get("axis", 1)]]
    return [[channels], [channels], []]


@compiled(_sums_follow_channels)
def batch_norm_stats(
    input: ArrayLike, *, axis: int = 1, mask: ArrayLike | None = None
) -> tuple[Array, Array, Array]:
    """Returns one device's `(sum, square_sum, count)` for `batch_norm_gather_stats_update`.

    Args:
      input: Activations with C channels along `axis`.
      mask: Which values count: one flag for each row, `[N]`, or an array that broadcasts to
        `input` and has size 1 along `axis`.

    Returns:
      Two arrays of shape `[C]` and a scalar, in at least float32.
    """
    batch = _Batch(input, axis, mask)
    if batch.count.ndim:
        raise ValueError(f"mask must have size 1 along axis {axis}: there is one count for all")
    total, squares = batch.sums(jnp.zeros(batch.channels, batch.dtype))
    return total, squares, batch.count


def _each_follows(*names: str) -> ResultModels:
    return lambda given: [[axes_of(given[name])] for name in names]


@compiled(_each_follows("sum", "sum", "running_mean", "running_var"))
def batch_norm_gather_stats_update(
    input: ArrayLike,
    sum: ArrayLike,
    square_sum: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    momentum: ArrayLike,
    eps: ArrayLike,
    counts: ArrayLike,
) -> tuple[Array, Array, Array | None, Array | None]:
    """Combines the statistics of D devices, as torch_npu's operator of this name does.

    Args:
      input: This device's activations, `[N, C, ...]`. Only their shape is used.
      sum: Each device's sum for each channel, `[D, C]`.
      square_sum: Likewise, of the squares.
      running_mean: `[C]`, or None.
      running_var: `[C]`, or None. It takes in the *biased* variance.
      momentum: The weight of this batch in the running statistics.
      eps: Added to the variance.
      counts: How many values of each channel each device saw, `[D]`, of any numeric type.

    Returns:
      `(mean, invstd, new_running_mean, new_running_var)`. If all counts are 0, the running
      statistics are returned unchanged.
    """
    input, total = real("input", input), floating("sum", sum)
    squares, counts = floating("square_sum", square_sum), real("counts", counts)
    if total.ndim != 2:
        raise ValueError(f"sum must have shape [devices, channels], got {total.shape}")
    devices, channels = total.shape
    if input.shape[1:2] != (channels,):
        raise ValueError(
            f"input must have the {channels} channels of sum along axis 1, got shape {input.shape}"
        )
    expect_shape("square_sum", squares, total.shape)
    expect_shape("counts", counts, (devices,))
    running = _per_channel(channels, running_mean=running_mean, running_var=running_var)

    dtype = wide_type(total.dtype)
    zeros = jnp.zeros(channels, dtype)
    mean, invstd, *updated = gather_stats(
        *(x.astype(dtype) for x in (total, squares, counts)),
        *(zeros if x is None else x.astype(dtype) for x in running),
        scalar("momentum", momentum, zeros),
        _epsilon(eps, zeros),
    )
    new_mean, new_var = map(_cast_like, updated, running)
    return mean.astype(total.dtype), invstd.astype(total.dtype), new_mean, new_var


def sync_batch_norm(
    input: ArrayLike,
    running_mean: ArrayLike | None,
    running_var: ArrayLike | None,
    weight: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    training: bool = True,
    momentum: ArrayLike = 0.1,
    eps: ArrayLike = 1e-5,
    *,
    axis_name: Hashable = None,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    axis: int = 1,
    mask: ArrayLike | None = None,
) -> tuple[Array, Array | None, Array | None]:
    """Normalises `input` as torch's batch norm would the batch of all devices together.

    Args:
      input: Activations with C channels along `axis`.
      running_mean: `[C]`, or None when training.
      running_var: `[C]`, or None when training. It takes in the unbiased variance.
      weight: `[C]` scales, or None.
      bias: `[C]` offsets, or None.
      training: Whether to use the batch's statistics, not the running ones.
      momentum: The weight of this batch in the running statistics.
      eps: Added to the variance.
      axis_name: The axis or axes of `shard_map`, `pmap` or `vmap` to synchronise over. Under plain
        `jit` the array is already the whole batch, however it is sharded: pass None.
      axis_index_groups: Synchronise only within these groups, as for `jax.lax.psum`.
      mask: Which values are real: one flag for each row, `[N]`, or any other array that broadcasts
        to `input`. The others may hold anything, and their output is 0. Devices and channels may
        differ in how many they have, and may have none.

    Returns:
      `(output, new_running_mean, new_running_var)`. The running statistics carry no gradient.
    """
    return _sync_batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps,
        _Peers.checked(axis_name, axis_index_groups), axis, mask,
    )  # fmt: skip


def normalize_as_layer(
    layer: Any,
    x: Array,
    mean: Array,
    var: Array,
    scale: Array | None,
    bias: Array | None,
    training: bool,
    axis_name: Hashable,
    mask: Array | None,
) -> tuple[Array, Any, Any]:
    """`sync_batch_norm` with the settings and type promotion of a Flax `BatchNorm` layer."""
    dtype = layer.dtype or jnp.result_type(float, *(a for a in (x, scale, bias) if a is not None))
    output, new_mean, new_var = sync_batch_norm(
        jnp.asarray(x, jnp.result_type(x, dtype)),
        mean,
        var,
        scale,
        bias,
        training,
        1 - layer.momentum,
        layer.epsilon,
        axis_name=axis_name,
        axis_index_groups=layer.axis_index_groups if axis_name == layer.axis_name else None,
        axis=layer.axis,
        mask=mask,
    )
    return output.astype(dtype), new_mean, new_var


class _Peers(NamedTuple):
    """The devices that share statistics."""

    axis_name: Hashable
    groups: tuple[tuple[int, ...], ...] | None

    @staticmethod
    def checked(axis_name: Any, groups: Any) -> "_Peers":
        axis_name = tuple(axis_name) if isinstance(axis_name, list) else axis_name
        if not is_hashable(axis_name):
            raise TypeError(f"axis_name must be a name or a tuple of names, got {axis_name!r}")
        if groups is None:
            return _Peers(axis_name, None)
        if axis_name in (None, ()):
            raise ValueError("axis_index_groups needs the axis_name whose indices it groups")
        try:
            return _Peers(axis_name, tuple(tuple(map(operator.index, group)) for group in groups))
        except TypeError:
            raise TypeError(
                f"axis_index_groups must be lists of integers, got {groups!r}"
            ) from None

    def gather(self, *vectors: Array) -> list[Array]:
        """Stacks every device's copy of each vector; devices outside the group give zeros."""
        if self.axis_name is None:
            return [vector[None] for vector in vectors]
        # Unlike that of all_gather, the result of psum is known to be the same on every device.
        is_mine = jnp.arange(lax.axis_size(self.axis_name)) == lax.axis_index(self.axis_name)
        rows = jnp.where(is_mine[:, None], jnp.concatenate(vectors), 0)
        rows = lax.psum(rows, self.axis_name, axis_index_groups=self.groups)
        return list(lax.split(rows, [vector.size for vector in vectors], 1))


@compiled(_each_follows("input", "running_mean", "running_var"))
def _sync_batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: Any,
    eps: Any,
    peers: _Peers,
    axis: int,
    mask: Any,
) -> tuple[Array, Array | None, Array | None]:
    batch = _Batch(input, axis, mask)
    running_mean, running_var, weight, bias = _per_channel(
        batch.channels, running_mean=running_mean, running_var=running_var, weight=weight, bias=bias
    )
    eps, momentum = _epsilon(eps, batch.count), scalar("momentum", momentum, batch.count)
    if flag("training", training):
        mean, invstd, variance, count = _synchronised_moments(batch, peers, eps)

        def update(old: Array | None, new: Array) -> Array | None:
            if old is None:
                return None
            new = blend(old.astype(batch.dtype), lax.stop_gradient(new), momentum, count)
            return new.astype(old.dtype)

        running_mean = update(running_mean, mean)
        running_var = update(running_var, variance * (count / jnp.maximum(count - 1, 1)))
    elif running_mean is None or running_var is None:
        raise ValueError("running_mean and running_var are needed when training is False")
    else:
        mean = running_mean.astype(batch.dtype)
        invstd = lax.rsqrt(running_var.astype(batch.dtype) + eps)

    # Masking before the product keeps padding out of the gradient of the scale.
    output = batch.masked(batch.input.astype(batch.dtype) - batch.spread(mean))
    output *= batch.spread(invstd if weight is None else invstd * weight.astype(batch.dtype))
    if bias is not None:
        output = batch.masked(output + batch.spread(bias.astype(batch.dtype)))
    return output.astype(batch.input.dtype), running_mean, running_var


def _synchronised_moments(batch: "_Batch", peers: _Peers, eps: Array) -> tuple[Array, ...]:
    """Returns the mean, inverse deviation, biased variance and count, with one collective.

    A variance from plain sums of squares is lost when the mean is large beside the deviation. So
    each device sums around its own mean, and the sums are then moved to a common centre.
    """
    values = batch.masked(lax.stop_gradient(batch.input).astype(batch.dtype))
    centre = values.sum(batch.other_axes) / jnp.maximum(batch.count, 1)
    centres, totals, squares, counts = peers.gather(
        centre, *batch.sums(centre), batch.count.ravel()
    )
    centres, counts = lax.stop_gradient((centres, counts))

    count = counts.sum(0)
    common = (counts * centres).sum(0) / jnp.maximum(count, 1)
    offsets = centres - common[None]
    squares += offsets * (2 * totals + counts * offsets)
    totals += counts * offsets
    if batch.count.ndim:  # The operator takes one count for all channels, so it is given means.
        totals, squares = ((x.sum(0) / jnp.maximum(count, 1))[None] for x in (totals, squares))
        counts = jnp.ones((1, 1), count.dtype)
    zeros = jnp.zeros_like(common)  # With a momentum of 1, the running variance is the batch's.
    mean, invstd, _, variance = gather_stats(
        totals, squares, counts[:, 0], zeros, zeros, jnp.ones_like(eps), eps
    )
    return common + mean, invstd, variance, count


class _Batch:
    """Checked activations, with their channel axis and their mask.

    `count` is a scalar, or `[C]` if the mask has a flag for each channel.
    """

    def __init__(self, input: Any, axis: int, mask: Any) -> None:
        self.input = floating("input", input)
        shape, rank = self.input.shape, self.input.ndim
        axis = static_integer("axis", axis)
        if rank < 2:
            raise ValueError(f"input must have a batch axis and a channel axis, got shape {shape}")
        if not -rank <= axis < rank:
            raise ValueError(f"axis {axis} is out of range for an input of shape {shape}")
        self.axis = axis % rank
        self.other_axes = tuple(a for a in range(rank) if a != self.axis)
        self.channels = shape[self.axis]
        self.dtype = wide_type(self.input.dtype)
        self.mask = None if mask is None else self._full_mask(real("mask", mask))
        if self.mask is None:
            self.count = count_as(self.dtype, [shape[a] for a in self.other_axes])
        else:
            is_shared = self.mask.shape[self.axis] == 1
            self.count = self.mask.sum(None if is_shared else self.other_axes).astype(self.dtype)

    def _full_mask(self, mask: Array) -> Array:
        """The mask, broadcast along every axis but that of the channels."""
        shape = self.input.shape
        if mask.shape == shape[:1]:
            flags = lax.expand_dims(mask, range(1, len(shape)))
        else:
            flags = lax.broadcast_to_rank(mask, max(mask.ndim, len(shape)))
        if flags.ndim != len(shape) or any(
            size not in (1, full) for size, full in zip(flags.shape, shape, strict=True)
        ):
            raise ValueError(
                f"mask must have shape {shape[:1]} or broadcast to {shape}, got {mask.shape}"
            )
        channel = lax.slice_in_dim(self.input, 0, 1, axis=self.axis)
        return (flags != 0) & jnp.ones_like(channel, bool)

    def masked(self, x: Array) -> Array:
        return x if self.mask is None else jnp.where(self.mask, x, 0)

    def spread(self, per_channel: Array) -> Array:
        return lax.expand_dims(per_channel, self.other_axes)

    def sums(self, centre: Array) -> Sequence[Array]:
        """The sums of `input - centre` and of its square, for each channel."""
        if self.count.ndim:  # The kernel's mask is the same for all channels.
            deviations = self.masked(self.input.astype(self.dtype) - self.spread(centre))
            return sums(self._around_channels(deviations), jnp.zeros_like(centre))
        mask = [] if self.mask is None else [self._around_channels(self.mask)[:, 0]]
        return sums(self._around_channels(self.input), centre, *mask)

    def _around_channels(self, x: Array) -> Array:
        """Reshapes an array to `[outer, C, inner]`."""
        x = lax.collapse(x, self.axis + 1) if self.axis + 1 < x.ndim else x[..., None]
        return lax.collapse(x, 0, self.axis) if self.axis else x[None]


def _per_channel(channels: int, **named: Any) -> list[Array | None]:
    arrays = {name: None if x is None else floating(name, x) for name, x in named.items()}
    for name, array in arrays.items():
        if array is not None:
            expect_shape(name, array, (channels,))
    return list(arrays.values())


def _epsilon(eps: Any, like: Array) -> Array:
    return scalar("eps", eps, like, "at least 0", lambda eps: eps >= 0)


def _cast_like(x: Array, model: Array | None) -> Array | None:
    return None if model is None else x.astype(model.dtype)
