"""The profile's counts, and modelled times worked out by hand from the published rates."""

import numpy as np
import pytest
from cann_abi import private_library
from final_ir_writer import KernelWriter
from kernel_launcher import launch

from ascend_simulator import control
from ascend_simulator.profile import profile

LENGTH = 8192
CLOCK, READ_RATE, WRITE_RATE = 1.5e9, 0.88 * 0.8e12, 0.66 * 0.8e12  # The default chip is a 910B4.
LATENCY, BURST_BYTES = 120e-9, 192
LOAD, STORE = (LATENCY + (4 * LENGTH + BURST_BYTES) / (rate * 2**30) for rate in (101, 188))
EXP_CYCLES = 32 + LENGTH // 64 * 2


@pytest.fixture(autouse=True)
def profile_the_launchers_library(monkeypatch):
    monkeypatch.setattr(control, "library", private_library)


def start(blocks):
    return 1.5e-6 * (1 + blocks / 40)


def measure(*, ordered, blocks=1, launches=1):
    kernel = KernelWriter("*f32", "*f32")
    x, y = (kernel.window(buffer, [LENGTH]) for buffer in kernel.arguments)
    tiles = [kernel.tile(0 if ordered else 4 * LENGTH * i, "f32", [LENGTH]) for i in range(3)]
    kernel.load(x, tiles[0], "f32")
    if ordered:
        kernel.order("MTE2", "V")
    kernel.call("vexp_1d_float", tiles[1], tiles[1])
    if ordered:
        kernel.order("V", "MTE3")
    kernel.store(tiles[2], y, "f32", atomic=1)  # Every block stores to the same place.
    with profile() as report:
        for _ in range(launches):
            launch(kernel.binary(), *np.zeros((2, LENGTH), np.float32), blocks=blocks)
    return report


def test_counts_add_up_over_blocks_and_launches():
    report = measure(ordered=True, blocks=5, launches=2)
    counts = report["example"]
    assert (counts.launches, counts.blocks, counts.vector_calls) == (2, 10, 10)
    assert counts.bytes_read == counts.bytes_written == 10 * 4 * LENGTH
    assert counts.vector_cycles == 10 * EXP_CYCLES
    assert report.total == counts
    assert str(report).splitlines()[1].split()[:4] == ["example", "2", "0.66", "2,880"]


@pytest.mark.parametrize(
    ("ordered", "blocks", "expected"),
    [
        (True, 1, LOAD + EXP_CYCLES / CLOCK + STORE),
        (True, 4, LOAD + EXP_CYCLES / CLOCK + STORE),  # Cores work side by side,
        (False, 1, LOAD),  # and so do pipes,
        (False, 40, 40 * 4 * LENGTH * (1 / 110 + 1 / 86) / (20 * CLOCK)),  # until L2 is the limit.
    ],
)
def test_modelled_time(ordered, blocks, expected):
    modelled = measure(ordered=ordered, blocks=blocks).total.modelled_seconds
    assert modelled - start(blocks) == pytest.approx(expected, rel=0.02)


def time_loads(rows, length, pitch, blocks):
    """Each block loads rows of its own."""
    kernel = KernelWriter("*f32")
    block = kernel.op(
        "arith.index_cast", kernel.op("hivm.hir.get_block_idx", result="i64"), result="index"
    )
    offset = kernel.op("arith.muli", block, kernel.constant(rows * pitch), result="index")
    x = kernel.window(kernel.arguments[0], [rows, length], [pitch, 1], offset)
    kernel.load(x, kernel.tile(0, "f32", [rows, length]), "f32", rank=2)
    with profile() as report:
        launch(kernel.binary(), np.zeros(blocks * rows * pitch, np.float32), blocks=blocks)
    return report.total.modelled_seconds - start(blocks)


@pytest.mark.parametrize(("pitch", "bursts"), [(8, 1), (16, 512)])
def test_memory_pays_for_each_burst_and_adjacent_rows_are_one(pitch, bursts):
    expected = 40 * (512 * 32 / READ_RATE + bursts * BURST_BYTES / WRITE_RATE)
    assert time_loads(512, 8, pitch, blocks=40) == pytest.approx(expected)


@pytest.mark.parametrize(("stride", "misses"), [(1, 1), (16, 8)])
def test_a_scalar_read_of_another_line_stalls(stride, misses):
    kernel = KernelWriter("*f32", "*f32")
    x, y = (kernel.window(buffer, [128]) for buffer in kernel.arguments)
    for i in range(8):
        value = kernel.op("memref.load", x, kernel.constant(i * stride), result="f32")
        kernel.op("memref.store", value, y, kernel.constant(i))
    with profile() as report:
        launch(kernel.binary(), np.zeros(128, np.float32), np.zeros(128, np.float32))
    stalls = report.total.modelled_seconds - start(1) - report.total.scalar_operations / CLOCK
    assert stalls == pytest.approx((misses + 1) * LATENCY)


def test_profiles_do_not_nest():
    with profile() as report, pytest.raises(RuntimeError, match="already"), profile():
        pass
    assert report.total.launches == 0
