import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cpu_oracle import assert_like_cpu, run_on
from jax import lax

from tests.compiled_programs import modelled_seconds, program_of
from tests.scripts import run_script


def whole_numbers(rng, shape, dtype=np.float32):
    """Sums of these are exact in any order."""
    return rng.integers(-4, 5, shape).astype(dtype)


def random_scatter(rng):
    """Dimension numbers with every kind of axis in any order, and arrays to go with them."""
    rank = rng.integers(1, 5)
    shape = [int(rng.choice([1, 2, 3, 5, 19])) for _ in range(rank)]
    roles = rng.choice(["window", "inserted", "batching"], rank, p=[0.5, 0.3, 0.2])
    first = int(rng.integers(rank))  # XLA:CPU ignores a scatter whose indices are empty.
    roles[first] = rng.choice(["window", "inserted"])
    batching, inserted, windowed = (
        [axis for axis in range(rank) if roles[axis] == role]
        for role in ("batching", "inserted", "window")
    )
    indexed = [
        int(a) for a in rng.permutation(inserted + windowed) if a == first or rng.random() < 0.5
    ]
    window = [shape[a] if rng.random() < 0.5 else rng.integers(1, shape[a] + 1) for a in windowed]

    lengths = [shape[a] for a in batching] + list(rng.integers(1, 6, rng.integers(0, 3)))
    order = list(rng.permutation(len(lengths)))
    batch = [lengths[i] for i in order]
    limits = np.array([shape[a] for a in indexed], int)
    indices = rng.integers(0, limits, (*batch, len(indexed))) - (rng.random(1) < 0.2)

    update_rank = len(batch) + len(window)
    window_axes = sorted(map(int, rng.choice(update_rank, len(window), replace=False)))
    sizes = iter(batch), iter(window)
    update_shape = [next(sizes[axis in window_axes]) for axis in range(update_rank)]
    numbers = lax.ScatterDimensionNumbers(
        *map(tuple, (window_axes, inserted, indexed, batching)),
        tuple(order.index(i) for i in range(len(batching))),
    )
    arrays = whole_numbers(rng, shape), indices.astype(np.int32), whole_numbers(rng, update_shape)
    return numbers, arrays


@pytest.mark.parametrize("seed", range(16))
def test_random_dimension_numbers(seed):
    numbers, arrays = random_scatter(np.random.default_rng(seed))
    assert_like_cpu(lambda *xs: lax.scatter_add(*xs, numbers), *arrays)


@pytest.mark.parametrize("row", [(), (40,)], ids=["elements", "rows"])
@pytest.mark.parametrize(
    ("method", "dtype"),
    [
        ("set", np.float16),
        ("add", jnp.bfloat16),
        ("add", np.complex64),
        ("multiply", np.int8),
        ("max", np.bool_),
        ("min", np.uint32),
    ],
)
def test_combiners_apply_in_order(method, dtype, row):
    rng = np.random.default_rng(0)
    x, updates = whole_numbers(rng, (7, *row), dtype), whole_numbers(rng, (20, *row), dtype)
    indices = rng.integers(0, 9, 20, np.int32)
    assert_like_cpu(lambda x, i, u: getattr(x.at[i], method)(u), x, indices, updates)


def test_any_function_as_combiner():
    x, indices = np.float32([1, 2, 3, 4, 5]), np.int32([3, 0, 3, 3, 1, 0])
    assert_like_cpu(lambda x, i: x.at[i].apply(lambda y: jnp.floor(y * 1.5) + 1), x, indices)


@pytest.mark.parametrize(
    ("shape", "count"),
    [((300, 64), 5000), ((5, 9000), 7), ((100_000,), 30_000), ((3,), 5000), ((3_000_000,), 2000)],
    ids=["many rows", "wide rows", "many slabs", "collisions", "sparse"],
)
def test_work_is_shared_between_cores(shape, count):
    rng = np.random.default_rng(0)
    indices = rng.integers(0, shape[0], count, np.int32)
    arrays = whole_numbers(rng, shape), indices, whole_numbers(rng, (count, *shape[1:]))
    assert_like_cpu(lambda x, i, u: x.at[i].add(u), *arrays)


