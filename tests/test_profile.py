"""What `ascend_simulator.profile` reports of whole programs."""

import jax
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ascend_simulator.profile import profile


def count(function, x):
    compiled = jax.jit(function).lower(x).compile()
    with profile() as report:
        compiled(x).block_until_ready()
    return report


def test_rows_are_named_by_scope_and_source_line():
    x = jax.device_put(np.ones(64, np.float32), jax.devices("npu")[0])
    (name,) = count(jax.named_scope("doubling")(lambda x: x + x), x)
    assert "doubling" in name and "test_profile.py" in name


def test_an_all_reduce_sends_two_shares_over_each_link():
    devices, elements = 4, 2**17
    mesh = Mesh(jax.devices("npu")[:devices], ("x",))
    x = jax.device_put(np.ones(devices * elements, np.float32), NamedSharding(mesh, P("x")))
    add_up = jax.shard_map(lambda x: lax.psum(x, "x"), mesh=mesh, in_specs=P("x"), out_specs=P())
    slowest = max(count(add_up, x).values(), key=lambda row: row.modelled_seconds)
    start = 32e-6 + 2 * 4 * elements / (2 / 3 * 0.8e12)
    each = start + 2 * (3 * 4.5e-6 + (4 * elements / devices) / (18.3 * 2**30))
    assert (slowest.launches, slowest.modelled_seconds) == (devices, pytest.approx(devices * each))
