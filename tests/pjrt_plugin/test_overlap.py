"""Runs in flight, side streams and host memory, under the simulator's search for races."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, make_single_device_sharding
from jax.sharding import PartitionSpec as P
from msgspec import structs
from numpy.testing import assert_allclose, assert_array_equal

import stablehlo_lowering
from ascend_simulator import control
from jax_npu._backend import start_compiler
from stablehlo_lowering import program as p
from tests.hand_made import ARENA, argument, dense, floats, matmul, normal, result

HOST_ARENA = p.Address("host_arena")


def memory(kind, device=0):
    return make_single_device_sharding(jax.devices("npu")[device], memory_kind=kind)


def test_no_stream_is_waited_for_between_100_queued_steps():
    step = jax.jit(lambda w, x: w + x @ x, donate_argnums=0)
    x = np.eye(8, dtype=np.float32)
    w = jax.device_put(0 * x, memory("device"))
    stalls = control.stall_count()
    for i in range(100):
        w = step(w, jax.device_put(i * x, memory("device")))
    assert_array_equal(w, sum(i * i for i in range(100)) * x)
    assert control.stall_count() == stalls


def test_a_fault_among_many_runs_in_flight_is_charged_to_its_own():
    double, x = jax.jit(lambda x: 2 * x), jax.device_put(np.ones(10**5, "f"), memory("device"))
    double(x).block_until_ready()
    control.inject_fault("device_fault", after=13)
    results = [double(x) for _ in range(30)]
    with pytest.raises(jax.errors.JaxRuntimeError, match="507035"):
        results.pop(13).block_until_ready()
    assert_array_equal(results, 2)


def test_the_next_batch_has_a_block_of_its_own():
    double, batch = jax.jit(lambda x: 2 * x[0]), np.ones((777, 13), np.float32)
    addresses = []
    for _ in range(6):
        x = jax.device_put(batch, memory("device"))
        addresses.append(x.unsafe_buffer_pointer())
        double(x).block_until_ready()
        del x
    assert addresses[0] != addresses[1] and addresses == addresses[:2] * 3


def prefetching_program():
    """Multiplies by each matrix of a stack on the host, and fetches the next one meanwhile."""
    staged, weight, product = (p.Address("arena", 0, offset) for offset in (0, 64, 128))

    def fetch(source):
        return p.Start("", "transfer", (p.Copy(source, staged, 64),), 0)

    body = (
        p.Done(0),
        p.Copy(staged, weight, 64),
        fetch(p.Address("argument", 1, 64, per_trip=(64,))),
        matmul(dense(product, 4, 4), dense(result(0), 4, 4), dense(weight, 4, 4)),
        p.Copy(product, result(0), 64),
    )
    steps = (
        p.Done(5),  # Never started.
        p.Copy(argument(0), staged, 64),
        p.Copy(staged, result(0), 64),
        fetch(argument(1)),
        p.Repeat(3, body),
        p.Done(0),
        matmul(dense(product, 4, 4), dense(result(0), 4, 4), dense(staged, 4, 4)),
        p.Copy(product, result(0), 64),
    )
    arguments = floats(4, 4), floats(4, 4, 4)
    return p.Program("f", arguments, arguments[:1], steps, arena_size=192, host_arguments=(1,))


def test_losing_any_one_wait_is_a_fault(load):
    run, x, stack = load(prefetching_program()), normal(4, 4), normal(4, 4, 4)
    arguments = jax.device_put((x, stack), (memory("device"), memory("pinned_host")))
    for lost in range(8):  # Four starts and four dones.
        control.inject_fault("lost_wait", after=lost)
        with pytest.raises(jax.errors.JaxRuntimeError, match="a wait is missing"):
            run(*arguments)[0].block_until_ready()
    control.inject_fault("lost_wait", after=8)  # There is no ninth.
    try:
        assert_allclose(run(*arguments)[0], np.linalg.multi_dot([x, *stack]), atol=1e-4)
    finally:
        control.inject_fault("lost_wait", count=0)


def test_a_kernel_that_does_not_wait_for_a_copy_is_a_fault(load):
    x = jax.device_put(np.arange(64, dtype=np.float32), memory("device"))
    compiled = jax.jit(jnp.negative).lower(x).compile()
    negation = start_compiler().find(compiled.runtime_executable()).program
    (launch,) = negation.steps
    moved = tuple(ARENA if value == argument(0) else value for value in launch.arguments)
    start = p.Start("", "transfer", (p.Copy(argument(0), ARENA, 256),), 0)

    def run(*between):
        steps = (start, *between, structs.replace(launch, arguments=moved))
        return load(structs.replace(negation, steps=steps, arena_size=256))(x)[0]

    assert_array_equal(run(p.Done(0)), -np.arange(64))
    with pytest.raises(jax.errors.JaxRuntimeError, match="a wait is missing"):
        run().block_until_ready()


def test_collectives_in_their_lane_never_overlap_those_outside_it(monkeypatch):
    def all_reduce(index):
        places = argument(0), result(index)
        return p.Collective(
            "", "all_reduce", *places, 4, "float32", ("sum", "max")[index], ((0, 1),)
        )

    sharding = NamedSharding(Mesh(jax.devices("npu")[:2], "d"), P("d"))
    x = jax.device_put(np.arange(8, dtype=np.float32), sharding)
    compile_module = stablehlo_lowering.compile_module
    steps = (p.Start("", "collective", (all_reduce(0),), 0), all_reduce(1), p.Done(0))
    monkeypatch.setattr(
        stablehlo_lowering,
        "compile_module",
        lambda *arguments: structs.replace(compile_module(*arguments), steps=steps),
    )
    total, largest = jax.jit(lambda x: (x, x[:] + 0))(x)
    assert_array_equal([total, largest], [[4, 6, 8, 10] * 2, [4, 5, 6, 7] * 2])


@pytest.mark.parametrize("route", [*itertools.product(["device", "pinned_host"], repeat=2)])
def test_arrays_move_between_memories_and_devices(route):
    values = normal(5, 7).T
    array = jax.device_put(values, memory(route[0]))
    for device in (0, 1):
        array = jax.device_put(array, memory(route[1 - device], device))
        assert array.sharding == memory(route[1 - device], device)
        assert_array_equal(array, values)


def test_a_program_reaches_host_memory_by_copies_and_reports_its_share(load):
    steps = (
        p.Copy(argument(0), HOST_ARENA, 64),
        p.Copy(HOST_ARENA, result(0), 64),
        p.Copy(result(0), result(1), 64),
    )
    row = floats(16)
    run = load(p.Program("f", (row,), (row, row), steps, host_results=(0,), host_arena_size=100))
    on_host, on_device = run(normal(16))
    assert (on_host.sharding, on_device.sharding) == (memory("pinned_host"), memory("device"))
    assert_array_equal([on_host, on_device], [normal(16)] * 2)
    sizes = run.memory_analysis()
    assert (sizes.output_size_in_bytes, sizes.temp_size_in_bytes) == (64, 0)
    assert (sizes.host_output_size_in_bytes, sizes.host_temp_size_in_bytes) == (64, 100)


def test_a_refusal_to_abort_one_stream_does_not_spare_the_others(load):
    alone = p.Collective("", "all_reduce", argument(0), result(0), 4, "float32", "sum", ((0,),))
    steps = p.Start("", "collective", (alone,), 0), p.HostCallback("", 0, (), ())
    run = load(p.Program("f", (floats(4),), (floats(4),), steps))
    aborts = control.call_count("aclrtStreamAbort")
    control.inject_fault("abort")
    with pytest.raises(jax.errors.JaxRuntimeError, match="host callback"):
        np.asarray(run(np.ones(4, np.float32))[0])
    assert control.call_count("aclrtStreamAbort") - aborts >= 2
