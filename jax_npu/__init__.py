"""JAX on Huawei Ascend NPUs. Installing this package adds the platform "npu" to JAX."""

from jax_npu._backend import initialize

__version__ = "0.1.0"

__all__ = ["initialize"]
