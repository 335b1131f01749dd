"""Arrays reach a device, move between devices and come back unchanged."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from ascend_simulator import control

DTYPES = [
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (2, 4, 8, 16, 32, 64)),
    *(f"float8_e{form}" for form in ("3m4", "4m3", "4m3fn", "4m3fnuz", "4m3b11fnuz")),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn"),
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
]


def put(value, index=0):
    return jax.device_put(value, jax.devices("npu")[index])


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_type_makes_the_round_trip(dtype):
    values = np.array([[1, 0, 1], [1, 1, 0.5]]).astype(dtype)
    with jax.enable_x64():
        back = np.asarray(put(put(values), 1))
    assert (back.dtype, back.shape, back.tobytes()) == (values.dtype, (2, 3), values.tobytes())


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float32", "complex64"])
def test_any_host_strides(dtype):
    base = np.random.default_rng(0).integers(0, 99, 768).astype(dtype)
    grid, deep = base.reshape(24, 32), base.reshape(3, *[2] * 8)
    for view in (
        grid.T,
        grid[1::3, ::5],
        grid[::-1, ::-2],
        grid[::2, 3:10],
        np.broadcast_to(grid[0], (3, 32)),
        np.lib.stride_tricks.sliding_window_view(base[:9], 4),
        base[5:6].reshape(()),
        deep[:, :0],
        deep.transpose(4, 0, 8, 2, 6, 1, 7, 3, 5)[::-1],
        np.frombuffer(b"\0" + base.tobytes(), dtype, offset=1),
    ):
        assert_array_equal(np.asarray(put(view)), view, strict=True)


def test_the_host_array_may_change_once_device_put_returns():
    source = np.ones(1 << 18, np.float32)
    placed = put(source)
    source[:] = -1
    assert_array_equal(placed, 1)


def test_a_chain_of_copies_survives_deleting_each_source():
    values = np.arange(5000, dtype=np.int32)
    array = put(values)
    for hop in range(1, 40):
        copy = put(array, hop % 3)
        array.delete()
        put(-values, (hop - 1) % 3)  # Takes over the deleted array's memory.
        array = copy
    assert array.device == jax.devices("npu")[0]
    assert_array_equal(array, values)


def test_copies_to_and_from_the_cpu():
    values = np.arange(12, dtype=np.float32).reshape(3, 4)
    cpu = jax.devices("cpu")[0]
    assert_array_equal(jax.device_put(put(jax.device_put(values, cpu)), cpu), values)


def test_a_deleted_array_cannot_be_read():
    array = put(np.ones(3))
    array.delete()
    with pytest.raises(RuntimeError, match="deleted"):
        np.asarray(array)


def test_devices_say_that_they_are_simulated():
    device = jax.devices("npu")[1]
    assert (device.platform, device.id, str(device)) == ("npu", 1, "npu:1")
    assert device.device_kind.startswith("Ascend910") and "simulated" in device.device_kind


def test_a_refused_copy_between_devices_goes_through_the_host_from_then_on():
    x = put(np.arange(1000), 6)
    control.inject_fault("peer_copy")
    assert_array_equal(put(x, 7), np.arange(1000))
    attempts = control.call_count("aclrtMemcpyAsync")
    assert_array_equal(put(x, 7), np.arange(1000))
    assert control.call_count("aclrtMemcpyAsync") == attempts
