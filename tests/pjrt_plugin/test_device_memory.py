"""The caching allocator, donation, and running out of memory."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from msgspec import structs
from numpy.testing import assert_array_equal

from ascend_simulator import control
from stablehlo_lowering import program as p
from tests.hand_made import argument, dense, floats, result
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
        with pytest.raises(
            jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*11\.9 MiB(?s:.*)largest arrays"
        ):
            grow(x)
    finally:
        control.inject_fault("out_of_memory", count=0)
    assert_array_equal(x, 1)


def test_library_workspace_is_counted_and_reserved_before_donation(load):
    image = p.Tensor(argument(0), "float32", (1, 1, 1024, 1024), (1 << 20, 1 << 20, 1024, 1))
    weight = dense(argument(1), 1, 1, 1, 1)
    out = structs.replace(image, address=result(0))
    step = p.Convolution("", "output", image, weight, out, (1, 1), (0, 0), (1, 1), 1, False)
    shapes = floats(1, 1, 1024, 1024), floats(1, 1, 1, 1)
    run = load(p.Program("f", shapes, shapes[:1], (step,), donated=(0,)))
    allocations = stats()["num_allocs"]
    assert run.memory_analysis().temp_size_in_bytes > 8 << 20  # It converts its input and output.
    assert stats()["num_allocs"] == allocations

    x, w = (put(np.full(kind.shape, 3, np.float32)) for kind in shapes)
    control.inject_fault("out_of_memory")
    put(np.zeros(17_000_001, np.int8))  # Empties the cache, and then is in it.
    held = put(np.zeros(17_000_001, np.int8))
    control.inject_fault("out_of_memory", after=1, count=100)  # Spares the result.
    try:
        with pytest.raises(jax.errors.JaxRuntimeError, match=r"EXHAUSTED.*allocating 8\.0 MiB"):
            run(x, w)
    finally:
        control.inject_fault("out_of_memory", count=0)
    del held
    assert_array_equal(run(x, w)[0], 9)


def test_loading_a_kernel_empties_the_cache_if_it_must():
    x = put(np.ones(5, np.float32))
    unseen = jax.jit(lambda x: (x * x - x) * (x + x) / x - x).lower(x).compile()
    put(np.zeros(70_001, np.int8))
    frees = control.call_count("aclrtFree")
    control.inject_fault("out_of_memory")
    assert_array_equal(unseen(x), -1)
    assert control.call_count("aclrtFree") > frees


def test_an_operators_first_launch_empties_the_cache_if_it_must():
    x = put(np.ones((8, 8), np.float32))
    square = jax.jit(lambda x: x @ x).lower(x).compile()
    put(np.zeros(70_001, np.int8))
    frees = control.call_count("aclrtFree")
    control.inject_fault("operator_load")
    assert_array_equal(square(x), 8)
    assert control.call_count("aclrtFree") > frees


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

        held = [jax.device_put(np.zeros(30, np.int8))]
        with pytest.raises(jax.errors.JaxRuntimeError, match="with 30 bytes in use"):
            jax.device_put(np.zeros(8 << 20, np.int8))
        jax.device_put(np.zeros((8 << 20) - 512, np.int8))  # Its size class would not fit.
        """,
        JAX_NPU_MEMORY_LIMIT=8 << 20,
    )
