"""The signs of zeros and of NaN, which a quotient or a total order shows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.compiled_programs import kernel_texts, normal
from tests.cpu_oracle import run_on

FLOATS = pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float16])


def assert_same_signs(function, *arguments, of_nan=False):
    results = (run_on(platform, function, *arguments) for platform in ("npu", "cpu"))
    for position, pair in enumerate(zip(*results, strict=True)):
        actual, expected = map(np.float32, pair)
        np.testing.assert_array_equal(actual, expected, f"result {position}")
        signs = (np.signbit(x[of_nan | ~np.isnan(expected)]) for x in (actual, expected))
        np.testing.assert_array_equal(*signs, f"result {position}")


def near_zero(*shape, dtype=np.float32):
    choices, odds = [0, -0.0, -1, 1, np.nan], [0.3, 0.4, 0.2, 0.08, 0.02]
    return np.random.default_rng(0).choice(choices, shape, p=odds).astype(dtype)


@FLOATS
def test_nan_of_either_sign_is_ordered_as_on_the_cpu(dtype):
    def ordered(x):
        by_place = jnp.partition(x, 3), jnp.argpartition(x, 5), lax.top_k(-x, 6), jnp.sort(-x)
        return by_place, -x, -x[0], jnp.copysign(x, -1)

    x = np.tile(np.float32([np.nan, -np.nan, 1, -2, np.inf, np.nan, 0, -0.0]), 3)
    assert_same_signs(ordered, x.astype(dtype), of_nan=True)


@FLOATS
def test_zero_is_larger_than_minus_zero(dtype):
    def extremes(x, y, z):
        by_element = lax.max(x, y), lax.min(x, y), lax.clamp(x, y, z), jnp.clip(x, 0, 1)
        return by_element, jnp.minimum(x, 0), jnp.maximum(-0.0, x), x.max(1), x.min(1)

    assert_same_signs(extremes, *near_zero(3, 100, 3, dtype=dtype))


def test_windows_and_scatters_order_zeros():
    def extremes(x, y):
        pooled = lax.reduce_window(x, -np.inf, lax.max, (1, 2), (1, 1), "SAME")
        return pooled, lax.cummin(x, 1), x.at[jnp.arange(100) ** 2 % 100].max(y)

    x, y = np.nan_to_num(near_zero(2, 100, 3))
    assert_same_signs(extremes, x, y)


def test_a_zero_is_followed_through_loops_and_branches():
    def quotients(x, y):
        def step(_, state):
            return state[1], lax.cond(x[0] < 5, lambda: jnp.minimum(x, y) * 2, lambda: x)

        carried = lax.fori_loop(0, 3, step, (x, x))[0]
        return jnp.tanh(1 / carried) > 0, jnp.signbit(jnp.maximum(x, y)[::-1])

    x, y = np.nan_to_num(near_zero(2, 100))
    assert_same_signs(quotients, x, y)


def test_zeros_that_cannot_be_told_apart_cost_nothing():
    def layer(x, w):
        logits = jax.nn.relu(x) @ w
        return jax.nn.softmax(logits), jnp.log(jnp.exp(logits).sum(1)) + logits.max(1)

    texts = "".join(kernel_texts(layer, normal(32, 64), normal(64, 64)))
    assert "maximumf" in texts and "bitcast" not in texts and "absf" not in texts
