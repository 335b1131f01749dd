"""The walk of a kernel's IR, against the simulator's own account and against counting by hand."""

import jax
import pytest

import jax_npu
from ascend_simulator.profile import profile
from stablehlo_lowering.cost.walk import code_timing
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles import KernelBuilder
from tests.kernel_kinds import KINDS

TARGET = Target.of("Ascend910B2", 48)


@pytest.mark.parametrize("kind", KINDS)
def test_the_simulator_agrees_with_the_walk(kind):
    function, *arguments = KINDS[kind]
    placed = jax.block_until_ready(jax.device_put(arguments, jax.devices("npu")[0]))
    program = jax.jit(function).lower(*placed).compile()
    assert f"launch {kind}_" in program.as_text()
    with profile() as report:
        jax.block_until_ready(program(*placed))
    estimate, counted = jax_npu.estimate(program), report.total
    assert estimate.device_seconds == pytest.approx(counted.modelled_seconds, rel=0.2)
    assert estimate.bytes == pytest.approx(counted.bytes_read + counted.bytes_written, rel=0.1)


def bytes_moved(build):
    k = KernelBuilder(TARGET)
    x, out = k.buffer("x", "f32"), k.buffer("out", "f32")
    build(k, x, lambda count: out.store(x.load(0, (64,), extent=[count]), 0, extent=[count]))
    return code_timing(k.finish("example"), TARGET).bytes


@pytest.mark.parametrize("length", [1, 65, 5000, 100_000_001])
def test_a_ragged_last_tile_counts_for_what_it_moves(length):
    def build(k, _, copy):
        k.spread(-(-length // 64), lambda task: copy((k.size(length) - task * 64).minimum(64)))

    assert bytes_moved(build) == pytest.approx(8 * length, rel=1e-3)


@pytest.mark.parametrize("rows", [7, 300, 20_000])
def test_loops_and_conditions_follow_the_counters_around_them(rows):
    def build(k, _, copy):
        def visit(column):
            with k.when((column % 3).eq(0)):
                copy(64)

        k.deal(rows, lambda row: k.loop(0, row + 1, visit))

    copies = sum(row // 3 + 1 for row in range(rows))
    assert bytes_moved(build) == pytest.approx(512 * copies, rel=0.05)


@pytest.mark.parametrize(("hint", "trips"), [(None, 1), (0, 0), (2.5, 2.5), (1000, 1000)])
def test_a_bound_that_data_decides_takes_its_hint(hint, trips):
    def build(k, x, copy):
        k.loop(0, x.read(0).to("i32").likely(hint), lambda _: copy(64))

    assert bytes_moved(build) == 4 + 512 * trips


def test_a_hint_does_not_override_what_is_known():
    assert (
        bytes_moved(lambda k, _, copy: k.loop(0, k.size(3).likely(9), lambda _: copy(64))) == 1536
    )
