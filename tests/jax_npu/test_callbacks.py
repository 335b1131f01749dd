"""Host callbacks and the debugging tools that are built on them."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify, io_callback
from jax.experimental.buffer_callback import ExecutionStage, buffer_callback
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

from tests.scripts import run_script


@pytest.fixture(autouse=True)
def on_npu():
    with jax.default_device(jax.devices("npu")[0]):
        yield
    jax.effects_barrier()  # An error that a test has caught must not be raised again.


def test_debug_print_inside_a_scan(capsys):
    def body(total, x):
        jax.debug.print("{} + {}", total, x, ordered=True)
        return total + x, None

    jax.jit(lambda xs: jax.lax.scan(body, 0, xs))(np.arange(1, 4))
    jax.effects_barrier()
    assert capsys.readouterr().out == "0 + 1\n1 + 2\n3 + 3\n"


@pytest.mark.parametrize("dtype", ["bool", "int4", "bfloat16", "complex64"])
def test_pure_callback_takes_and_returns_any_layout(dtype):
    x = (np.arange(6).reshape(2, 3) % 4).astype(dtype)
    shapes = jax.ShapeDtypeStruct((3, 2), dtype), jax.ShapeDtypeStruct((0,), np.float32)
    host = lambda x: (np.asarray(x).T, np.zeros(0, np.float32))  # noqa: E731
    transposed, empty = jax.jit(lambda x: jax.pure_callback(host, shapes, x))(x)
    assert_array_equal(np.asarray(transposed), x.T, strict=True)
    assert empty.shape == (0,)


def test_ordered_io_callbacks_keep_their_order_across_calls():
    seen = []

    def note(x):
        seen.append(int(x))
        return np.int32(len(seen))

    @jax.jit
    def twice(x):
        return sum(io_callback(note, x, value, ordered=True) for value in (x, x + 1))

    assert [twice(np.int32(x)) for x in (10, 20)] == [3, 7]
    assert seen == [10, 11, 20, 21]


def test_equal_programs_keep_their_own_callbacks():
    def adder(n):
        return jax.jit(lambda x: jax.pure_callback(lambda x: np.asarray(x) + n, x, x))

    functions = [adder(np.int32(n)) for n in (1, 2)]
    assert [f(np.int32(0)) for f in functions * 2] == [1, 2, 1, 2]


def test_a_callback_that_raises_fails_its_result_only():
    def host(x):
        if x < 0:
            raise KeyError("negative input")
        return x

    checked = jax.jit(lambda x: jax.pure_callback(host, x, x) + 1)
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"(?s)in host.*KeyError: 'negative input'"
    ):
        np.asarray(checked(np.float32(-1)))
    assert checked(np.float32(1)) == 2


def test_a_callback_may_read_the_device_but_not_wait_for_it():
    table = jnp.arange(3.0).block_until_ready()
    one = np.float32(1)
    assert jax.jit(lambda x: jax.pure_callback(lambda _: np.asarray(table)[2], x, x))(one) == 2
    placed = jax.device_put(one, jax.devices("npu")[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="cannot start work on the npu"):
        np.asarray(jax.jit(lambda x: jax.pure_callback(lambda _: placed + 1, x, x))(one))


@pytest.mark.parametrize("wait", [np.asarray, jax.block_until_ready])
def test_a_callback_cannot_wait_for_an_array_that_is_queued_behind_it(wait):
    later, is_queued = [], threading.Event()
    double, x = jax.jit(lambda x: 2 * x), jnp.ones(3)
    peek = lambda x: (is_queued.wait(60), wait(later), x)[-1]  # noqa: E731
    failed = jax.jit(lambda x: jax.pure_callback(peek, x, x))(x)
    later += [double(x), double(x)]
    is_queued.set()
    with pytest.raises(jax.errors.JaxRuntimeError, match="queued on the npu after the callback"):
        failed.block_until_ready()
    assert_array_equal(later, 2)


@pytest.mark.parametrize("ordered", [False, True])
def test_an_error_that_nobody_has_read_is_raised_by_one_barrier(ordered):
    seen = []
    note = jax.jit(
        lambda x: jax.debug.callback(lambda x: seen.append(1 // int(x)), x, ordered=ordered)
    )
    note(0)
    note(1)
    with pytest.raises(jax.errors.JaxRuntimeError, match="ZeroDivisionError"):
        jax.effects_barrier()
    jax.effects_barrier()
    assert seen == [1]


def test_a_callback_that_raises_ends_a_sharded_loop():
    def is_done(x):
        raise ValueError("environment crashed")

    def body(state):
        x, _ = state
        return x + x.sum(), jax.pure_callback(is_done, jax.ShapeDtypeStruct((), bool), x[0])

    rows = NamedSharding(Mesh(jax.devices("npu")[:4], "d"), P("d"))
    loop = jax.jit(lambda x: jax.lax.while_loop(lambda state: ~state[1], body, (x, False))[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="environment crashed"):
        loop(jax.device_put(np.ones(8, np.float32), rows)).block_until_ready()


def test_callbacks_are_freed_with_their_function():
    run_script(
        """
        import gc, weakref
        host = lambda x: x
        alive = weakref.ref(host)
        jax.jit(lambda x, host=host: jax.pure_callback(host, x, x))(1.0).block_until_ready()
        jax.device_put(np.ones(2)).copy().block_until_ready()  # The queue has let go of that run.
        del host
        jax.clear_caches()
        for _ in range(2):
            gc.collect()
        assert alive() is None
        """
    )


def test_checkify():
    error, _ = jax.jit(checkify.checkify(lambda x, i: x[i], checkify.index_checks))(np.ones(3), 5)
    assert "out-of-bounds" in error.get()


def test_debug_nans():
    with jax.debug_nans(), pytest.raises(FloatingPointError, match="nan"):
        jax.jit(lambda x: x / x)(jnp.zeros(()))


def test_callbacks_in_a_sharded_program():
    mesh, seen = Mesh(jax.devices("npu")[:2], "d"), []
    x = jax.device_put(np.arange(4, dtype=np.float32), NamedSharding(mesh, P("d")))
    note = lambda x: jax.debug.callback(lambda x: seen.append(x.tolist()), x)  # noqa: E731
    jax.block_until_ready(jax.jit(lambda x: (note(x), x + 1))(x))
    jax.block_until_ready(
        jax.shard_map(lambda x: (note(x), x)[1], mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x)
    )
    jax.effects_barrier()
    assert sorted(seen) == [[0, 1], [0, 1, 2, 3], [2, 3]]


def test_a_callback_that_raises_on_one_device_fails_all_without_hanging():
    def host(x):
        if x[0] == 0:
            raise KeyError("first shard")
        return x

    mesh = Mesh(jax.devices("npu")[:2], "d")

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)
    def total(x):
        return jax.lax.psum(jax.pure_callback(host, x, x), "d")

    for shard in total(np.float32([0, 1])).addressable_shards:
        with pytest.raises(jax.errors.JaxRuntimeError, match="first shard"):
            np.asarray(shard.data)
    assert_array_equal(total(np.float32([1, 2])), 3)


@pytest.mark.parametrize("platform", ["cpu", "npu"])
def test_buffer_callback_fills_its_results(platform):
    seen = []

    def fill(context, out, x, step):
        seen.append((context.stage, x.writeable, out["sum"].writeable, x.shape, x.dtype))
        np.asarray(out["sum"])[...] = np.from_dlpack(x).sum()
        np.asarray(out["step"])[1:] += np.asarray(step)[0]  # It starts as the operand.

    x, step = np.arange(6, dtype=np.float32).reshape(2, 3), np.int32([5, 6, 7])
    types = {"step": step, "sum": x[0, 0]}
    call = buffer_callback(fill, types, input_output_aliases={1: 0})
    placed = jax.device_put((x, step), jax.devices(platform)[0])
    results = jax.jit(call)(*placed)
    assert jax.tree.map(lambda x: x.tolist(), results) == {"step": [5, 11, 12], "sum": 15}
    assert seen == [(ExecutionStage.EXECUTE, False, True, (2, 3), np.float32)]
    assert_array_equal(placed[1], step)


def test_buffer_callback_runs_for_its_effect_and_may_not_return_a_value():
    seen = []
    note = buffer_callback(lambda _, out, x: seen.append(int(x)), (), has_side_effect=True)
    jax.jit(lambda xs: jax.lax.map(note, xs))(np.arange(3))
    jax.effects_barrier()
    assert seen == [0, 1, 2]
    with pytest.raises(jax.errors.JaxRuntimeError, match="must not return any values"):
        np.asarray(buffer_callback(lambda _, out, x: x, np.float32(0))(np.float32(1)))
