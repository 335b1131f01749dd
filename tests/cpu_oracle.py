"""Compares a jitted function on the NPU with the same on XLA:CPU."""

import jax
import numpy as np


def run_on(platform, function, *arguments):
    """The leaves of the result, as NumPy arrays."""
    device = jax.devices(platform)[0]
    with jax.default_device(device):
        results = jax.jit(function)(*jax.device_put(arguments, device))
    return [np.asarray(x) for x in jax.tree.leaves(results)]


def assert_like_cpu(function, *arguments, tolerance=1e-5):
    """Integers must be equal, and other numbers within an absolute and relative tolerance."""
    results = (run_on(platform, function, *arguments) for platform in ("npu", "cpu"))
    for actual, expected in zip(*results, strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected)
        else:
            wide = np.complex128 if expected.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(
                actual.astype(wide), expected.astype(wide), rtol=tolerance, atol=tolerance
            )
