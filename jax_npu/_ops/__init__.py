"""Operations that run as hand-written kernels on "npu", and as plain JAX elsewhere."""

from jax_npu._ops.batch_norm import (
    batch_norm_gather_stats_update,
    batch_norm_stats,
    sync_batch_norm,
)
from jax_npu._ops.distances import cdist

__all__ = ["batch_norm_gather_stats_update", "batch_norm_stats", "cdist", "sync_batch_norm"]
