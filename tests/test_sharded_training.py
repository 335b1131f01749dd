"""Training on four devices, in one process and in two, against one CPU device."""

import functools
import json
import socket
from pathlib import Path

import jax
import numpy as np
import pytest
from scripts import finish, start_script
from sharded_models import SHARDINGS, train

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


@functools.cache
def trained(name, platform, count, sharding="data-parallel"):
    return train(name, jax.devices(platform)[:count], sharding)


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("name", ["resnet", "gpt"])
def test_matches_one_device(name, sharding):
    actual, expected = trained(name, "npu", 4, sharding), trained(name, "cpu", 1)
    jax.tree.map(assert_close, actual[:2], expected[:2])


def test_gradients_share_their_all_reduces():
    *_, compiled = trained("gpt", "npu", 4, "data-parallel")
    assert compiled.as_text().count("all-reduce(") == 1


def test_two_processes_train_as_one():
    source = """
        address, process, tests = sys.argv[1:]
        jax.distributed.initialize(address, 2, int(process), coordinator_bind_address=address)
        sys.path.append(tests)
        from sharded_models import train

        assert (jax.local_device_count(), jax.device_count()) == (2, 4)
        print(train("gpt", jax.devices(), "fully-sharded")[0])
    """
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    processes = [
        start_script(source, address, i, Path(__file__).parent, JAX_NPU_DEVICE_COUNT=2)
        for i in range(2)
    ]
    expected, *_ = trained("gpt", "npu", 4, "fully-sharded")
    for output in [finish(process) for process in processes]:
        assert json.loads(output.splitlines()[-1]) == expected
