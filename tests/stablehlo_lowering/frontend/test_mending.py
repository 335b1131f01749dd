"""Sharded programs that XLA's partitioner gets wrong by itself, against one CPU device.

For a long sweep: python -m tests.random_shardings 1000
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from cpu_oracle import run_on
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from tests import random_shardings


def on(shape, *axes, **options):
    devices = np.reshape(jax.devices("npu")[: np.prod(shape)], shape)
    return NamedSharding(Mesh(devices, (*"xyz"[: len(shape)],), **options), P(*axes))


def whole(*shape):
    return np.float32(np.random.default_rng(sum(shape)).integers(1, 10, shape))


def assert_right(function, arrays, shardings, results=None):
    """Returns the compiled program."""
    compiled = jax.jit(function, in_shardings=shardings, out_shardings=results)
    compiled = compiled.lower(*arrays).compile()
    expected = run_on("cpu", function, *arrays)
    for actual, wanted in zip(jax.tree.leaves(compiled(*arrays)), expected, strict=True):
        for shard in actual.addressable_shards:
            np.testing.assert_array_equal(shard.data, wanted[shard.index])
    return compiled


def assert_stays_sharded(compiled):
    assert "all-gather" not in compiled.as_text()


def pooling_gradient(x, taps=3, stride=1):
    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, (1, taps), (1, stride), "SAME")

    return jax.grad(lambda x: (pool(x) ** 2).sum())(x)


@pytest.mark.parametrize(("taps", "stride", "dtype"), [(3, 1, np.float32), (5, 2, np.float16)])
def test_gradient_of_overlapping_windows(taps, stride, dtype):
    x = whole(2, 32).astype(dtype)
    x[0, 7], x[1, 15:18] = np.inf, np.finfo(dtype).min
    gradient = functools.partial(pooling_gradient, taps=taps, stride=stride)
    assert_stays_sharded(assert_right(gradient, [x], on([4], None, "x")))


def test_each_call_of_a_function_is_judged_by_its_own_sharding():
    gradient, x = jax.jit(pooling_gradient), whole(4, 32)

    def function(a, b):
        return gradient(a), lax.fori_loop(0, 2, lambda _, x: gradient(x) / 2 + b, b)

    assert_right(function, [x, x], (on([4], "x"), on([4], None, "x")))


def test_shardings_are_followed_through_composites():
    def function(x):
        return pooling_gradient(lax.top_k(jnp.round(9 * lax.erf(x / 9)), 4)[0].T)

    assert_right(function, [whole(32, 6)], on([4], "x"))


def in_groups(x):
    filters = whole(32, 4, 1)
    return lax.conv_general_dilated(x[..., None], filters, [1], "VALID", feature_group_count=8)[
        ..., 0
    ]


@pytest.mark.parametrize("function", [pooling_gradient, in_groups])
def test_axes_that_a_shard_map_leaves_to_the_compiler(function):
    sharding = on([2, 4], "x", "y")
    options = {"in_specs": P("x"), "out_specs": P("x"), "axis_names": {"x"}}
    mapped = jax.jit(jax.shard_map(function, mesh=sharding.mesh, **options))
    x = whole(4, 32)
    np.testing.assert_array_equal(mapped(jax.device_put(x, sharding)), *run_on("cpu", function, x))


def test_explicit_axes():
    def update(x, at):
        return lax.dynamic_update_slice(x, jnp.zeros_like(x[:, :1]), (0, at))

    sharding, x = on([4], "x", axis_types=(AxisType.Explicit,)), whole(32, 2)
    with jax.set_mesh(sharding.mesh):
        padded = jax.jit(lambda x: lax.pad(update(x, 5), 7.0, [(1, 0, 1), (0, 0, 0)]))
        actual = padded(jax.device_put(x, sharding))
    expected = np.full((64, 2), 7.0)
    expected[1::2] = x * [1, 0]
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("length", "config", "axes"), [(33, (1, 2, 1), ()), (16, (-1, 3, 2), ["x"])]
)
def test_interior_padding(length, config, axes):
    compiled = assert_right(
        lambda x: lax.pad(x, np.nan, [config]), [whole(length)], on([4], *axes), on([4], "x")
    )
    assert_stays_sharded(compiled)


def test_halos_of_one_array_with_different_fills():
    def function(x):
        window = [3], [1], "SAME"
        return (
            lax.reduce_window(x, -np.inf, lax.max, *window),
            lax.reduce_window(x, 0.0, lax.add, *window),
            *(jnp.pad(x, 2, constant_values=fill) for fill in (0, 7)),
        )

    assert_stays_sharded(assert_right(function, [whole(16)], on([4], "x")))


def test_a_stride_that_leaves_shards_empty():
    def function(x):
        return lax.with_sharding_constraint(lax.slice(x, [3], [4], [5]), on([4], "x")) + 1

    x = whole(4)
    np.testing.assert_array_equal(jax.jit(function, in_shardings=on([4], "x"))(x), x[3:] + 1)


def test_an_update_beyond_the_end_is_clamped():
    def function(x, at):
        return [lax.dynamic_update_slice(x, jnp.zeros(1), [i]) for i in (at, 99)]

    assert_stays_sharded(assert_right(function, [whole(8), np.int32(8)], (on([4], "x"), None)))


def test_the_padding_of_uneven_updates_is_not_scattered():
    def function(x, indices):
        return x.at[indices].add(lax.with_sharding_constraint(jnp.ones(17), on([4], "x")))

    x, indices = whole(8), np.arange(17) % 8
    actual = jax.jit(function, in_shardings=on([4]))(x, indices)
    np.testing.assert_array_equal(actual, x + np.bincount(indices))


def test_indices_too_narrow_for_the_offsets_of_the_shards():
    def function(x, indices):
        taken = lax.gather(
            x, indices, lax.GatherDimensionNumbers((), (0,), (0,)), (1,), mode="clip"
        )
        return taken, lax.scatter_add(
            x, indices, taken, lax.ScatterDimensionNumbers((), (0,), (0,))
        )

    assert_right(function, [whole(1024), np.uint8([[3], [255]])], (on([4], "x"), None))


def test_an_uneven_batch_of_unsigned_indices():
    def function(x, indices):
        indices = lax.with_sharding_constraint(indices, on([4], "x"))
        return jax.vmap(lambda row, i: row.at[i].add(1))(x, indices)

    x, indices = whole(5, 3), np.uint32([[0], [2], [1], [7], [0]])
    actual = jax.jit(function, in_shardings=on([4]))(x, indices)
    np.testing.assert_array_equal(actual, x + (indices == np.arange(3)))


@pytest.mark.parametrize(
    ("images", "filters"),
    [
        (P(None, None, "x"), P(None, None, "x")),
        (P(None, "y", "x"), P(None, "y", "x")),
        (P(None, "y"), P(None, None, "x")),
        (P(None, None, "x"), P("y")),
    ],
)
def test_a_convolution_that_leaves_a_mesh_axis_over(images, filters):
    shardings = on([2, 2, 2], *images), on([2, 2, 2], *filters)
    assert_right(
        lambda a, b: lax.conv(a, b, [1], [(1, 1)]), [whole(2, 4, 16), whole(2, 4, 16)], shardings
    )


@pytest.mark.parametrize(("groups", "axes"), [(1, ("x", None, "y")), (4, ["x"])])
def test_both_gradients_of_a_convolution(groups, axes):
    def loss(x, w):
        return (lax.conv_general_dilated(x, w, [2], "SAME", feature_group_count=groups) ** 2).sum()

    arrays = [whole(2, 4, 32), whole(4, 4 // groups, 3)]
    shardings = on([2, 2, 2], *axes), on([2, 2, 2])
    assert_stays_sharded(assert_right(jax.grad(loss, (0, 1)), arrays, shardings, shardings))


def test_a_pointwise_convolution_whose_groups_are_sharded():
    def convolve(x, w):
        return lax.conv_general_dilated(x, w, [1], "VALID", feature_group_count=4)

    images = on([4, 2], "x", "y")
    arrays = [whole(4, 12, 5), whole(8, 3, 1)]
    assert_stays_sharded(assert_right(convolve, arrays, (images, on([4, 2], "y")), images))


def test_taps_that_do_not_divide_meet_no_pixel_beyond_their_window():
    x = whole(1, 1, 16)
    x[..., -1] = np.inf
    shardings = on([4], None, None, "x"), on([4])
    assert_right(lambda a, b: lax.conv(a, b, [1], "VALID"), [x, whole(1, 1, 13)], shardings)


def test_a_move_between_mesh_axes_whose_sizes_do_not_divide():
    given, wanted = on([2, 3], "x", "y"), on([2, 3], None, ("x", "y"))
    assert_right(jnp.negative, [whole(4, 6)], given, wanted)


def test_a_fourier_transform_along_the_axis_that_all_devices_share():
    x, sharding = np.complex64(whole(2, 2, 8)), on([4], None, None, "x")
    actual = jax.jit(jnp.fft.fft, in_shardings=sharding, out_shardings=sharding)(x)
    np.testing.assert_allclose(actual, np.fft.fft(x), atol=1e-4)


def test_fma_rounds_once_and_powers_of_two_are_exact():
    # JAX 0.10 has no `lax.fma`, and this is what later ones send.
    fma = getattr(lax, "fma", lax.composite(lambda a, b, c: a * b + c, "npu.fma"))

    def function(a, square, n):
        constants = fma(*(jnp.full(8, x) for x in (3.0, 5.0, 7.0)))
        return fma(a, a, -square), lax.clamp(a, a, -square), constants, lax.exp2(n), lax.exp(n)

    a, n = np.float32(1 + np.arange(8) / 7), np.float32(np.arange(-60, 80, 18))
    compiled = jax.jit(function, in_shardings=on([4], "x")).lower(a, a * a, n).compile()
    error, clamped, constants, powers, exponentials = compiled(a, a * a, n)
    np.testing.assert_array_equal(error, np.float64(a) ** 2 - a * a)
    np.testing.assert_array_equal([clamped, constants], [-a * a, [22] * 8])
    np.testing.assert_array_equal(powers, np.ldexp(1.0, n.astype(int)))
    np.testing.assert_allclose(exponentials, np.exp(n), rtol=1e-6)
    assert_stays_sharded(compiled)


@pytest.mark.parametrize("seed", range(len(random_shardings.KINDS)))
def test_a_random_sharding_agrees_with_one_device(seed):
    random_shardings.Case(seed).check()


@pytest.mark.skipif(jax.__version_info__ >= (0, 12), reason="its partitioner counts rightly")
def test_without_shardy_a_miscounted_convolution_is_refused():
    def convolve(a, b):
        return lax.conv(a, b, (1, 1), ((1, 1), (1, 1)))

    along = on([2, 2], None, None, "x")
    jax.config.update("jax_use_shardy_partitioner", False)
    try:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)wrong sum.*test_mending\.py"):
            jax.jit(convolve, in_shardings=(along, along))(*whole(2, 2, 4, 16, 4))
    finally:
        jax.config.update("jax_use_shardy_partitioner", True)
