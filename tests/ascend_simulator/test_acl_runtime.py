"""The simulated runtime: devices, memory, streams and events."""

from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_float, c_void_p

import numpy as np
import pytest
from cann_abi import DEVICE_TO_DEVICE, HOST_TO_DEVICE, Cann, CannError

from ascend_simulator import control

TIME_LINE = 8


@pytest.fixture
def cann():
    return Cann()


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize("size", [1, 1000, 5_000_003])
def test_work_on_a_stream_runs_in_order(checking, size):
    cann = Cann(checking)
    data = np.random.default_rng(0).integers(0, 256, size, np.uint8)
    source, destination = cann.upload(data), cann.malloc(size)
    cann.aclrtMemcpyAsync(destination, size, source, size, DEVICE_TO_DEVICE, cann.stream)
    cann.aclrtMemsetAsync(source, size, 7, size, cann.stream)
    cann.synchronize()
    np.testing.assert_array_equal(cann.download(destination, size, np.uint8), data)
    assert (cann.download(source, size, np.uint8) == 7).all()


def test_checking_mode_shows_a_missing_wait(cann):
    address = cann.malloc(64)
    cann.aclrtMemsetAsync(address, 64, 0, 64, cann.stream)
    assert np.isnan(cann.download(address, 16, np.float32)).all()


def test_freeing_memory_under_a_stream_is_a_fault_that_is_reported_once(cann):
    freed, kept = cann.malloc(64), cann.malloc(64)
    for address in freed, kept:
        cann.aclrtMemsetAsync(address, 64, 0, 64, cann.stream)
    cann.aclrtFree(freed)
    with pytest.raises(CannError, match="not in live memory"):
        cann.synchronize()
    cann.synchronize()
    assert not cann.download(kept, 64, np.uint8).any()


def copy(cann, destination, source, size, kind=DEVICE_TO_DEVICE):
    cann.aclrtMemcpyAsync(destination, size, source, size, kind, cann.stream)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda cann, a, b: cann.malloc(0), "107000.*size is 0"),
        (lambda cann, a, b: cann.malloc(1 << 40), "207001.*out of memory"),
        (lambda cann, a, b: cann.malloc(-1), "207001.*out of memory"),
        (lambda cann, a, b: cann.aclrtFree(None), "not a live allocation"),
        (lambda cann, a, b: cann.aclrtFree(a + 64), "not a live allocation"),
        (lambda cann, a, b: copy(cann, a, b, 257), "takes 257 bytes, but .* ends after 256"),
        (lambda cann, a, b: copy(cann, a + 32, b, 8), "107008.*aligned to 64"),
        (lambda cann, a, b: copy(cann, a + 64, a, 128), "overlap"),
        (lambda cann, a, b: copy(cann, a, b, 8, HOST_TO_DEVICE), "kind 1 has a source in"),
        (lambda cann, a, b: cann.aclrtMemcpy(a, 4, b, 8, DEVICE_TO_DEVICE), "do not fit in 4"),
        (lambda cann, a, b: cann.aclrtMemsetAsync(a + 1, 256, 0, 256, cann.stream), "ends after"),
        (lambda cann, a, b: cann.aclrtSetDevice(8), "107001.*no device 8"),
        (lambda cann, a, b: cann.aclInit(None), "100002"),
        (lambda cann, a, b: cann.aclrtSynchronizeStream(a), "stream was .* never created"),
        (
            lambda cann, a, b: cann.aclrtBinaryLoadFromData(b"\x7fELF", 4, None, byref(c_void_p())),
            "107000",
        ),
    ],
)
def test_misuse_is_refused(cann, misuse, message):
    with pytest.raises(CannError, match=message):
        misuse(cann, cann.malloc(256), cann.malloc(256))


def test_a_context_belongs_to_a_thread_and_a_stream_to_a_context(cann):
    with ThreadPoolExecutor(1) as thread, pytest.raises(CannError, match="107002"):
        thread.submit(cann.malloc, 64).result()
    with cann.on_device(1), pytest.raises(CannError, match="107003"):
        cann.synchronize()


def test_a_copy_between_devices_needs_peer_access(cann):
    source = cann.upload(np.arange(4))
    with cann.on_device(7):
        destination = cann.malloc(32)
    with pytest.raises(CannError, match="not enabled peer access to device 7"):
        copy(cann, destination, source, 32)
    cann.aclrtDeviceEnablePeerAccess(7, 0)
    copy(cann, destination, source, 32)
    cann.synchronize()
    assert cann.download(destination, 4, int).tolist() == [0, 1, 2, 3]


def test_events_have_a_time_once_their_stream_reaches_them(cann):
    events = [cann.make("aclrtCreateEventExWithFlag", TIME_LINE) for _ in range(2)]
    elapsed = c_float(-1)
    for event in events:
        cann.aclrtRecordEvent(event, cann.stream)
    with pytest.raises(CannError, match="has not reached"):
        cann.aclrtEventElapsedTime(byref(elapsed), *events)
    cann.synchronize()
    cann.aclrtEventElapsedTime(byref(elapsed), *events)
    assert elapsed.value >= 0


def test_an_event_stays_on_its_device(cann):
    with cann.on_device(1):
        event = cann.make("aclrtCreateEventExWithFlag", TIME_LINE)
    with pytest.raises(CannError, match="different devices"):
        cann.aclrtRecordEvent(event, cann.stream)


def test_an_injected_fault_strikes_exactly_the_chosen_calls(cann):
    cann.inject("out_of_memory", after=1, count=2)
    cann.malloc(64)
    for _ in range(2):
        with pytest.raises(CannError, match="207001"):
            cann.malloc(64)
    cann.malloc(64)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"soc": "Ascend310"}, "one of Ascend910B1"), ({"device_count": 0}, "from 1 to 64")],
)
def test_a_machine_that_cannot_be_simulated_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        control.configure(**options)
