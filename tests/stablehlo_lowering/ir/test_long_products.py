"""Sums and products in another order overflow only if those taken in order do."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.compiled_programs import normal
from tests.cpu_oracle import run_on


def awkward_rows(length, dtype):
    """Each row's running products are in range, or stay at 0, infinity or NaN."""
    huge = 2.0 ** (jnp.finfo(dtype).maxexp * 3 // 4)
    rows = np.ones((7, length))
    rows[0] = [0, *[huge] * (length - 1)]
    rows[1] = [np.inf, *[1 / huge] * (length - 1)]
    rows[2] = np.resize([1 / huge, huge, huge, 1 / huge], length)
    rows[3] = np.resize([-huge, 1 / huge], length)
    rows[4, [1, -2]] = np.nan, 0
    rows[5] = -huge
    rows[6, :3] = float(jnp.finfo(dtype).smallest_subnormal), huge, -3
    return rows.astype(dtype)


def in_order(x):
    with np.errstate(all="ignore"):
        wide = x.astype(np.float32) if x.itemsize < 4 else x
        return np.cumprod(wide, 1).astype(x.dtype).astype(np.float64)


@pytest.mark.parametrize(
    ("length", "dtype"),
    [(5, "float32"), (200, "float32"), (9001, "float32"), (1500, "bfloat16"), (1100, "float64")],
)
def test_products_stay_in_range(length, dtype):
    def products(x):
        return jnp.cumprod(x, 1), lax.cumprod(x[:, ::-1], 1, reverse=True), x.prod(1), x.T.prod(0)

    x = awkward_rows(length, jnp.dtype(dtype))
    with jax.enable_x64(dtype == "float64"):
        forward, backward, *totals = (y.astype(np.float64) for y in run_on("npu", products, x))
    np.testing.assert_array_equal(forward, in_order(x))
    np.testing.assert_array_equal(backward[:, ::-1], in_order(x))
    np.testing.assert_array_equal(totals, [in_order(x)[:, -1]] * 2)


@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_ordinary_products_are_accurate(dtype):
    x = np.exp((normal(2, 2500) + 1j * normal(2, 2500, seed=1)) / 10)
    x = (x if dtype == np.complex64 else x.real).astype(dtype)
    x[1] = [0, *[1000] * 2499]
    running, total = run_on("npu", lambda x: (jnp.cumprod(x, 1), x.prod(1)), x)
    expected = np.cumprod(x.astype(np.complex128), 1)
    np.testing.assert_allclose(running, expected, rtol=2e-5)
    np.testing.assert_allclose(total, expected[:, -1], rtol=2e-5)


def test_windows_and_scatters_multiply_in_range():
    def both(x):
        pooled = lax.reduce_window(x, 1.0, lax.mul, (1, 300), (1, 100), "VALID")
        return pooled[:, 0], jnp.ones(7).at[jnp.arange(x.size) // 600].mul(x.ravel())

    x = awkward_rows(600, np.dtype("float32"))
    x[6] = 1
    pooled, scattered = run_on("npu", both, x)
    np.testing.assert_array_equal(pooled, in_order(x)[:, 299])
    np.testing.assert_array_equal(scattered, in_order(x)[:, -1])


def test_parts_of_a_float16_sum_are_kept_in_float32():
    def sums(x, image, target, at):
        pooled = lax.reduce_window(image, np.float16(0), lax.add, (5, 5), (1, 1), "VALID")
        return lax.cumsum(x, 0), pooled, target.at[at].add(x[1000:1040, 0])

    x, image = np.zeros((2000, 2), np.float16), np.zeros((6, 6), np.float16)
    x[0], x[1001:1003] = -60000, 60000
    image[1:3, 1], image[1:3, 2] = 60000, -60000
    target = np.float16([-60000, -0.0])
    running, pooled, scattered = run_on("npu", sums, x, image, target, np.zeros(40, np.int32))
    np.testing.assert_array_equal(running, np.cumsum(x, 0, np.float64))
    np.testing.assert_array_equal(pooled, 0)
    assert scattered.tobytes() == np.float16([60000, -0.0]).tobytes()
