"""What makes a step slower or faster on a card does so in both time models, by about as much."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import jax_npu
from ascend_simulator.profile import profile
from stablehlo_lowering.cost.library import MatmulSizes, matmul_timing
from stablehlo_lowering.cost.machine import Footprint, cube_seconds
from stablehlo_lowering.target import Target

TARGET = Target.of("Ascend910B4", 40)  # The tests' chip. Its L2 cache holds 96 MiB.


def ones(*shape, dtype=np.float16):
    return np.ones(shape, dtype)


def mebibytes(count):
    return ones(count << 18, dtype=np.float32)


def times(function, *arguments):
    """The estimate's and the simulator's, which must agree."""
    placed = jax.block_until_ready(jax.device_put(arguments, jax.devices("npu")[0]))
    program = jax.jit(function).lower(*placed).compile()
    with profile() as report:
        jax.block_until_ready(program(*placed))
    both = np.array([jax_npu.estimate(program).device_seconds, report.total.modelled_seconds])
    assert both[0] == pytest.approx(both[1], rel=0.1)
    return both


def doubled(x):
    """In a launch of its own."""
    return lax.optimization_barrier(2 * x)


@pytest.mark.parametrize(("size", "least", "most"), [(8, 0.1, 0.5), (64, 0.95, 1.05)])
def test_an_array_that_was_just_written_is_read_faster_if_it_fits_the_cache(size, least, most):
    first = times(doubled, mebibytes(size))
    second = times(lambda x: doubled(doubled(x)), mebibytes(size)) - first
    assert (least < second / first).all() and (second / first < most).all()


def test_a_loop_keeps_its_weights_in_the_cache_but_not_those_of_each_layer():
    x, layers = ones(16, 2048), ones(6, 2048, 2048)
    shared = times(lambda x, w: lax.fori_loop(0, 6, lambda _, x: x @ w, x), x, layers[0])
    stacked = times(lambda x, ws: lax.scan(lambda x, w: (x @ w, None), x, ws)[0], x, layers)
    assert (shared < 0.7 * stacked).all()


def test_writing_takes_longer_than_reading():
    reading = times(lambda x: x.reshape(-1, 4096).max(1), mebibytes(16))
    assert (times(doubled, mebibytes(16)) > 2.05 * reading).all()


def test_a_launch_on_one_core_is_short_and_a_gap_follows_it():
    one, two = times(doubled, ones(8)), times(lambda x: doubled(doubled(x)), ones(8))
    assert (one < 2e-6).all() and two - 2 * one == pytest.approx(1e-6, rel=0.05)


def test_a_transposed_left_side_slows_a_large_product():
    x = ones(1280, 1280)
    assert (times(lambda a, b: a.T @ b, x, x) > 1.05 * times(jnp.matmul, x, x)).all()


@pytest.mark.parametrize("rows", [1, 32, 128])
def test_small_int8_weights_do_not_repay_their_call(rows):
    x, w = ones(rows, 1024), ones(1024, 1024)
    quantised = times(lambda x, w, s: x @ (w * s), x, w.astype(np.int8), w[0])
    assert (quantised > times(jnp.matmul, x, w)).all()


@pytest.mark.parametrize("computes", range(2))
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_the_models_agree_on_the_gradients_of_a_convolution(computes, dtype):
    def gradient(x, w):
        return jax.vjp(lambda x, w: lax.conv(x, w, (1, 1), "SAME"), x, w)[1](x)[computes]

    estimated, counted = times(gradient, *(ones(128, 128, n, n, dtype=dtype) for n in (6, 3)))
    assert estimated == pytest.approx(counted, rel=0.01)


@pytest.mark.parametrize("sizes", [(256, 256, 256, 256), (500, 0, 0, 12), (0, 0, 1, 0)])
def test_rows_in_no_group_cost_no_product(sizes):
    def product_seconds(rows):
        x, w = jax.device_put((ones(rows, 256), ones(4, 256, 256)), jax.devices("npu")[0])
        program = jax.jit(lambda x, w: lax.ragged_dot(x, w, np.int32(sizes))).lower(x, w).compile()
        with profile() as report:
            result = np.asarray(program(x, w))
        np.testing.assert_array_equal(result[:, 0], 256 * (np.arange(rows) < sum(sizes)))
        estimated = jax_npu.estimate(program).device_seconds
        assert estimated == pytest.approx(report.total.modelled_seconds, rel=0.15)
        return next(x.modelled_seconds for name, x in report.items() if "grouped matmul" in name)

    assert product_seconds(8192) == pytest.approx(product_seconds(1024), rel=0.01)


@pytest.mark.parametrize(
    "sides", [(4096, 4096, 4096), (1, 1, 1), (1 << 20, 256, 16), (16, 16, 1 << 20)]
)
@pytest.mark.parametrize("itemsize", [1, 2, 4])
def test_no_product_beats_the_cube_even_from_the_cache(sides, itemsize):
    (m, n, k), sizes = sides, MatmulSizes(1, *sides, itemsize)
    read = (m + n) * k * itemsize
    timing = matmul_timing(TARGET, sizes, Footprint(read, m * n * itemsize, cached=read))
    assert timing.seconds > cube_seconds(TARGET, *sizes)


def test_a_product_too_deep_for_the_cache_reads_an_operand_again():
    def seconds_for_each_step(k):
        footprint = Footprint(2 * k * (4096 + 1024), 2 * 4096 * 1024)
        return matmul_timing(TARGET, MatmulSizes(1, 4096, 1024, k, 2), footprint).seconds / k

    assert seconds_for_each_step(1 << 17) > 1.5 * seconds_for_each_step(1 << 14)


def test_a_grid_whose_length_is_data_goes_through_the_table_that_it_indexes():
    def copy(_, x, out):
        out[...] = x[...]

    def gather(length, table, x):
        specs = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(length,),
            in_specs=[pl.BlockSpec((8, 512), lambda i, table: (table[i], 0))],
            out_specs=pl.BlockSpec((8, 512), lambda i, _: (i, 0)),
        )
        return pl.pallas_call(copy, jax.ShapeDtypeStruct(x.shape, x.dtype), grid_spec=specs)(
            table, x
        )

    x = ones(8 * 400, 512, dtype=np.float32)
    placed = jax.device_put(
        (np.int32(400), np.arange(400, dtype=np.int32), x), jax.devices("npu")[0]
    )
    program = jax.jit(gather).lower(*placed).compile()
    assert jax_npu.estimate(program).bytes == pytest.approx(2 * x.nbytes, rel=0.01)
