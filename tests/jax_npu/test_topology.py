"""Compiling and estimating for clusters that are not here."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
from jax import lax
from jax.experimental import mesh_utils, serialize_executable, topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jax_npu
from stablehlo_lowering.target.chips import CHIPS


def devices_of(name):
    return topologies.get_topology_desc(name, platform="npu").devices


def abstract(mesh, *spec, shape=(256, 128), **more):
    return jax.ShapeDtypeStruct(shape, "float32", sharding=NamedSharding(mesh, P(*spec), **more))


def gram(devices, **more):
    """A product and an all-reduce."""
    return jax.jit(lambda x: x.T @ x).lower(abstract(Mesh(devices, "x"), "x", **more)).compile()


def run_python(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | environment, text=True, capture_output=True
    )
    assert done.returncode == 0, done.stderr


def test_each_server_is_a_process():
    devices = devices_of("Ascend910B2:3x4")
    assert [(x.id, x.process_index) for x in devices] == [(i, i // 4) for i in range(12)]
    assert {(x.platform, x.device_kind) for x in devices} == {("npu", "Ascend910B2")}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("", "none of the forms"),
        ("Ascend910B2", "none of the forms"),
        ("Ascend910B2:-1x8", "none of the forms"),
        (f"Ascend910B2:{'9' * 5000}x8", "none of the forms"),
        ("Ascend950:2x8", "the chip Ascend950 is unknown"),
        ("Ascend910B2:2x16", "1 to 8 devices"),
        ("Ascend910B2:2x0", "1 to 8 devices"),
        ("Ascend910B2:0x8", "1 to 32,768 devices"),
        ("Ascend910B2:999999999x8", "1 to 32,768 devices"),
        ("Ascend910B2:2x2x8", "no supernodes"),
        ("Ascend910_9382:2x49x16", "1 to 48 servers"),
    ],
    ids=lambda x: x[:30],
)
def test_a_bad_name_gives_the_reason_and_the_forms(name, reason):
    with pytest.raises(jax.errors.JaxRuntimeError, match=f"{reason}.*SERVERSxDEVICES.*910B4-1"):
        devices_of(name)


def test_an_option_is_not_ignored():
    with pytest.raises(jax.errors.JaxRuntimeError, match="no option 'num_slices'"):
        topologies.get_topology_desc("Ascend910B2:2x8", platform="npu", num_slices=2)


@pytest.mark.skipif(
    not hasattr(topologies.TopologyDescription, "serialize"), reason="this JAX cannot store one"
)
def test_a_topology_can_be_stored():
    stored = topologies.get_topology_desc("Ascend910B3:2x4", platform="npu").serialize()
    devices = topologies.TopologyDescription.deserialize(stored).devices
    assert (len(devices), devices[4].process_index, devices[4].device_kind) == (8, 1, "Ascend910B3")


@pytest.mark.parametrize("soc", CHIPS)
def test_every_chip_can_be_compiled_for(soc):
    x = abstract(Mesh(devices_of(f"{soc}:2x2"), "x"), "x")
    estimate = jax_npu.estimate(jax.jit(lambda x: -x).lower(x).compile())
    assert soc in repr(estimate) and estimate.peak_bytes == 2 * 64 * 128 * 4


def test_one_server_is_like_the_devices_that_are_here():
    described, real = gram(devices_of("Ascend910B4:1x8")), gram(jax.devices("npu"))
    assert described.as_text().count("\n") == real.as_text().count("\n")
    assert "all-reduce" in described.as_text()
    assert jax_npu.estimate(described).seconds == jax_npu.estimate(real).seconds
    sizes = [x.memory_analysis().temp_size_in_bytes for x in (described, real)]
    assert sizes[0] == pytest.approx(sizes[1], abs=1024)


def test_a_program_for_a_topology_loads_on_devices_like_it():
    devices = jax.devices("npu")
    stored = serialize_executable.serialize(gram(devices_of("Ascend910B4:1x8")))
    loaded = serialize_executable.deserialize_and_load(*stored, "npu", devices)
    x = np.random.default_rng(0).integers(-4, 4, (256, 128)).astype("float32")
    np.testing.assert_array_equal(loaded(x), x.T @ x)


@pytest.mark.parametrize(
    "make_mesh",
    [
        lambda devices: jax.make_mesh((4, 8), ("across", "within"), devices=devices),
        lambda devices: Mesh(mesh_utils.create_device_mesh((4, 8), devices), ("across", "within")),
    ],
)
def test_the_last_axis_of_a_mesh_stays_within_a_server(make_mesh):
    mesh = make_mesh(devices_of("Ascend910B2:4x8"))

    def gathering(axis):
        gather = jax.jit(lambda x: x, out_shardings=NamedSharding(mesh, P()))
        return jax_npu.estimate(gather.lower(abstract(mesh, axis, shape=(2**26,))).compile())

    assert gathering("across").seconds > 4 * gathering("within").seconds


def test_more_devices_than_xla_gives_a_cpu_client():
    compiled = gram(devices_of("Ascend910B2:512x8"), shape=(2**16, 128))
    assert compiled.memory_analysis().argument_size_in_bytes == 16 * 128 * 4


def test_putting_pieces_in_order_takes_no_table_for_each_device():
    shuffled = np.random.default_rng(0).permutation(devices_of("Ascend910B2:128x8"))
    mesh = Mesh(shuffled.reshape(2, 512), ("y", "x"))
    gather = jax.shard_map(
        lambda x: lax.all_gather(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P("x")
    )
    compiled = jax.jit(gather).lower(abstract(mesh, "x", shape=(512, 8))).compile()
    assert compiled.memory_analysis().generated_code_size_in_bytes < 64 * 1024


def test_host_memory_donation_and_callbacks():
    mesh = Mesh(devices_of("Ascend910B2:2x4"), "x")

    def step(x, offloaded):
        jax.debug.print("{}", x[0, 0])
        return x + jax.device_put(offloaded, jax.memory.Space.Device)

    arguments = abstract(mesh, "x"), abstract(mesh, "x", memory_kind="pinned_host")
    memory = jax.jit(step, donate_argnums=0).lower(*arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes == memory.host_argument_size_in_bytes == 32 * 128 * 4


def test_running_is_an_error_that_says_why():
    devices, x = devices_of("Ascend910B2:2x8"), np.ones((256, 128), "float32")
    jitted = jax.jit(lambda x: -x, in_shardings=NamedSharding(Mesh(devices, "x"), P("x")))
    for function in gram(devices), jitted:
        with pytest.raises(RuntimeError, match="cannot run: its devices come from get_topology"):
            function(x)
    with pytest.raises(jax.errors.JaxRuntimeError, match="compile-only"):
        jax.device_put(x, devices[0])


def test_no_device_is_opened_and_the_persistent_cache_is_left_alone(tmp_path):
    code = """
