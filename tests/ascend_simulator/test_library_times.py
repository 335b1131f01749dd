"""Modelled times of library calls, beside the vendor's measurements of a 910B2.

The microseconds are from hicann/cann-bench at d59d44c, and the README of hw-native-sys/pto-isa.
"""

import numpy as np
import pytest
from cann_abi import CHANNELS_FIRST, Cann, private_library
from fused_operators import TRIANGLE, Attention, grouped_matmul

from ascend_simulator import control
from ascend_simulator.profile import profile


@pytest.fixture
def count(monkeypatch):
    monkeypatch.setattr(control, "library", private_library)

    def run(call, *arguments, **options):
        with profile() as report:
            call(Cann(checking=False, soc="Ascend910B2"), *arguments, **options)
        (counters,) = (row for name, row in report.items() if name.startswith("aclnn"))
        return counters

    return run


def zeros(*shape):
    return np.zeros(shape, np.float16)


def matmul(cann, m, k, n):
    cann.run("aclnnMatmul", *map(cann.tensor, (zeros(m, k), zeros(k, n), zeros(m, n))), 0)


def grouped(cann, groups, m, k, n):
    grouped_matmul(cann, zeros(m, k), zeros(groups, k, n), np.full(groups, m // groups), (m, n))


def attention(cann, batch, heads, length, size=128, **options):
    Attention(*[zeros(batch, heads, length, size)] * 3, **options).forward(cann)


def depthwise(cann, batch, channels, side):
    shapes = (batch, channels, side, side), (channels, 1, 3, 3), (batch, channels, *[side // 2] * 2)
    x, w, y = (cann.tensor(zeros(*shape), CHANNELS_FIRST[4]) for shape in shapes)
    window = map(cann.ints, ([2, 2], [1, 1], [1, 1]))
    cann.run("aclnnConvolution", x, w, None, *window, False, None, channels, y, 0)


@pytest.mark.parametrize(
    ("call", "sizes", "microseconds"),
    [
        (matmul, (1024, 1024, 1024), 15.65),
        (matmul, (1, 4096, 4096), 29.93),
        (matmul, (128, 4096, 4096), 34.55),
        (grouped, (8, 2048, 1024, 2048), 56.76),
        (attention, (1, 1, 1024), 58.5),
        (attention, (1, 1, 4096), 118.3),
        (attention, (8, 16, 256), 64.72),
        (depthwise, (8, 512, 64), 158.85),
    ],
)
def test_the_model_is_near_the_measurement(count, call, sizes, microseconds):
    assert 0.85 <= 1e6 * count(call, *sizes).modelled_seconds / microseconds <= 1.5


def test_hidden_conversions_count_as_traffic(count):
    x, w, y = (2 * size for size in (32 * 8 * 8, 32 * 3 * 3, 32 * 4 * 4))
    counters = count(depthwise, 1, 32, 8)
    assert (counters.bytes_read, counters.bytes_written) == (2 * (x + w) + y, x + w + 2 * y)


def test_tiles_above_the_diagonal_cost_nothing(count):
    start = 45e-6
    full = count(attention, 1, 3, 2048, 16).modelled_seconds
    causal = count(attention, 1, 3, 2048, 16, mask=TRIANGLE, mode=2).modelled_seconds
    # Of four tiles of 512 keys, a block visits 2.5, and the one on the diagonal costs half more.
    assert (causal - start) / (full - start) == pytest.approx(3 / 4)


def product(cann, m, k, n, transposed=False, result=np.float16):
    weights = zeros(n, k).T if transposed else zeros(k, n)
    cann.run("aclnnMatmul", *map(cann.tensor, (zeros(m, k), weights, np.zeros((m, n), result))), 0)


@pytest.mark.parametrize(
    ("sizes", "options", "copied"),
    [
        ((2, 16, 65_408), {}, ""),
        ((2, 16, 65_536), {}, "mk kn"),
        ((2, 16, 65_552), {}, "mk kn mn"),
        ((2, 16, 65_536), {"transposed": True}, ""),
        ((2, 16, 65_536), {"result": np.float32}, "kn"),
        ((2, 65_536, 16), {}, "mk"),
        ((2, 16, 1000), {}, "kn"),
        ((4096, 20, 256), {}, "mk kn"),
        ((256, 256, 1), {}, ""),
    ],
)
def test_operands_with_long_or_uneven_rows_are_copied(count, sizes, options, copied):
    extent = dict(zip("mkn", sizes, strict=True))
    result = extent["m"] * extent["n"] * np.dtype(options.get("result", np.float16)).itemsize
    copies = sum(2 * extent[rows] * extent[columns] for rows, columns in copied.split())
    assert count(product, *sizes, **options).bytes_written == result + copies


@pytest.mark.parametrize(("length", "slowdown"), [(768, 24), (1024, 1)])
def test_a_deterministic_gradient_of_short_sequences_uses_a_core_for_each_key_head(
    monkeypatch, length, slowdown
):
    monkeypatch.setattr(control, "library", private_library)
    cann, keys = Cann(checking=False, soc="Ascend910B2"), zeros(1, 2, length, 16)
    case, seconds = Attention(zeros(1, 12, length, 16), keys, keys), []
    results = case.forward(cann)
    for is_deterministic in 1, 0:
        cann.aclrtCtxSetSysParamOpt(0, is_deterministic)
        with profile() as report:
            case.backward(cann, case.query, *results)
        seconds.append(report.total.modelled_seconds - 45e-6)
    assert seconds[0] / seconds[1] == pytest.approx(slowdown)  # 48 vector cores for two heads.
