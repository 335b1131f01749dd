"""Ordinary programs that reach unusual corners of the compiler."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

from stablehlo_lowering.program import Convolution, Matmul
from tests.compiled_programs import normal, program_of, steps_of
from tests.cpu_oracle import assert_like_cpu, run_on


def test_a_narrowed_integer_stays_truncated():
    x = np.int64([2**32 + 5, 2**31, -7, 2**40 + 2**15])

    def chains(x, bitcast):
        narrow, short = x.astype("int32"), x.astype("int16")
        return (
            narrow.astype("int64"),
            narrow == x,
            narrow + x,
            narrow.astype("float64"),
            x.astype("uint64").astype("int32").astype("uint64"),
            bitcast(bitcast(short, "float16"), "int16").astype("int32"),
        )

    with jax.enable_x64(True):
        actual = run_on("npu", lambda x: chains(x, lax.bitcast_convert_type), x)
    for ours, theirs in zip(actual, chains(x, np.ndarray.view), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_gradients_clipped_for_each_example():
    def loss(w, x, y):
        logits = jnp.tanh(x @ w[0]) @ w[1] + w[2]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y)

    def clipped(w, x, y):
        each = jax.vmap(jax.grad(loss), (None, 0, 0))(w, x, y)
        scales = 1 / jnp.maximum(1, jax.vmap(optax.tree.norm)(each))
        return jax.tree.map(lambda g: jnp.tensordot(scales, g, 1), each)

    weights = normal(7, 10), normal(10, 4), normal(4)
    assert_like_cpu(clipped, weights, normal(24, 7), np.arange(24) % 4, tolerance=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "complex64", "bool"])
def test_an_empty_constant(dtype):
    assert_like_cpu(
        lambda: (jax.scipy.linalg.dft(0), jnp.asarray(np.ones((0, 3), jnp.dtype(dtype))))
    )


def test_the_largest_of_each_window_of_int64_gets_the_source():
    def scattered(source, x):
        window = {"window_dimensions": (1, 2, 2), "window_strides": (1, 2, 2)}
        options = {"select_prim": lax.ge_p, "padding": ((0, 0),) * 3, **window}
        return lax.select_and_scatter_add_p.bind(source, x, **options)

    numbers = np.random.default_rng(0)
    with jax.enable_x64(True):
        assert_like_cpu(scattered, *(numbers.integers(-99, 99, n) for n in [(2, 2, 3), (2, 4, 6)]))


def test_a_failed_cholesky_factor_is_all_nan():
    matrices = np.float32([[[1, 1], [1, 1]], [[4, 2], [2, 2]], [[1, 2], [2, 1]]])
    assert_like_cpu(jnp.linalg.cholesky, matrices)


@pytest.mark.parametrize("precision", ["tensorfloat32", "high", "float32", None])
def test_only_tensorfloat32_allows_hf32(precision):
    def products(x, w):
        return x[0, 0] @ x[0, 1], lax.conv(x, w, (1, 1), "SAME")

    with jax.default_matmul_precision(precision):
        found = program_of(products, normal(2, 2, 8, 8), normal(2, 2, 3, 3))
    allowed = [step.allow_hf32 for step in steps_of(found, Matmul | Convolution)]
    assert allowed == [precision == "tensorfloat32"] * 2


def test_a_long_chain_of_tangled_views():
    def tangle(x):
        for _ in range(40):  # Inlining them all would take 2**40 steps.
            x = x.T.reshape(6, 10) + 1
        return x

    np.testing.assert_array_equal(
        run_on("npu", tangle, x := np.arange(60).reshape(6, 10))[0], tangle(x)
    )


def test_widened_operands_reach_the_cube_as_they_were():
    def scores(q, k):
        return jnp.einsum("qd,kd->qk", q, k, preferred_element_type="float32")

    def products(q, k, g):
        widened = q.astype("float32") @ k.astype("float32").T
        return widened, *jax.vjp(scores, q, k)[1](g)

    arguments = *normal(2, 24, 16).astype(jnp.bfloat16), normal(24, 24)
    assert {x.lhs.dtype for x in steps_of(program_of(products, *arguments), Matmul)} == {"bfloat16"}
    assert_like_cpu(products, *arguments, tolerance=5e-2)


@pytest.mark.parametrize(("stride", "layout"), [(1, "NHWC"), (2, "NHWC"), (2, "NCHW")])
def test_a_window_of_one_is_a_product(stride, layout):
    def loss(x, w):
        y = lax.conv_general_dilated(
            x, w, (stride,) * 2, "SAME", None, None, (layout, "HWIO", layout)
        )
        return jnp.sin(y).sum()

    function, arguments = jax.value_and_grad(loss, (0, 1)), (normal(2, 6, 6, 6), normal(1, 1, 6, 5))
    assert not steps_of(program_of(function, *arguments), Convolution)
    assert_like_cpu(function, *arguments, tolerance=1e-4)


def test_a_lookalike_of_argmax_whose_positions_number_the_rows():
    def first_largest(a, b):
        wins = (a[0] > b[0]) | (a[0] != a[0])
        is_first = wins | ((a[0] == b[0]) & (a[1] < b[1]))
        return lax.select(wins, a[0], b[0]), lax.select(is_first, a[1], b[1])

    def largest(x):
        rows = lax.broadcasted_iota(np.int32, x.shape, 0)
        return lax.reduce((x, rows), (np.float32(-np.inf), np.int32(0)), first_largest, [1])

    assert_like_cpu(largest, np.float32([[1, 2], [-np.inf, -np.inf], [3, 0]]))
