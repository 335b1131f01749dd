"""`lax.ragged_all_to_all`, against its definition. XLA:CPU does not have it."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from numpy.testing import assert_array_equal

DEVICES, ROWS = 4, 24


def exchange(ranks):
    """Within each row of a mesh whose rows have `ranks` devices. Arrays are stacked by device."""
    mesh = Mesh(np.reshape(jax.devices("npu")[:DEVICES][::-1], (-1, ranks)), ("group", "rank"))
    each = P(("group", "rank"))

    def local(*arrays):
        return lax.ragged_all_to_all(*(x[0] for x in arrays), axis_name="rank")[None]

    return jax.jit(jax.shard_map(local, mesh=mesh, in_specs=each, out_specs=each, check_vma=False))


def routing(ranks, slices, gap=1):
    """Random runs, some of them empty, with a gap after each."""
    sizes = np.random.default_rng(ranks).integers(0, 3, (DEVICES // ranks, ranks, ranks, slices))
    received = sizes.swapaxes(1, 2)

    def starts(runs):
        spaced = (runs + gap).reshape(DEVICES, -1)
        return (spaced.cumsum(1) - spaced).reshape(runs.shape)

    tables = starts(sizes), sizes, starts(received).swapaxes(1, 2), received
    return [table.reshape(DEVICES, -1).astype(np.int32) for table in tables]


def moves(ranks, slices, tables):
    """Pairs of indices: into the stacked operands, and into the stacked outputs."""
    offsets, sizes, destinations, _ = tables
    for device, entry in itertools.product(range(DEVICES), range(ranks * slices)):
        peer = device // ranks * ranks + entry // slices
        for row in range(sizes[device, entry]):
            yield (device, offsets[device, entry] + row), (peer, destinations[device, entry] + row)


@pytest.mark.parametrize("gap", [0, 1])
@pytest.mark.parametrize(
    "ranks, slices, dtype, width",
    [(4, 2, "float32", 3), (4, 2, "float32", 16), (2, 1, "int8", 3), (1, 3, "bool", 3)],
)
def test_rows_land_where_their_senders_say(ranks, slices, dtype, width, gap):
    shape = (2, DEVICES, ROWS, width)
    operand, output = np.random.default_rng(0).integers(0, 3, shape).astype(dtype)
    tables, expected = routing(ranks, slices, gap), output.copy()
    for source, destination in moves(ranks, slices, tables):
        expected[destination] = operand[source]
    assert_array_equal(exchange(ranks)(operand, output, *tables), expected)


def test_the_gradient_goes_back_the_same_way():
    weights = np.arange(DEVICES * ROWS * 3, dtype=np.float32).reshape(DEVICES, ROWS, 3)
    tables, expected = routing(4, 2), np.zeros_like(weights)
    for source, destination in moves(4, 2, tables):
        expected[source] = weights[destination]
    total = lambda x: jnp.vdot(exchange(4)(x, 0 * weights, *tables), weights)  # noqa: E731
    with jax.default_device(jax.devices("npu")[0]):
        assert_array_equal(jax.jit(jax.grad(total))(weights), expected)


def test_rows_past_the_end_fail_the_run_on_every_device():
    x, tables = np.zeros((DEVICES, ROWS, 3), np.float32), routing(4, 2)
    tables[0][2], tables[1][2] = ROWS, 1
    for shard in exchange(4)(x, x, *tables).addressable_shards:
        with pytest.raises(jax.errors.JaxRuntimeError, match="1 rows from row 24 of an operand"):
            np.asarray(shard.data)


def test_more_rows_than_the_output_holds_are_an_error():
    x, firsts = np.zeros((DEVICES, ROWS, 3), np.float32), np.zeros((DEVICES, 4), np.int32)
    with pytest.raises(jax.errors.JaxRuntimeError, match="96 rows, which is more than its output"):
        exchange(4)(x, x, firsts, firsts + ROWS, firsts, firsts + ROWS).block_until_ready()
