"""Layers for Flax Linen. Importing this module needs Flax; the rest of the package does not."""

import jax.numpy as jnp
from flax import linen as nn
from jax import Array

from jax_npu._ops.batch_norm import normalize_as_layer

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(nn.BatchNorm):
    """`linen.BatchNorm`, with its arguments and variables, computed by `jax_npu.sync_batch_norm`.

    Set `axis_name` under `shard_map` or `pmap`; under plain `jit` the statistics already span all
    devices. `momentum` keeps Flax's meaning, the weight of the *old* running statistics. As in
    torch, the running variance is unbiased.
    """

    @nn.compact
    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Normalises `x`. `mask` is as for Flax's layer, or `[N]` to mark the real rows."""
        training = not nn.merge_param(
            "use_running_average", self.use_running_average, use_running_average
        )
        shape = (x.shape[self.axis],)
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape, jnp.float32)
        var = self.variable("batch_stats", "var", jnp.ones, shape, jnp.float32)
        scale = bias = None
        if self.use_scale:
            scale = self.param("scale", self.scale_init, shape, self.param_dtype)
        if self.use_bias:
            bias = self.param("bias", self.bias_init, shape, self.param_dtype)

        # Initialisation usually runs outside the mapped axis, and on made-up data.
        axis_name = None if self.is_initializing() else self.axis_name
        output, new_mean, new_var = normalize_as_layer(
            self, x, mean.value, var.value, scale, bias, training, axis_name, mask
        )
        if training and not self.is_initializing():
            mean.value, var.value = new_mean, new_var
        return output
