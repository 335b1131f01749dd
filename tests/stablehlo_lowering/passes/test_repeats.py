"""Repeated layers are compiled once, and layers that only look alike are kept apart."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from stablehlo_lowering import pipeline, program
from stablehlo_lowering.passes import repeats
from stablehlo_lowering.toolchain import KernelCompiler
from tests.compiled_programs import normal, program_of, steps_of
from tests.cpu_oracle import assert_like_cpu, run_on

WIDTH = 32


@pytest.fixture(autouse=True)
def fused(monkeypatch):
    """The operations and the copies of each graph that is fused, however little that saves."""
    seen = []

    def record(graph, target, copies, fuse=pipeline.fuse):
        seen.append((len(graph.ops), copies))
        return fuse(graph, target, copies)

    monkeypatch.setattr(repeats, "LEAST_SAVING", 1)
    monkeypatch.setattr(pipeline, "fuse", record)
    return seen


def most_copies(fused):
    return max(copies for _, copies in fused)


def weights(layers, names=("up", "down")):
    seeds = iter(range(1, 1000))
    return [
        {name: normal(WIDTH, WIDTH, seed=next(seeds)) / WIDTH**0.5 for name in names}
        for _ in range(layers)
    ]


def normalised(x):
    centred = x - x.mean(-1, keepdims=True)
    return centred * jax.lax.rsqrt((centred * centred).mean(-1, keepdims=True) + 1e-3)


def dropped(x, key):
    return jnp.where(jax.random.bernoulli(key, 0.8, x.shape), x, 0)


def attention(w, x, heads=2):
    q, k, v = ((x @ w[name]).reshape(*x.shape[:2], heads, -1) for name in "qkv")
    return jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ w["o"]


def training_step(wrap=lambda layer: layer):
    """A transformer with dropout, under Adam with a clipped norm, which needs every gradient."""
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1, eps=0.1))

    def layer(x, w, key):
        x += attention(w, normalised(x))
        return x + dropped(jnp.tanh(normalised(x) @ w["up"]) @ w["down"], key)

    def loss(layers, x, key):
        for number, w in enumerate(layers):
            x = wrap(layer)(x, w, jax.random.fold_in(key, 1000 + number))
        return (x * x).mean()

    def step(layers, x, key):
        value, gradients = jax.value_and_grad(loss)(layers, x, key)
        changes, state = optimiser.update(gradients, optimiser.init(layers))
        return value, optax.apply_updates(layers, changes), state

    return step


def transformer(layers):
    return weights(layers, [*"qkvo", "up", "down"]), normal(2, 16, WIDTH), np.uint32([1, 2])


@pytest.mark.parametrize("wrap", [lambda layer: layer, jax.checkpoint], ids=["plain", "remat"])
def test_a_training_step_is_right_in_parts(wrap, fused):
    assert_like_cpu(training_step(wrap), *transformer(4), tolerance=1e-4)
    assert most_copies(fused) >= 4


def test_more_layers_add_hardly_any_operations_to_compile(fused):
    def compiled(layers):
        fused.clear()
        program_of(training_step(), *transformer(layers))
        return sum(operations for operations, _ in fused)

    assert compiled(8) < 1.1 * compiled(4)


def branch(h, x, *, scale=0.5, axis=-1, reduce=jnp.max, swap=False, twice=False, test=jnp.less):
    centred = reduce(h, axis, keepdims=True) - h if swap else h - reduce(h, axis, keepdims=True)
    other = h if twice else centred
    return normalised(x + jnp.where(test(h, 0.1), centred * other, centred * scale))


def stack(odd_ones):
    def run(layers, x):
        for number, w in enumerate(layers):
            x = branch(x @ w["up"], x, **odd_ones.get(number, {}))
        return x

    return run


@pytest.mark.parametrize(
    "difference",
    [
        {"scale": 0.25},
        {"axis": 0},
        {"reduce": jnp.min},
        {"swap": True},
        {"twice": True},
        {"test": jnp.greater},
    ],
    ids=lambda x: next(iter(x)),
)
def test_layers_that_differ_in_one_thing_are_not_confused(difference, fused):
    odd = dict.fromkeys((2, 4), difference)
    assert_like_cpu(stack(odd), weights(8), normal(WIDTH, WIDTH), tolerance=1e-3)
    assert sorted(copies for _, copies in fused) == [1, 2, 4]  # The ends have other neighbours.


def test_infinity_and_nan_stay_in_their_rows(fused):
    x = normal(WIDTH, WIDTH)
    x[1, 2], x[3, 4], x[5, 6] = np.nan, np.inf, 3e38
    assert_like_cpu(stack({}), weights(5), x, tolerance=1e-3)
    assert most_copies(fused) == 3


def test_layers_may_share_weights_and_return_what_they_pass_on(fused):
    def run(w, x):
        states = []
        for _ in range(6):
            x = branch(x @ w["up"], x)
            states += [x, x.reshape(-1), x]
        return states, w

    assert_like_cpu(run, weights(1)[0], normal(WIDTH, WIDTH), tolerance=1e-3)
    assert most_copies(fused) > 1


def test_effects_between_layers_keep_their_order(fused):
    heard = []

    def run(layers, x):
        for number, w in enumerate(layers):
            x = branch(branch(x @ w["up"], x) @ w["down"], jnp.ones_like(x))
            jax.debug.callback(lambda _, n=number: heard.append(n), x @ w["up"], ordered=True)
        return x

    run_on("npu", run, weights(5), normal(WIDTH, WIDTH))
    jax.effects_barrier()
    assert heard == [0, 1, 2, 3, 4]
    assert most_copies(fused) > 1


def test_each_layer_updates_its_own_donated_cache_in_place(fused):
    def run(caches, layers, x, at):
        for number, w in enumerate(layers):
            h = x @ w["up"]
            caches[number] = jax.lax.dynamic_update_index_in_dim(caches[number], h, at, 0)
            x = branch(h, x) + caches[number][0]
        return caches, x

    caches = [normal(64, 8, WIDTH, seed=n) for n in range(5)]
    arguments = caches, weights(5), normal(8, WIDTH), np.int32(3)
    assert_like_cpu(run, *arguments, tolerance=1e-3)
    found = program_of(run, *arguments, donate_argnums=0)
    assert all(x.size < caches[0].nbytes for x in steps_of(found, program.Copy))
    assert most_copies(fused) > 1


def test_remarks_and_rows_name_each_layer_and_the_mask_is_made_once(fused, monkeypatch):
    def run(layers, x):
        for number, w in enumerate(layers):
            with jax.named_scope(f"layer{number}"):
                x += attention(w, normalised(x), heads=1)
        return x

    arguments = weights(6, "qkvo"), normal(4, 256, WIDTH)
    found = program_of(run, *arguments)
    assert most_copies(fused) > 2
    for name in (f"layer{number}" for number in range(6)):
        assert sum(name in x and "FlashAttentionScore" in x for x in found.cost.remarks) == 1
        assert sum(name in x.label for x in steps_of(found, program.Matmul)) == 4

    monkeypatch.setattr(repeats, "LEAST_SAVING", 10**9)
    # The first and the last layer are not among the copies, and have a mask of their own.
    assert found.cost.launches <= program_of(run, *arguments).cost.launches + 1


def test_a_part_is_with_the_vendors_compiler_before_the_rest_is_fused(fused, monkeypatch):
    fused_by_then = []

    def record(self, text, submit=KernelCompiler.submit):
        fused_by_then.append(len(fused))
        return submit(self, text)

    monkeypatch.setattr(KernelCompiler, "submit", record)
    program_of(training_step(), *transformer(4))
    assert fused_by_then[0] < len(fused)


def test_a_narrow_factor_that_all_layers_share_is_rounded_for_each(fused):
    def run(layers, x, a, b):
        factor, results = a * b, []
        for w in layers:
            x = branch(h := x @ w["up"], x)
            results.append(jnp.where(h < jnp.inf, 3, 0).astype(a.dtype) * factor)
        return x, results

    a, b = (normal(WIDTH, WIDTH, seed=n).astype(jnp.bfloat16) for n in (1, 2))
    _, *results = run_on("npu", run, weights(5), normal(WIDTH, WIDTH), a, b)
    for result in results:
        np.testing.assert_array_equal(result, (a * b) * np.array(3, a.dtype))
    assert most_copies(fused) > 1


def test_layers_with_collectives_run_on_several_devices(fused):
    def step(layers, x):
        def loss(layers):
            y = x
            for w in layers:
                y = normalised(y + jax.lax.pmean(jnp.tanh(y @ w["up"]) @ w["down"], "data"))
            return jax.lax.pmean((y * x).mean(), "data")

        return jax.grad(loss)(layers)

    def run(platform):
        mesh = jax.sharding.Mesh(jax.devices(platform)[:2], ("data",))
        sharded = jax.shard_map(
            step, mesh=mesh, in_specs=(jax.P(), jax.P("data")), out_specs=jax.P()
        )
        with jax.default_device(mesh.devices[0]):
            return jax.tree.leaves(jax.jit(sharded)(weights(5), normal(16, WIDTH)))

    np.testing.assert_allclose(run("npu"), run("cpu"), atol=1e-5)
    assert most_copies(fused) > 1
