"""The caching allocator, donation, and running out of memory."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ascend_simulator import control
from tests.scripts import run_script


def put(value):
    return jax.device_put(value, jax.devices("npu")[0])


def stats():
    gc.collect()
    return jax.devices("npu")[0].memory_stats()


def test_bytes_in_use_follow_arrays():
    before = stats()["bytes_in_use"]
    array = put(np.zeros(1000, np.float32))
    assert stats()["bytes_in_use"] == before + 4000
    del array
    after = stats()
    assert after["bytes_in_use"] == before
    assert before + 4000 <= after["peak_bytes_in_use"] <= after["bytes_limit"]


def test_a_steady_step_asks_the_driver_for_nothing():
    step = jax.jit(lambda w, x: w - 0.01 * x.T @ jnp.tanh(x @ w))
    w, x = put(np.eye(32, dtype=np.float16)), np.ones((8, 32), np.float16)
    watched = ("aclrtMalloc", "aclrtFree", "aclnnMatmulGetWorkspaceSize", "aclrtBinaryLoadFromData")
    counts = []
    for _ in range(2):
        for _ in range(20):
            w = step(w, put(x))
        w.block_until_ready()
        counts.append([control.call_count(name) for name in watched])
    assert counts[0] == counts[1]


def test_queued_work_keeps_what_is_deleted_or_donated_meanwhile():
    gate = threading.Event()
    hold = jax.jit(lambda x: jax.debug.callback(lambda _: gate.wait(60), x))
    double, negate = jax.jit(lambda x: 2 * x), jax.jit(jnp.negative, donate_argnums=0)
    ones = np.ones(300, np.float32)
    x, older = put(ones), put(3 * ones)
    hold(x)
    try:
        first = double(x)
        first.copy_to_host_async()
        second = double(first)
        negated = negate(first)
        x.delete()
        squatters = [put(-5 * ones) for _ in range(3)]
        assert not second.is_ready()
        assert_array_equal(older, 3)  # A finished array does not wait for the queue.
    finally:
        gate.set()
    assert_array_equal([second, negated, *squatters], np.outer([4, -2, -5, -5, -5], ones))


def test_an_array_cannot_be_both_donated_and_read():
    x = put(np.ones(64, np.float32))
    with pytest.raises(jax.errors.JaxRuntimeError, match="donated"):
        jax.jit(jnp.add, donate_argnums=0)(x, x)
    assert_array_equal(x, 1)


def test_the_cache_is_emptied_when_the_driver_is_out_of_memory():
    put(np.zeros(70_001, np.int8))
    frees = control.call_count("aclrtFree")
    control.inject_fault("out_of_memory")
    assert_array_equal(put(np.ones(13_000_001, np.int8))[...], 1)
    assert control.call_count("aclrtFree") > frees


def test_out_of_memory_donates_nothing():
    x = put(np.ones(4, np.float32))
    grow = jax.jit(lambda x: (x + 1, jnp.tile(x, 777_777)), donate_argnums=0).lower(x).compile()
    control.inject_fault("out_of_memory", count=100)
    try:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*11\.9 MiB"):
            grow(x)
    finally:
        control.inject_fault("out_of_memory", count=0)
    assert_array_equal(x, 1)


def test_the_memory_limit_is_enforced_and_recoverable():
    run_script(
        """
        import pytest
        device, held = jax.devices()[0], []
        with pytest.raises(jax.errors.JaxRuntimeError, match="EXHAUSTED.*limit of 8.0 MiB"):
            while True:
                held.append(jax.device_put(np.zeros(1 << 20, np.int8)))
        assert len(held) == 8
        held.clear()
        assert np.asarray(jax.device_put(np.ones(7 << 20, np.int8))).all()
        assert device.memory_stats()["peak_pool_bytes"] == 8 << 20
        """,
        JAX_NPU_MEMORY_LIMIT=8 << 20,
    )
