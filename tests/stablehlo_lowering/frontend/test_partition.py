"""Sharded `jit` and `pmap`, against the same program on one CPU device.

For a long sweep, set JAX_NPU_DEVICE_COUNT=8 and run:
python tests/stablehlo_lowering/frontend/test_partition.py FIRST_SEED LAST_SEED
"""

import functools
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-4)


def sharded(*axes, count=4):
    return NamedSharding(Mesh(jax.devices("npu")[:count], "data"), P(*axes))


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def test_results_are_sharded_as_propagated_or_as_asked():
    x = normal(8, 4)
    function = jax.jit(
        lambda x: (x + 1, x.sum(0), x), out_shardings=(None, None, sharded(None, "data"))
    )
    results = function(jax.device_put(x, sharded("data")))
    specs = [P("data"), P(), P(None, "data")]
    for actual, expected, spec in zip(results, (x + 1, x.sum(0), x), specs, strict=True):
        assert actual.sharding.is_equivalent_to(sharded(*spec), actual.ndim)
        for shard in actual.addressable_shards:
            assert_close(shard.data, expected[shard.index])


def test_donated_shards_are_reused():
    def pointers(x):
        return [shard.data.unsafe_buffer_pointer() for shard in x.addressable_shards]

    x = jax.device_put(normal(8, 4), sharded("data"))
    before = pointers(x)
    y = jax.jit(lambda x: x + 1, donate_argnums=0)(x)
    assert x.is_deleted()
    assert pointers(y) == before
    assert_close(y, normal(8, 4) + 1)


def test_program_with_no_results():
    assert jax.jit(lambda x: (), keep_unused=True, in_shardings=sharded("data"))(normal(8)) == ()


def test_constant_division_by_zero_does_not_kill_the_partitioner():
    function = jax.jit(lambda x: x + lax.div(7, 0) + lax.rem(7, 0), in_shardings=sharded("data"))
    assert function(np.zeros(4, np.int32)).tolist() == [-1 + 7] * 4


def test_the_hook_into_xla_leaves_programs_for_the_cpu_alone():
    def named_like_ours(x):
        return x + 1

    jax.jit(jnp.negative, in_shardings=sharded("data"))(normal(4))
    named_like_ours.__name__ = f"jax_npu_{0:032}"
    x = jax.device_put(normal(4), jax.devices("cpu")[0])
    assert_close(jax.jit(named_like_ours)(x), normal(4) + 1)


def test_operations_that_arrive_as_composites():
    def function(x):
        large = (x * 1e6).astype(jnp.int32)
        return lax.cosh(x) + lax.erf(x), lax.mulhi(large, large), *lax.top_k(x, 2)

    x = normal(4, 8)
    jax.tree.map(assert_close, jax.jit(function, in_shardings=sharded("data"))(x), function(x))


def test_pmap():
    x = normal(4, 6)
    centred = jax.pmap(lambda x: x - lax.pmean(x, "i"), "i", devices=jax.devices("npu")[:4])
    assert_close(centred(x), x - x.mean(0))


@pytest.mark.parametrize("count", [1, 4])
def test_constraints_and_explicit_axes(count):
    x, rows = normal(8, 4), sharded("data", count=count)
    constrained = jax.jit(lambda x: lax.with_sharding_constraint(x + 1, rows))
    assert_close(constrained(jax.device_put(x, sharded(count=count))), x + 1)
    with jax.set_mesh(Mesh(rows.mesh.devices, "data", axis_types=(AxisType.Explicit,))):
        resharded = jax.jit(lambda x: jax.sharding.reshard(x + 1, P(None, "data")))
        assert_close(resharded(jax.device_put(x, P("data"))), x + 1)


def test_callbacks_see_the_whole_array_under_jit_and_each_shard_under_shard_map():
    seen, rows = [], sharded("data")
    x = jax.device_put(np.arange(4, dtype=np.int32), rows)

    def record(x):
        jax.debug.callback(lambda x: seen.append(x.tolist()), x)
        return x

    jax.jit(record)(x)
    jax.jit(jax.shard_map(record, mesh=rows.mesh, in_specs=rows.spec, out_specs=rows.spec))(x)
    jax.effects_barrier()
    assert sorted(seen) == [[0], [0, 1, 2, 3], [1], [2], [3]]


