"""Collectives run beside other work. Checking mode faults on any wait that is missing."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_npu
from tests.compiled_programs import normal


def mesh_of(platform):
    return Mesh(np.array(jax.devices(platform)[:4]), "data")


def sharded_gradient(mesh, is_checkpointed):
    rows, stacked = NamedSharding(mesh, P("data")), NamedSharding(mesh, P(None, "data"))

    def layer(x, weights):
        for w in weights:
            x = jnp.tanh(lax.with_sharding_constraint(x @ w, rows))
        return x, None

    def loss(weights, x):
        return lax.scan(jax.checkpoint(layer) if is_checkpointed else layer, x, weights)[0].sum()

    return jax.jit(jax.grad(loss), in_shardings=(stacked, rows), out_shardings=stacked)


def ring_attention(mesh):
    def local(q, k, v):
        def step(state, _):
            total, weight, k, v = state
            scores = jnp.exp(q @ k.T / 16)
            passed = lax.ppermute((k, v), "data", [(i, (i + 1) % 4) for i in range(4)])
            return (total + scores @ v, weight + scores.sum(1, keepdims=True), *passed), None

        (total, weight, _, _), _ = lax.scan(step, (0 * v, 0 * v[:, :1], k, v), length=4)
        return total / weight

    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P("data"), out_specs=P("data")))


def assert_like_cpu(make, *arguments):
    ours, theirs = (jax.device_get(make(mesh_of(x))(*arguments)) for x in ("npu", "cpu"))
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-3), ours, theirs)


def hidden_share(function, *arguments):
    estimate = jax_npu.estimate(function.lower(*arguments).compile())
    return estimate.hidden_seconds / (estimate.hidden_seconds + estimate.exposed_seconds)


@pytest.mark.parametrize("is_checkpointed", [False, True])
def test_sharded_weights_and_their_gradients_travel_during_other_work(is_checkpointed):
    weights = [normal(3, 32, 32, seed=n) / 6 for n in range(3)]
    assert_like_cpu(lambda mesh: sharded_gradient(mesh, is_checkpointed), weights, normal(256, 32))
    large = [jax.ShapeDtypeStruct((16, 2048, 2048), "float32")] * 3
    function = sharded_gradient(mesh_of("npu"), is_checkpointed)
    assert hidden_share(function, large, jax.ShapeDtypeStruct((2**15, 2048), "float32")) > 0.8


def test_ring_attention_hides_its_transfers():
    assert_like_cpu(ring_attention, *normal(3, 64, 16))
    large = [jax.ShapeDtypeStruct((2**15, 128), "float32")] * 3
    assert hidden_share(ring_attention(mesh_of("npu")), *large) > 0.9
