import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cpu_oracle import assert_like_cpu, run_on
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from tests.scripts import run_script

SPECIAL = np.float32([np.nan, 0.0, -np.inf, -0.0, 1, -np.nan, np.inf, -1, 0.0, -0.0])


def with_ties(shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).integers(-100, 100, shape).astype(dtype)


def sort_with_order(x, axis=-1):
    return lax.sort_key_val(x, lax.broadcasted_iota(np.int32, x.shape, axis % x.ndim), axis)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((4, 1), 1),
        ((3000, 3), 1),
        ((5, 100, 3), 1),
        ((100, 7), 0),
        ((2048,), 0),
        ((3, 2049), 1),
        ((2, 50_257), 1),
    ],
)
def test_sort_is_stable(shape, axis):
    assert_like_cpu(lambda x: sort_with_order(x, axis), with_ties(shape))


@pytest.mark.parametrize("step", [1, -1])
def test_one_run_is_spent_before_the_other(step):
    assert_like_cpu(sort_with_order, np.arange(7000, dtype=np.int32)[::step])


@pytest.mark.parametrize("dtype", [np.bool_, np.int8, np.uint32, jnp.bfloat16, np.complex64])
def test_types(dtype):
    assert_like_cpu(sort_with_order, with_ties((2, 100), dtype))


@pytest.mark.parametrize("dtype", [np.uint64, np.float64])
def test_64_bit_types(dtype):
    with jax.enable_x64():
        assert_like_cpu(sort_with_order, with_ties((2, 100), dtype))


def test_special_values():
    assert_like_cpu(lambda x: (sort_with_order(x), lax.top_k(x, 9)), SPECIAL)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_long_rows_carry_their_values_with_their_signs(dtype):
    x = np.random.default_rng(0).choice(SPECIAL, (5000, 2)).astype(dtype)

    def function(x, y):
        keys, values = lax.sort_key_val(x, y, 0)
        return keys, jnp.signbit(keys) & (keys == 0), values, jnp.sort(y, 0)

    assert_like_cpu(function, x, with_ties(x.shape, np.int8))


def test_keys_that_span_every_integer():
    extremes = [-(2**31), 1 - 2**31, -1, 0, 1, 2**31 - 2, 2**31 - 1]
    x = np.random.default_rng(0).choice(np.int32(extremes), (3, 2049))
    assert_like_cpu(sort_with_order, x)


def test_special_values_keep_their_bits_in_a_long_row():
    x = np.random.default_rng(0).choice(SPECIAL, 5001)
    (result,), expected = run_on("npu", jnp.sort, x), np.sort(x, kind="stable")
    np.testing.assert_array_equal(result.view(np.int32), expected.view(np.int32))


def test_merges_of_merges():
    assert_like_cpu(jnp.argsort, with_ties(140_001, np.int32))


def test_several_keys():
    arrays = [with_ties(2500, np.int32, seed) % 5 for seed in range(3)] + [with_ties(2500)]
    assert_like_cpu(lambda *xs: lax.sort(xs, num_keys=3), *arrays)


def sort_by(less, *operands):
    """`stablehlo.sort` with a comparator of our own, which JAX does not offer."""

    def lower(context, *arrays):
        op = stablehlo.SortOp([x.type for x in arrays], arrays, dimension=0, is_stable=True)
        scalars = [x.update(shape=()) for x in context.avals_in for _ in range(2)]
        types = [ir.RankedTensorType.get([], x.type.element_type) for x in arrays for _ in range(2)]
        block = op.comparator.blocks.append(*types)
        verdict = scalars[0].update(dtype=np.dtype(bool))
        inner = context.replace(primitive=None, avals_in=scalars, avals_out=[verdict])
        with ir.InsertionPoint(block):
            stablehlo.return_(mlir.lower_fun(less, multiple_results=False)(inner, *block.arguments))
        return op.results

    primitive = Primitive("sort_by")
    primitive.multiple_results = True
    primitive.def_abstract_eval(lambda *avals: avals)
    mlir.register_lowering(primitive, lower)
    return primitive.bind(*operands)


def test_comparator_that_mixes_both_elements():
    arrays = with_ties(2500), np.abs(with_ties(2500, np.int16, seed=1)) + 1
    assert_like_cpu(lambda *xs: sort_by(lambda a, b, c, d: a * d < b * c, *xs), *arrays)


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((300, 8), 2, np.float32),
        ((3, 100), 100, np.uint8),
        ((2, 50_257), 50, np.float32),
        ((1, 50_257), 1, np.float32),
        ((1, 128_256), 50, jnp.bfloat16),
        ((30, 3000), 20, np.uint32),
        ((3000,), 2500, np.int32),
        ((2048, 64), 6, jnp.bfloat16),
        ((2, 9001), 3, np.int32),
    ],
)
def test_top_k_takes_the_first_of_equals(shape, k, dtype):
    assert_like_cpu(lambda x: lax.top_k(x, k), with_ties(shape, dtype))


def test_top_k_never_takes_padding():
    assert_like_cpu(lambda x: lax.top_k(x, 3), np.full((2, 4099), np.iinfo(np.int32).min, np.int32))


@pytest.mark.parametrize("function", [lax.approx_max_k, lax.approx_min_k])
def test_approximate_top_k_is_exact(function):
    x = np.random.default_rng(0).permutation(900).astype(np.float32).reshape(300, 3)
    assert_like_cpu(lambda x: function(x, 5, reduction_dimension=0), x)


@pytest.mark.parametrize("fill", [np.iinfo(np.int32).min, 0])
def test_top_k_of_equals_and_of_the_last_few(fill):
    x = np.full((2, 50_257), fill, np.int32)
    x[1, -20:] += 1
    assert_like_cpu(lambda x: lax.top_k(x, 50), x)


def test_results_are_the_same_without_the_sort_unit():
    source = """
        import jax, numpy as np
        x = np.random.default_rng(0).integers(0, 99, 9001, np.int32)
        both = jax.jit(lambda x: (x.argsort(), jax.lax.top_k(-x, 7)[1]))
        placed = jax.device_put(x, jax.devices("npu")[0])
        assert "sort_runs" not in both.lower(placed).compile().as_text()
        for order in both(placed):
            np.testing.assert_array_equal(order, x.argsort(kind="stable")[: len(order)])
    """
    run_script(source, JAX_NPU_DISABLE="sort_unit")
