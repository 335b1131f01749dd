"""Jobs whose processes stand for hosts: the order of ranks, and hosts that are late."""

import json
import socket

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.scripts import finish, run_script, start_script

JOINING = """
import json, re, time
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
if len(sys.argv) > 1:
    address, process = sys.argv[1], int(sys.argv[2])
    jax.distributed.initialize(address, 2, process, coordinator_bind_address=address)
BOTH = ("a", "b")

def mapped(function, order, *arrays):
    '''Each device gets a row of each array. Gives the compiled program, and its arguments.'''
    mesh = Mesh(np.array(jax.devices())[order].reshape(2, -1), BOTH)
    rows = NamedSharding(mesh, P(BOTH))
    arrays = [jax.make_array_from_callback(x.shape, rows, x.__getitem__) for x in arrays]
    local = lambda *xs: jax.tree.map(lambda y: y[None], function(*(x[0] for x in xs)))
    whole = jax.shard_map(local, mesh=mesh, in_specs=P(BOTH), out_specs=P(BOTH), check_vma=False)
    return jax.jit(whole).lower(*arrays).compile(), arrays

def local_rows(x):
    return {y.index[0].start: np.asarray(y.data)[0].tolist() for y in x.addressable_shards}

report = {}

def run(name, function, order, *arrays):
    compiled, arrays = mapped(function, order, *arrays)
    report[name] = jax.tree.map(local_rows, compiled(*arrays))
    return compiled
"""

COLLECTIVES = """
X = np.arange(4 * 4 * 3, dtype=np.int32).reshape(4, 4, 3) ** 2
ORDERS = {"transposed": [0, 2, 1, 3], "rotated": [3, 0, 2, 1], "crossed": [0, 2, 3, 1]}

def collectives(axes, x):
    size = lax.axis_size(axes)
    return {
        "sum": lax.psum(x, axes),
        "gather": lax.all_gather(x, axes, axis=1, tiled=True),
        "scatter": lax.psum_scatter(x, axes, tiled=True),
        "exchange": lax.all_to_all(x, axes, 0, 1, tiled=True),
        "permute": lax.ppermute(x, axes, [(i, i + 1) for i in range(size - 1)]),
    }

for name, order in ORDERS.items():
    # The two groups of the last have their hosts in opposite orders.
    axes = "b" if name == "crossed" else BOTH
    run(name, lambda x: collectives(axes, x), order, X)
"""

ON_THE_NPU_ONLY = """
run("broadcast", lambda x: {"": lax.pbroadcast(x, BOTH, 2)}, ORDERS["rotated"], X)

def ragged(x):
    '''Sends each peer its row, twice, to places with gaps between them.'''
    sizes, peers, own = jnp.ones(8, jnp.int32), jnp.arange(8) // 2, lax.axis_index(BOTH)
    places, output = 4 * own + 2 * (jnp.arange(8) % 2) + 1, jnp.full((16, 3), -1)
    return {"": lax.ragged_all_to_all(x, output, peers, sizes, places, sizes, axis_name=BOTH)}

run("ragged", ragged, ORDERS["rotated"], X)

gather = lambda x: lax.all_gather(x, BOTH)
steps = {
    name: re.findall(r"groups=(.*]])|launch", mapped(gather, order, X)[0].as_text())
    for name, order in {"sorted": [0, 1, 2, 3], **ORDERS}.items()
}

# Process 1 has no part in this program.
first_host = NamedSharding(Mesh(jax.devices()[:2], "d"), P("d"))
some = jax.make_array_from_callback((2,), first_host, np.float32([1, 2]).__getitem__, np.float32)
left_out = [np.asarray(x.data).tolist() for x in jax.jit(jnp.negative)(some).addressable_shards]
print(json.dumps([report, steps, left_out]))
"""

X = np.arange(4 * 4 * 3).reshape(4, 4, 3) ** 2


def two_processes(source, **variables):
    """The last line that each prints, as JSON."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    job = [start_script(JOINING + source, address, n, **variables) for n in range(2)]
    try:
        return [json.loads(finish(process).splitlines()[-1]) for process in job]
    finally:
        job[1].kill()


@pytest.fixture(scope="module")
def outputs():
    return two_processes(COLLECTIVES + ON_THE_NPU_ONLY, JAX_NPU_DEVICE_COUNT=2)


def whole(outputs, name, collective=""):
    rows = {row: x for report, *_ in outputs for row, x in report[name][collective].items()}
    return [rows[str(row)] for row in range(4)]


def test_pieces_keep_jaxs_order_where_a_mesh_alternates_between_hosts(outputs):
    source = JOINING + COLLECTIVES + "print(json.dumps(report))"
    on_cpu = json.loads(run_script(source, JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES=4))
    for name, results in on_cpu.items():
        for collective in results:
            expected = whole([[on_cpu]], name, collective)
            assert whole(outputs, name, collective) == expected, (name, collective)
    assert_array_equal(whole(outputs, "broadcast"), [X[2]] * 4)


def test_ranks_are_sorted_by_host_at_no_cost_where_they_are_already(outputs):
    steps = outputs[0][1]
    assert steps["sorted"] == ["[[0, 1, 2, 3]]"]
    assert steps["transposed"] == ["[[0, 2, 1, 3]]", ""]


def test_a_ragged_all_to_all_across_hosts_spares_other_rows(outputs):
    expected = np.full((4, 16, 3), -1)
    expected[:, 1::2] = X.swapaxes(0, 1).repeat(2, axis=1)
    assert_array_equal(whole(outputs, "ragged"), expected)


def test_a_process_may_have_no_part_in_a_program(outputs):
    assert [left_out for *_, left_out in outputs] == [[[-1], [-2]], []]


LATE = """
X, total = np.float32([[1], [2]]), lambda x: lax.psum(x, BOTH)
programs = [mapped(lambda x: total(x), [0, 1], X) for _ in range(2)]
# Each in turn is later than HCCL allows: first for connecting, and then for a call.
for late, function in enumerate([total, lambda x: lax.pmax(x, BOTH)]):
    compiled, arrays = mapped(function, [0, 1], X)
    time.sleep(4 * (process != late))
    report[late] = local_rows(compiled(*arrays))

# For only one of them is the last program new, so it must not wait for the other's first run.
for compiled, arrays in programs[0], programs[process]:
    report[2] = local_rows(compiled(*arrays))

try:
    run("mismatch", lambda x: total(jnp.tile(x, 2 + process)), [0, 1], X)
except jax.errors.JaxRuntimeError as error:
    report["mismatch"] = str(error)
print(json.dumps(report))
"""


def test_hosts_wait_for_a_late_one_and_notice_different_programs():
    reports = two_processes(LATE, HCCL_CONNECT_TIMEOUT=3, HCCL_EXEC_TIMEOUT=3)
    for process, report in enumerate(reports):
        assert [report[run][str(process)] for run in "012"] == [[3], [2], [3]]
        assert "collectives of process 1 differ from those of process 0" in report["mismatch"]
