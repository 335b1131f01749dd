"""The profile's rows for copies and memsets, against times worked out by hand for a 910B4."""

import pytest
from cann_abi import DEVICE_TO_DEVICE, Cann, private_library

from ascend_simulator import control
from ascend_simulator.profile import profile

MEBIBYTE = 2**20
READ_RATE, WRITE_RATE, HOST_RATE = 0.88 * 0.8e12, 0.66 * 0.8e12, 27.2e9
LAUNCH, GAP, L2_CYCLE = 3e-6, 1e-6, 1 / (20 * 1.5e9)


@pytest.fixture
def cann(monkeypatch):
    monkeypatch.setattr(control, "library", private_library)
    return Cann(checking=False)


def time_copies(cann, *copies):
    """Each copy is from one offset to another, and has a size, all in MiB of one allocation."""
    memory = cann.malloc(MEBIBYTE * max(max(a, b) + size for a, b, size in copies))
    with profile() as report:
        for source, destination, size in ([MEBIBYTE * x for x in copy] for copy in copies):
            places = memory + destination, size, memory + source, size
            cann.aclrtMemcpyAsync(*places, DEVICE_TO_DEVICE, cann.stream)
        cann.synchronize()
    cann.aclrtFree(memory)
    moved = MEBIBYTE * sum(size for *_, size in copies)
    assert (report.total.bytes_read, report.total.bytes_written) == (moved, moved)
    return report.total.modelled_seconds


def cold(mebibytes):
    return mebibytes * MEBIBYTE * (1 / READ_RATE + 1 / WRITE_RATE)


def test_each_profile_starts_with_nothing_in_l2(cann):
    for _ in range(2):
        assert time_copies(cann, (0, 1, 1)) == pytest.approx(LAUNCH + cold(1))


@pytest.mark.parametrize(
    ("source", "second"),
    [
        (2, 2 * MEBIBYTE * (1 / 110 + 1 / 86) * L2_CYCLE),
        (0, 2 * MEBIBYTE * (1 / 110 + 1 / 86) * L2_CYCLE),
        (3, cold(1)),
        (4, cold(2)),
    ],
)
def test_a_copy_finds_in_l2_what_the_last_one_touched(cann, source, second):
    seconds = time_copies(cann, (0, 2, 2), (source, 8, 2))
    assert seconds == pytest.approx(2 * LAUNCH + GAP + cold(2) + second)


def test_other_traffic_pushes_an_array_out_of_l2(cann):
    seconds = time_copies(cann, (0, 1, 1), (3, 51, 48), (1, 2, 1))
    assert seconds == pytest.approx(3 * LAUNCH + 2 * GAP + cold(50))


def test_a_memset_crosses_the_host_link(cann):
    address = cann.malloc(MEBIBYTE)
    with profile() as report:
        cann.aclrtMemsetAsync(address, MEBIBYTE, 0, MEBIBYTE, cann.stream)
        cann.synchronize()
    assert report["memset"].bytes_written == MEBIBYTE
    assert report["memset"].modelled_seconds == pytest.approx(10e-6 + MEBIBYTE / HOST_RATE)