import jax, jax_npu
from jax.experimental import topologies
from jax_npu import _runtime
devices = topologies.get_topology_desc("Ascend910B2:2x8", platform="npu").devices
sharding = jax.NamedSharding(jax.sharding.Mesh(devices, "x"), jax.P("x"))
x = jax.ShapeDtypeStruct((64, 64), "float32", sharding=sharding)
assert jax_npu.estimate(jax.jit(lambda x: x.T @ x).lower(x).compile()).seconds > 0
assert _runtime.start.cache_info().misses == 0
"""
    run_python(
        code,
        JAX_PLATFORMS="cpu",
        JAX_NPU_SOC="Ascend910_9382",  # The simulator would refuse it.
        JAX_COMPILATION_CACHE_DIR=str(tmp_path),
        JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
    )
    assert not list(tmp_path.iterdir())


def check_simulated_servers():
    """Both models, and a topology, give one time for each algorithm. It needs 24 devices."""
    from ascend_simulator.profile import profile

    def ragged(x):
        sizes = np.full(ranks := lax.axis_size("x"), len(x) // ranks, np.int32)
        starts = np.cumsum(sizes, dtype=np.int32) - sizes
        places = sizes * lax.axis_index("x")
        return lax.ragged_all_to_all(x, x, starts, sizes, places, sizes, axis_name="x")

    def ring(x):
        ranks = lax.axis_size("x")
        return lax.ppermute(x, "x", [(i, (i + ranks // 2) % ranks) for i in range(ranks)])

    # Each with the float32 elements of one rank's piece, on both sides of HCCL's limits.
    cases = [
        (lambda x: lax.psum(x, "x"), [16, 2**14, 2**18]),
        (lambda x: lax.all_gather(x[0], "x"), [16, 2**13]),
        (lambda x: lax.psum_scatter(x, "x", tiled=True), [16, 2**16]),
        (lambda x: lax.all_to_all(x, "x", 0, 0), [2**12]),
        (ring, [2**12]),
        (ragged, [2**12]),
    ]

    def compiled(function, devices, ids, piece):
        mesh = Mesh([devices[i] for i in ids], "x")
        mapped = jax.shard_map(function, mesh=mesh, in_specs=P("x"), out_specs=P("x"))
        x = abstract(mesh, "x", shape=(len(ids) ** 2, piece))
        return jax.jit(mapped).lower(x).compile(), x

    real, described = jax.devices("npu"), devices_of("Ascend910B4:3x8")
    for ids in [8, 9, 10, 11], [0, 1, 8, 9, 16, 17], [0, 8, 16], [0, 1, 8, 16]:
        for function, pieces in cases:
            for piece in pieces:
                step, x = compiled(function, real, ids, piece)
                seconds = jax_npu.estimate(step).device_seconds
                planned = jax_npu.estimate(compiled(function, described, ids, piece)[0])
                assert planned.seconds == jax_npu.estimate(step).seconds
                x = jax.device_put(np.ones(x.shape, x.dtype), x.sharding)
                with profile() as report:
                    step(x).block_until_ready()
                simulated = report.total.modelled_seconds / len(ids)
                # The estimate cannot know that ragged runs arrive in place, and need no copy.
                error = 0.2 if function is ragged else 0.02
                assert seconds == pytest.approx(simulated, rel=error), (
                    ids,
                    piece,
                    seconds,
                    simulated,
                )


def test_simulated_devices_beyond_eight_sit_in_servers():
    code = f"import runpy; runpy.run_path({__file__!r})['check_simulated_servers']()"
    run_python(code, JAX_NPU_DEVICE_COUNT="24", ASCEND_SIMULATOR_CHECK="0")
