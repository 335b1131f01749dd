"""Inputs at the edges of each type, and a comparison with XLA:CPU that tells the zeros apart."""

import jax
import jax.numpy as jnp
import numpy as np

SPECIAL_FLOATS = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -0.5,
    1.5,
    2.5,
    -2.5,
    2.0,
    -3.0,
    np.inf,
    -np.inf,
    np.nan,
]


def integers(dtype, count=40):
    """The ends of the range, small numbers, and random ones of every length."""
    info, rng = jnp.iinfo(dtype), np.random.default_rng(0)
    low, high = int(info.min), int(info.max)
    edges = [low, low + 1, high - 1, high, high // 2, high // 2 + 1, info.bits - 1, info.bits]
    drawn = [
        int.from_bytes(rng.bytes(8), "big", signed=low < 0) >> 64 - n % info.bits - 1
        for n in range(count)
    ]
    numbers = sorted({n for n in (*edges, *range(-3, 8), *drawn) if low <= n <= high})
    return np.array(numbers, np.int64 if low else np.uint64).astype(dtype)


def floats(dtype, count=40, largest_exponent=40):
    rng = np.random.default_rng(0)
    drawn = rng.normal(size=count) * 2.0 ** np.linspace(-largest_exponent, largest_exponent, count)
    with np.errstate(over="ignore"):
        return np.array([*SPECIAL_FLOATS, *drawn, *rng.normal(size=count) * 4]).astype(dtype)


def pairs(values):
    return [x.ravel() for x in np.meshgrid(values, values)]


def run(platform, function, *arguments):
    device = jax.devices(platform)[0]
    return jax.device_get(jax.jit(function)(*jax.device_put(arguments, device)))


def assert_identical(actual, expected, name=""):
    assert actual.dtype == expected.dtype, name
    if not jnp.issubdtype(expected.dtype, jnp.floating):
        return np.testing.assert_array_equal(actual, expected, name)
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    np.testing.assert_array_equal(actual, expected, name)
    np.testing.assert_array_equal(*(np.signbit(x[expected == 0]) for x in (actual, expected)), name)


def assert_identical_to_cpu(function, *arguments):
    """`function` returns a dictionary, so that one compilation covers many operations."""
    actual, expected = (run(platform, function, *arguments) for platform in ("npu", "cpu"))
    for name in expected:
        assert_identical(actual[name], expected[name], name)
