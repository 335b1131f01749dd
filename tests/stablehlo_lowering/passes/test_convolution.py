"""Convolutions and their gradients against XLA:CPU. Inputs are small integers, so sums are exact.

For a long sweep: python tests/stablehlo_lowering/passes/test_convolution.py FIRST_SEED LAST_SEED
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

NHWC = ("NHWC", "HWIO", "NHWC")


def convolution(strides, padding="VALID", **options):
    return functools.partial(
        lax.conv_general_dilated, window_strides=strides, padding=padding, **options
    )


def with_gradients(function):
    def run(x, w):
        y, pullback = jax.vjp(function, x, w)
        return y, pullback(jnp.sign(y))

    return run


def compile_on(platform, function, shapes, dtype=np.float32, high=4):
    random = np.random.default_rng(0)
    arrays = [random.integers(-high, high, shape).astype(dtype) for shape in shapes]
    arrays = jax.device_put(arrays, jax.devices(platform)[0])
    return jax.jit(function).lower(*arrays).compile(), arrays


def check(function, *shapes, **data):
    runs = (compile_on(platform, function, shapes, **data) for platform in ("npu", "cpu"))
    actual, expected = (jax.device_get(compiled(*arrays)) for compiled, arrays in runs)
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), actual, expected)


FORMS = {
    "same-stride-2": (
        convolution((2, 2), "SAME", dimension_numbers=NHWC),
        (2, 8, 8, 3),
        (3, 3, 3, 4),
    ),
    "transposed": (
        convolution((1, 1), [(2, 1), (1, 3)], lhs_dilation=(2, 3)),
        (2, 3, 4, 5),
        (4, 3, 3, 3),
    ),
    "causal-1d": (convolution((1,), [(4, 0)], rhs_dilation=(2,)), (2, 3, 9), (4, 3, 3)),
    "cropped-3d": (
        convolution((1, 2, 1), [(-1, 0), (1, 1), (0, -2)]),
        (1, 2, 5, 5, 6),
        (3, 2, 2, 3, 2),
    ),
    "feature-groups": (convolution((2, 1), feature_group_count=2), (2, 4, 5, 5), (6, 2, 2, 2)),
    "batch-groups": (convolution((1, 1), batch_group_count=2), (4, 3, 5, 5), (6, 3, 2, 2)),
    "one-tap": (convolution((2, 3), dimension_numbers=NHWC), (2, 6, 8, 3), (1, 1, 3, 4)),
    "one-tap-spaced": (convolution((2,), [(0, 3)], lhs_dilation=(3,)), (2, 3, 5), (4, 3, 1)),
    "one-window": (convolution((2, 1), rhs_dilation=(2, 1)), (2, 3, 6, 4), (5, 3, 3, 4)),
    "0d": (convolution(()), (3, 4), (5, 4)),
    "4d": (convolution((1, 1, 2, 1)), (2, 2, 3, 3, 4, 3), (2, 2, 2, 2, 2, 2)),
    "dilation-past-the-library": (convolution((1,), rhs_dilation=(300,)), (2, 2, 310), (3, 2, 2)),
    "only-padding": (convolution((1,), [(-4, 6)]), (1, 2, 3), (2, 2, 3)),
}


@pytest.mark.parametrize("name", FORMS)
def test_values_and_gradients(name):
    function, *shapes = FORMS[name]
    check(with_gradients(function), *shapes)


@pytest.mark.parametrize(
    ("dtype", "result", "high"),
    [
        (jnp.bfloat16, jnp.bfloat16, 2),
        (jnp.bfloat16, jnp.float32, 200),
        (jnp.int8, jnp.int32, 128),
        (jnp.int32, jnp.int32, 2**30),  # Wraps, and is beyond float32.
        (jnp.complex64, jnp.complex64, 4),
    ],
)
def test_types(dtype, result, high):
    function = convolution((2, 1), "SAME", feature_group_count=2, preferred_element_type=result)
    check(function, (2, 4, 6, 5), (6, 2, 3, 2), dtype=dtype, high=high)


def test_no_input_features_gives_zeros():
    check(convolution((1,)), (2, 0, 5), (3, 0, 2))


def test_signal_longer_than_the_library_takes():
    check(jnp.correlate, (1_000_100,), (3,))


@pytest.mark.parametrize("name", ["same-stride-2", "transposed"])
def test_no_work_is_spent_on_the_zeros_of_a_dilation(name):
    function, x, w = FORMS[name]
    compiled, arrays = compile_on("npu", with_gradients(function), (x, w))
    y = jax.eval_shape(function, *arrays)
    useful = 2 * min(y.size // 4, np.prod(x) // 3) * np.prod(w)  # 3 features in and 4 out.
    assert 3 * useful <= compiled.cost_analysis()["flops"] < 3.5 * useful


def check_random_form(seed):
    random = np.random.default_rng(seed)
    rank = random.integers(0, 5)

    def numbers(low, high, count=rank):
        return tuple(random.integers(low, high, count).tolist())

    def sometimes_dilated():
        return numbers(1, 4 if random.random() < 0.5 else 2)

    groups = [1, 1]
    groups[random.integers(2)] = int(random.integers(1, 4))
    batch, inputs, outputs = numbers(1, 4, 3)
    orders = [tuple(random.permutation(rank + 2).tolist()) for _ in range(3)]
    x = (batch * groups[1], inputs * groups[0], *numbers(3, 8))
    w = (outputs * max(groups), inputs, *numbers(1, 4))
    function = convolution(
        sometimes_dilated(),
        list(zip(numbers(-1, 4), numbers(-1, 4), strict=True)),
        lhs_dilation=sometimes_dilated(),
        rhs_dilation=sometimes_dilated(),
        dimension_numbers=lax.ConvDimensionNumbers(*orders),
        feature_group_count=groups[0],
        batch_group_count=groups[1],
    )
    shapes = [np.take(s, np.argsort(order)) for s, order in zip((x, w), orders, strict=False)]
    is_empty = jax.eval_shape(function, *map(np.zeros, shapes)).size == 0
    check(function if is_empty else with_gradients(function), *shapes)


@pytest.mark.parametrize("seed", range(3))
def test_random_forms(seed):
    check_random_form(seed)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        print("seed", seed, flush=True)
        check_random_form(seed)
