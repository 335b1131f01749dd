"""Sixteen-bit floats compute as if every operation rounded. NumPy, which does, is the oracle."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.compiled_programs import normal
from tests.cpu_oracle import run_on
from tests.random_graphs import run

HALVES = pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])


def test_softmax_of_a_masked_row_or_at_a_low_temperature():
    def both(x, mask):
        return jax.nn.softmax(jnp.where(mask, x, -1e9) * 0.3), jax.nn.softmax(3 * x / 1e-5)

    for weights in run_on("npu", both, np.ones(4, jnp.bfloat16), np.zeros(4, bool)):
        np.testing.assert_array_equal(np.float32(weights), 0.25)


def test_cross_entropy_is_not_negative():
    logits = 2 * normal(16, 512)
    logits[:, 0] += 40
    arguments = logits.astype(jnp.bfloat16), normal(512).astype(jnp.bfloat16)
    (losses,) = run_on("npu", lambda x, b: -jax.nn.log_softmax(x + b)[:, 0], *arguments)
    assert np.float32(losses).min() >= 0


@HALVES
@pytest.mark.parametrize("shape", [(), (64,)])
def test_what_a_sum_lost_can_be_recovered(dtype, shape):
    def lost(big, small):
        return small - ((big + small) - big)

    big, small = np.asarray(4 + normal(*shape), dtype), np.asarray(normal(*shape) / 50, dtype)
    assert lost(big, small).any()
    np.testing.assert_array_equal(run_on("npu", lost, big, small)[0], lost(big, small))


@HALVES
def test_a_scalar_that_is_narrowed_and_widened_is_rounded(dtype):
    x = np.float32(1.2345678)
    (actual,) = run_on("npu", lambda x: x.astype(dtype).astype("float32") - x, x)
    assert actual == np.float32(x.astype(dtype)) - x != 0


def test_a_compensated_sum_in_a_reducer_rounds_too():
    def error_of_sum(total, x):
        return (total + x) - total

    x = np.array([[256, 1.5]], jnp.bfloat16)
    (actual,) = run_on("npu", lambda x: lax.reduce(x, x.dtype.type(0), error_of_sum, [1]), x)
    assert actual == error_of_sum(x[0, 0], x[0, 1]) == 2


def test_a_bias_is_added_to_the_rounded_product():
    x, w = np.ones((2, 2), jnp.bfloat16), np.array([[256, 256], [1, 1]], jnp.bfloat16)
    (actual,) = run_on("npu", lambda x, w, b: x @ w + b, x, w, np.full(2, -256, jnp.bfloat16))
    np.testing.assert_array_equal(np.float32(actual), 0)  # 257 rounds to 256.


def test_only_excess_precision_skips_the_rounding_of_a_factor():
    a, b, c = normal(3, 256).astype(jnp.bfloat16)

    def product(**options):
        return run(lambda a, b, c: a * b * c, (a, b, c), "npu", compiler_options=options)[0]

    np.testing.assert_array_equal(product(xla_allow_excess_precision=False), a * b * c)
    rounded_once = (np.float32(a) * np.float32(b) * np.float32(c)).astype(jnp.bfloat16)
    np.testing.assert_array_equal(product(), rounded_once)


def test_float16_overflows_in_the_middle_of_a_product():
    x = np.full(4, 300, np.float16)
    np.testing.assert_array_equal(run_on("npu", lambda x, y: x * x / y, x, x)[0], np.inf)
