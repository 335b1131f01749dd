import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cpu_oracle import assert_like_cpu, run_on
from jax import lax


def numbers(*shape, seed=0):
    return (np.random.default_rng(seed).normal(size=(*shape, 2)) @ [1, 1j]).astype(np.complex64)


FUNCTIONS = {
    "abs": (jnp.abs, np.abs),
    "sign": (jnp.sign, lambda z: z / abs(z)),
    "reciprocal": (lambda z: (2 - 1j) / z, lambda z: (2 - 1j) / z),
    "rsqrt": (lax.rsqrt, lambda z: 1 / np.sqrt(z)),
    "expm1": (jnp.expm1, np.expm1),
    "cos": (jnp.cos, np.cos),
    "tan": (jnp.tan, np.tan),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_from_tiny_to_huge_arguments(name):
    function, reference = FUNCTIONS[name]
    z = numbers(600) * np.logspace(-30, 30, 600, dtype=np.float32)
    z = np.append(z, np.complex64([-4, 1j, 88.9 + 0.8j, 0.6 + 0.80001j]))
    with np.errstate(all="ignore"):
        expected = reference(z.astype(np.complex128))
    fits = (abs(expected.real) < 3e38) & (abs(expected.imag) < 3e38)
    np.testing.assert_allclose(run_on("npu", function, z)[0][fits], expected[fits], rtol=2e-6)


PROGRAMS = {
    "arithmetic": lambda z, w: (z * w.conj() - 2j, z**w, jnp.maximum(z, w), z == w, z.imag),
    "movement": lambda z, w: jnp.pad(jnp.concatenate([z.T, w.T[::-1]]), 1, constant_values=1j),
    "gather": lambda z, w: z[jnp.argmax(w.real, 0)],
    "reductions": lambda z, w: (z.sum(0), z.prod(1), w.max(), jnp.cumsum(z, 1)),
    "scatter": lambda z, w: (z.at[jnp.array([1, 1])].add(w[:2]), z.at[jnp.array([2])].mul(w[0])),
    "sort": lambda z, w: jnp.sort(z.round()),
    "products": lambda z, w: (z @ w.T, jnp.convolve(z[0], w[1])),
    "loop": lambda z, w: lax.scan(lambda carry, row: (carry * row + w[0], carry), z[0], w),
    "branch": lambda z, w: lax.cond(z[0, 0].real > 0, lambda: z * w, lambda: w),
    "gradient": lambda z, w: jax.grad(lambda z: jnp.abs(z * w).sum())(z),
    "bitcast": lambda z, w: lax.bitcast_convert_type(z, z.dtype) + w,
    "remat": lambda z, w: jax.grad(jax.checkpoint(lambda z: (z * z * w).real.sum()))(z),
    "callback": lambda z, w: jax.pure_callback(np.conj, jax.typeof(z), z * w) * 2,
    "empty": lambda z, w: (z[:0] * 2, jnp.concatenate([z[:0], w]), z[:0].sum(0)),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs_match_the_cpu(name):
    assert_like_cpu(PROGRAMS[name], numbers(5, 7), numbers(5, 7, seed=1))


@pytest.mark.parametrize("dtype", [np.float64, np.complex128])
def test_doubles_are_moved(dtype):
    x = (np.arange(12).reshape(3, 4) / 7 * (1 + 1j if dtype == np.complex128 else 1)).astype(dtype)
    with jax.enable_x64():
        (moved,) = run_on("npu", lambda x: jnp.where(x == x[1, 1], 0, x).T[::-1], x)
        np.testing.assert_array_equal(moved, np.where(x == x[1, 1], 0, x).T[::-1], strict=True)


def test_tanh_far_from_the_origin_follows_c():
    parts = np.meshgrid([50, -50, np.inf, -np.inf], [1, np.inf, np.nan])
    z = np.stack(parts, -1).astype(np.float32).view(np.complex64)
    with np.errstate(invalid="ignore"):
        expected = np.tanh(z)
    (actual,) = run_on("npu", jnp.tanh, z)
    np.testing.assert_allclose(actual.view(np.float32), expected.view(np.float32), atol=1e-6)
