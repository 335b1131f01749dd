"""Arrays that programs keep in the host's memory."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import compute_on
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_npu
from tests.compiled_programs import normal
from tests.cpu_oracle import run_on

POLICIES = jax.checkpoint_policies
OFFLOAD = POLICIES.offload_dot_with_no_batch_dims("device", "pinned_host")


def memory(kind, devices=1):
    return NamedSharding(Mesh(jax.devices("npu")[:devices], "x"), P("x"), memory_kind=kind)


def gradient(policy, is_scanned):
    layer = jax.checkpoint(lambda h, w: (jnp.sin(jnp.sin(h @ w) @ w.T), None), policy=policy)

    def loss(x, weights):
        if is_scanned:
            return lax.scan(layer, x, weights)[0].sum()
        for w in weights:
            x, _ = layer(x, w)
        return x.sum()

    return jax.grad(loss)


@pytest.mark.parametrize("is_scanned", [True, False])
@pytest.mark.parametrize("width", [16, 3])
def test_offloaded_residuals_give_the_same_gradient(is_scanned, width):
    arguments = normal(5, 16), normal(3, 16, width) / 4
    (actual,) = run_on("npu", gradient(OFFLOAD, is_scanned), *arguments)
    (expected,) = run_on("cpu", gradient(None, is_scanned), *arguments)
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("is_scanned", [True, False])
def test_offloading_moves_memory_to_the_host_behind_other_work(is_scanned):
    x = jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=memory("device"))
    weights = jax.ShapeDtypeStruct((12, 4096, 4096), "float32", sharding=memory("device"))
    offloaded, kept = (
        jax.jit(gradient(policy, is_scanned)).lower(x, weights).compile()
        for policy in (OFFLOAD, POLICIES.dots_saveable)
    )
    sizes = offloaded.memory_analysis()
    assert sizes.temp_size_in_bytes < kept.memory_analysis().temp_size_in_bytes / 2
    assert sizes.host_temp_size_in_bytes >= 20 * 4096 * 4096 * 4
    assert jax_npu.estimate(offloaded).hidden_seconds > 0


@pytest.mark.parametrize("devices", [1, 4])
def test_optimiser_state_stays_on_the_host(devices):
    host, device = memory("pinned_host", devices), memory("device", devices)

    def step(w, momentum):
        momentum = 0.9 * jax.device_put(momentum, device) + w
        return w - momentum, momentum

    w, momentum = normal(2, 8, 16)
    state = jax.device_put(w, device), jax.device_put(momentum, host)
    for _ in range(2):
        state = jax.jit(step, out_shardings=(device, host), donate_argnums=(0, 1))(*state)
        momentum = np.float32(0.9) * momentum + w
        w = w - momentum
    assert [x.sharding.memory_kind for x in state] == ["device", "pinned_host"]
    np.testing.assert_allclose(state, [w, momentum], atol=1e-6)


def test_streamed_state_is_never_all_on_the_device():
    host, device = memory("pinned_host"), memory("device")

    def step(moments):
        return [jax.device_put(jax.device_put(x, device) * 0.9, host) for x in moments]

    moments = [jax.ShapeDtypeStruct((1024, 1024), "float32", sharding=host)] * 32
    compiled = jax.jit(step, out_shardings=host, donate_argnums=0).lower(moments).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 10 * 1024 * 1024 * 4


def test_code_that_is_marked_for_the_host_gives_the_right_result():
    mark = getattr(compute_on, "compute_on2", compute_on.compute_on)
    factor = mark(
        jax.jit(jnp.linalg.cholesky),
        compute_type="device_host",
        out_memory_spaces=jax.memory.Space.Device,
    )
    (actual,) = run_on("npu", lambda a: 2 * factor(a), np.float32([[4, 2], [2, 2]]))
    np.testing.assert_allclose(actual, [[4, 0], [2, 2]], atol=1e-5)
