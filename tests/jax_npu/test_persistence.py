"""What outlives a process: compiled programs and checkpoints."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from jax.experimental import serialize_executable

from tests.scripts import run_script


def test_a_second_process_takes_programs_from_the_persistent_cache(tmp_path):
    source = """
        import stablehlo_lowering
        from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
        if sys.argv[1] == "warm":
            del stablehlo_lowering.compile_module
        x = np.arange(8, dtype=np.float32)
        print(jax.jit(lambda x: jax.pure_callback(lambda x: x, x, 2 * x))(x))
        sharded = jax.device_put(x, NamedSharding(Mesh(jax.devices()[::-1], "d"), P("d")))
        centred = jax.jit(lambda x: x - x.sum(), donate_argnums=0)(sharded)
        print(centred, centred.sharding.spec, sharded.is_deleted())
        """
    variables = {
        "JAX_COMPILATION_CACHE_DIR": tmp_path,
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "JAX_RAISE_PERSISTENT_CACHE_ERRORS": "true",
        "JAX_NPU_DEVICE_COUNT": 2,
    }
    cold, warm = (run_script(source, state, **variables) for state in ("cold", "warm"))
    assert cold == warm and "14.]" in warm and "[-28." in warm


def test_an_executable_can_be_serialised_and_a_damaged_one_is_refused():
    device = jax.devices("npu")[1]
    x = jax.device_put(np.float32([1, 2]), device)
    compiled = jax.jit(lambda x: 2 * x).lower(x).compile()
    data, *trees = serialize_executable.serialize(compiled)

    def load(data):
        return serialize_executable.deserialize_and_load(data, *trees, device.client, [device])

    assert load(data)(x).tolist() == [2, 4]
    with pytest.raises(jax.errors.JaxRuntimeError, match="damaged"):
        load(data.replace(b"arena_size", b"arena_sise"))


def test_training_continues_bit_for_bit_from_an_orbax_checkpoint(tmp_path):
    optimizer, random = optax.adam(0.1), np.random.default_rng(0)
    x, y, w = (random.normal(size=(8, 8)).astype(np.float32) for _ in range(3))

    @jax.jit
    def step(w, moments):
        loss, slope = jax.value_and_grad(lambda w: jnp.mean((x @ w - y) ** 2))(w)
        update, moments = optimizer.update(slope, moments)
        return (w + update, moments), loss

    def train(state):
        losses = []
        for _ in range(3):
            state, loss = step(*state)
            losses.append(float(loss))
        return state, losses

    device = jax.devices("npu")[0]
    halfway, _ = train(jax.device_put((w, optimizer.init(w)), device))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "halfway", halfway)
        checkpointer.wait_until_finished()
        template = jax.tree.map(ocp.utils.to_shape_dtype_struct, halfway)
        restored = checkpointer.restore(tmp_path / "halfway", template)
    assert restored[0].device == device
    assert train(restored)[1] == train(halfway)[1]