def compiled_step(count, weights):
    """A step of a deep network, with 256 rows on each device."""

    def loss(ws, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), ws, x).sum()

    def clipped_gradient(ws, x):
        return optax.projections.projection_l2_ball(jax.grad(loss)(ws, x))

    shardings = sharded(*weights, count=count), sharded("data", count=count)
    step = jax.jit(clipped_gradient, in_shardings=shardings, out_shardings=shardings[0])
    return step.lower([normal(16, 16)] * 8, normal(256 * count, 16)).compile()


def test_a_device_needs_no_more_memory_for_having_peers():
    alone, together = (compiled_step(n, ()).memory_analysis().temp_size_in_bytes for n in (1, 4))
    assert together < 1.1 * alone


def test_gradients_of_sharded_weights_are_scattered_in_one_call():
    text = compiled_step(4, ["data"]).as_text()
    assert (text.count("reduce-scatter("), text.count("all-reduce(")) == (1, 1)  # For the norm.


# Each takes two arrays of [8, 16] to another.
OPERATIONS = [
    lambda a, b: jnp.tanh(a) * b,
    lambda a, b: a @ (b.T @ a) / 16,
    lambda a, b: jax.nn.softmax(a, 0) + b.mean(1, keepdims=True),
    lambda a, b: a.T.reshape(b.shape) - b,
    lambda a, b: jnp.roll(a, 3, 1) + b[::-1],
    lambda a, b: jnp.concatenate([a[:, 5:], b[:, :5]], 1),
    lambda a, b: jnp.cumsum(a, 0) + b,
    lambda a, b: jnp.sort(a, 1) + b,
    lambda a, b: a[b.argmax(1) % 8],
    lambda a, b: a.at[b.argmin(1) % 8].add(b),
    lambda a, b: lax.conv(a[None, None], normal(1, 1, 3, 3), (1, 1), "SAME")[0, 0] + b,
    lambda a, b: lax.reduce_window(a, -np.inf, lax.max, (3, 2), (1, 1), "SAME") + b,
    lambda a, b: lax.scan(lambda total, row: (total / 2 + row,) * 2, b[0], a)[1],
    lambda a, b: a + jax.random.uniform(jax.random.key(0), b.shape),
    lambda a, b: a + lax.top_k(b, 2)[0][:, 1:],
]


def check_random_shardings(seed):
    random = np.random.default_rng(seed)
    shape = [(8,), (2, 4), (4, 2), (2, 2, 2)][random.integers(4)]
    mesh = Mesh(random.permutation(jax.devices("npu")[:8]).reshape(shape), (*"xyz"[: len(shape)],))

    def random_sharding():
        axes = [(), (), ()]  # Of the mesh, for the rows, the columns and neither.
        for name in random.permutation(mesh.axis_names):
            axes[random.integers(3)] += (str(name),)
        return NamedSharding(mesh, P(*axes[:2]))

    first, second = random.choice(OPERATIONS, 2)
    a, b = random.standard_normal((2, 8, 16), np.float32)
    *inputs, middle, output = (random_sharding() for _ in range(4))

    def function(a, b):
        return second(lax.with_sharding_constraint(first(a, b), middle), b)

    actual = jax.jit(function, in_shardings=inputs, out_shardings=output)(a, b)
    with jax.default_device(jax.devices("cpu")[0]):
        expected = np.asarray(jax.jit(lambda a, b: second(first(a, b), b))(a, b))
    for shard in actual.addressable_shards:
        assert_close(shard.data, expected[shard.index])


@pytest.mark.parametrize("seed", range(4))
def test_random_shardings(seed):
    check_random_shardings(seed)


if __name__ == "__main__":
    for seed in range(int(sys.argv[1]), int(sys.argv[2]) + 1):
        print("seed", seed, flush=True)
        check_random_shardings(seed)
