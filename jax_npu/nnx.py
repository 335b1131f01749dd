"""Layers for Flax NNX. Importing this module needs Flax; the rest of the package does not."""

from flax import nnx
from flax.nnx.module import first_from
from jax import Array

from jax_npu._ops.batch_norm import normalize_as_layer

__all__ = ["SyncBatchNorm"]


class SyncBatchNorm(nnx.BatchNorm):
    """`nnx.BatchNorm`, with its arguments and variables, computed by `jax_npu.sync_batch_norm`.

    Set `axis_name` under `shard_map` or `pmap`; under plain `jit` the statistics already span all
    devices. `momentum` keeps Flax's meaning, the weight of the *old* running statistics. As in
    torch, the running variance is unbiased.
    """

    def __call__(
        self, x: Array, use_running_average: bool | None = None, *, mask: Array | None = None
    ) -> Array:
        """Normalises `x`. `mask` is as for Flax's layer, or `[N]` to mark the real rows."""
        training = not first_from(
            use_running_average,
            self.use_running_average,
            error_msg="pass use_running_average to SyncBatchNorm or to its call",
        )
        scale, bias = (None if p is None else p[...] for p in (self.scale, self.bias))
        output, mean, var = normalize_as_layer(
            self, x, self.mean[...], self.var[...], scale, bias, training, self.axis_name, mask
        )
        if training:
            self.mean[...], self.var[...] = mean, var
        return output