@pytest.mark.parametrize(("shape", "count"), [((700, 11), 6), ((3, 50_000), 900), ((64, 29), 1)])
def test_gradient_of_take_along_axis(shape, count):
    rng = np.random.default_rng(0)
    indices = rng.integers(0, shape[1] + 1, (shape[0], count), np.int32)

    def gradient(x, indices, cotangent):
        return jax.vjp(lambda x: jnp.take_along_axis(x, indices, 1), x)[1](cotangent)

    assert_like_cpu(gradient, whole_numbers(rng, shape), indices, whole_numbers(rng, indices.shape))


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.uint32, np.int64, np.uint64])
def test_window_that_does_not_wholly_fit_is_dropped(dtype):
    top = np.iinfo(dtype).max
    # Scaled by the row length or cut to 32 bits, several of these would wrap into range.
    starts = [np.iinfo(dtype).min or 5, top, top // 2 + 1, top // 4 + 1, top // 2 + 2, 4, 3]
    numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
    expected = np.zeros((5, 4), np.float32)
    expected[3:] = 1
    arrays = 0 * expected, np.array(starts, dtype)[:, None], np.ones((7, 2, 4), np.float32)
    with jax.enable_x64():
        (result,) = run_on("npu", lambda *xs: lax.scatter_add(*xs, numbers), *arrays)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("start", [-1, 0, 3, 4])
def test_single_window(start):
    numbers = lax.ScatterDimensionNumbers((0, 1), (), (1,))
    x = np.arange(20, dtype=np.float32).reshape(4, 5)
    assert_like_cpu(lambda x, i: lax.scatter_mul(x, i, x[:3, :2], numbers), x, np.int32([start]))


def test_no_updates():
    assert_like_cpu(lambda x, i: x.at[i].add(1), np.ones(3, np.float32), np.zeros(0, np.int32))


def test_histograms_of_a_batch_stay_apart():
    rng = np.random.default_rng(0)
    indices, updates = rng.integers(-1, 9, (3, 5003), np.int32), whole_numbers(rng, (3, 5003))
    assert_like_cpu(jax.vmap(lambda i, u: jnp.ones(7).at[i].add(u)), indices, updates)


def test_combiner_with_a_loop_is_refused():
    def scatter(x, indices):
        return x.at[indices].apply(lambda y: lax.while_loop(lambda y: y < 9, jnp.exp, y))

    with pytest.raises(jax.errors.JaxRuntimeError, match="not elementwise"):
        run_on("npu", scatter, np.ones(9, np.float32), np.int32([1, 2]))


def kernels_of(function, *arguments):
    return {x.name.rpartition("_")[0] for x in program_of(function, *arguments).kernels}


@pytest.mark.parametrize(
    ("method", "dtype", "shape", "count"),
    [
        ("add", np.float32, (5000, 13), 60_000),
        ("add", jnp.bfloat16, (300, 20), 9000),
        ("set", np.int8, (900, 40), 9000),
        ("max", np.float32, (2000, 300), 4000),
        ("min", np.uint32, (300,), 50_000),
        ("max", np.bool_, (3000,), 50_000),
        ("set", np.float16, (70_000,), 50_000),
    ],
)
def test_narrow_rows_stay_on_the_chip(method, dtype, shape, count):
    def scatter(x, indices, updates):
        return getattr(x.at[indices], method)(updates)

    rng = np.random.default_rng(0)
    x, updates = whole_numbers(rng, shape, dtype), whole_numbers(rng, (count, *shape[1:]), dtype)
    indices = rng.integers(0, shape[0] + 9, count, np.int32)
    assert_like_cpu(scatter, x, indices, updates)
    assert "scatter_slabs" in kernels_of(scatter, x, indices, updates)


def test_wide_rows_of_a_batch_that_favour_the_first():
    rng = np.random.default_rng(0)
    indices = (rng.zipf(1.2, (2, 3000)) % 1009).astype(np.int32)
    arrays = whole_numbers(rng, (2, 1001, 260)), indices, whole_numbers(rng, (2, 3000, 260))
    assert_like_cpu(jax.vmap(lambda x, i, u: x.at[i].add(u)), *arrays)


@pytest.mark.parametrize(("shape", "axis"), [((700, 900), 0), ((3, 500, 20, 30), 1)])
def test_a_scatter_along_an_outer_axis_costs_about_as_much_as_along_the_last(shape, axis):
    def add_along(axis):
        return lambda x, i, y: jax.vjp(lambda x: jnp.take_along_axis(x, i, axis), x)[1](y)[0] + x

    def seconds(axis, *arrays):
        return modelled_seconds(add_along(axis), *arrays)

    rng = np.random.default_rng(0)
    indices = rng.integers(-2, shape[axis] + 2, shape, np.int32)
    arrays = whole_numbers(rng, shape), indices, whole_numbers(rng, shape)
    assert_like_cpu(add_along(axis), *arrays)
    assert seconds(axis, *arrays) < 2 * seconds(-1, *(np.moveaxis(x, axis, -1) for x in arrays))


def test_a_scatter_of_columns_costs_no_more_than_transposing_by_hand():
    def add_columns(x, i, y):
        return x.at[:, i].add(y)

    rng = np.random.default_rng(0)
    x, y = whole_numbers(rng, (2000, 600)), whole_numbers(rng, (2000, 1500))
    i = rng.integers(-2, 602, 1500, np.int32)
    assert_like_cpu(add_columns, x, i, y)
    by_hand = modelled_seconds(lambda x, i, y: x.T.at[i].add(y.T).T, x, i, y)
    assert modelled_seconds(add_columns, x, i, y) < 1.05 * by_hand


def test_histogram():
    x = np.random.default_rng(0).integers(-9, 300, 100_001, np.int32)
    assert_like_cpu(lambda x: jnp.bincount(x, length=256), x)


def test_a_histogram_of_halves_is_summed_in_float32():
    indices, ones = np.arange(300_000, dtype=np.int32) % 100, np.ones(300_000, jnp.bfloat16)
    (sums,) = run_on("npu", lambda x, i: jax.ops.segment_sum(x, i, 100), ones, indices)
    np.testing.assert_array_equal(sums, np.full(100, 3000, jnp.bfloat16))


@pytest.mark.parametrize(("shape", "size"), [((50_001,), 9000), ((50_001,), 40_000), ((3, 70), 80)])
def test_nonzero_needs_no_scatter(shape, size):
    def nonzero(x):
        function = functools.partial(jnp.flatnonzero, size=size, fill_value=-1)
        return jax.vmap(function)(x) if x.ndim > 1 else function(x)

    x = np.random.default_rng(0).random(shape) < 0.5
    assert_like_cpu(nonzero, x)
    assert kernels_of(nonzero, x) & {"compact", "scatter_slabs", "scatter_rows"} == {"compact"}


@pytest.mark.parametrize(
    "variant",
    [
        lambda x: jnp.bincount(jnp.cumsum(x > 0), length=30).cumsum(),
        lambda x: jnp.bincount(jnp.cumsum(x), length=30).cumsum(),
        lambda x: jnp.bincount(jnp.cumsum(x > 0) - 1, length=30).cumsum(),
        lambda x: jnp.bincount(jnp.cumsum(x > 0), x, length=30).cumsum(),
        lambda x: lax.cumsum(jnp.bincount(jnp.cumsum(x > 0), length=30), reverse=True),
    ],
)
def test_what_resembles_nonzero(variant):
    assert_like_cpu(variant, np.random.default_rng(0).integers(0, 3, 30, np.int32))


def test_results_are_the_same_without_compressing():
    source = """
        x = np.random.default_rng(0).integers(0, 9000, 9000, np.int32)
        both = jax.jit(lambda x: (jnp.bincount(x, length=9000), jnp.flatnonzero(x < 99, size=50)))
        counts, places = both(x)
        np.testing.assert_array_equal(counts, np.bincount(x, minlength=9000))
        np.testing.assert_array_equal(places, np.flatnonzero(x < 99)[:50])
    """
    run_script(source, JAX_NPU_DISABLE="compress")
