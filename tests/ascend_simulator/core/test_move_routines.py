"""DMA, broadcasts, transposes and shuffles, against NumPy."""

import numpy as np
import pytest
from buffer_bench import Bench, assert_same, sample
from final_ir_writer import DTYPES, VENDOR_NAMES, KernelWriter
from kernel_launcher import launch

WIDTHS = ["i8", "f16", "f32", "i64"]


def loaded(element, x, sizes, strides, tile_strides, *, start=0, offset=0, left=0):
    """The first 512 elements of a zeroed buffer, after one load whose pad value is 7."""
    kernel = KernelWriter(f"*{element}", f"*{element}")
    whole = kernel.tile(0, element, [512])
    kernel.call(
        f"broadcast_scalar_{VENDOR_NAMES[element]}_to_1d", kernel.constant(0, element), whole
    )
    kernel.barrier()
    source = kernel.window(kernel.arguments[0], sizes, strides, start)
    kernel.load(
        source, kernel.tile(0, element, sizes, tile_strides, offset), element, len(sizes), 7, left
    )
    kernel.barrier()
    kernel.store(whole, kernel.window(kernel.arguments[1], [512]), element)
    out = np.empty(512, DTYPES[element])
    launch(kernel.binary(), x, out)
    return out


@pytest.mark.parametrize("element", WIDTHS)
@pytest.mark.parametrize("length", [1, 3, 32, 37])
def test_a_load_pads_each_row_to_a_block(element, length):
    x = sample(element, (2, 2, length))
    lanes, expected = 32 // x.itemsize, np.zeros((2, 4, 64), x.dtype)
    expected[:, :2, : -(-length // lanes) * lanes] = 7
    expected[:, :2, :length] = x
    actual = loaded(element, x, x.shape, [2 * length, length, 1], [256, 64, 1])
    assert_same(actual, expected.ravel())


@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ({"offset": 3, "left": 3}, [7, 7, 7, 1, 2, 3, 7, 7]),
        ({"offset": 10, "left": 10}, [7] * 10 + [1, 2, 3, 7, 7, 7]),
        ({"offset": 6}, [0] * 6 + [1, 2, 3] + [7] * 7),
        ({"offset": 2}, [0, 0, 1, 2, 3]),  # All by scalar code, which does not pad.
        ({"strides": [2]}, [1, 3, 5]),  # Likewise.
        (
            {"strides": [-1], "start": 5, "tile_strides": [8]},
            [6, *[7] * 7, 5, *[7] * 7, 4, *[7] * 7],
        ),
    ],
)
def test_padding_follows_the_vendors_choice_of_dma_or_scalar_code(layout, expected):
    layout = {"sizes": [3], "strides": [1], "tile_strides": [1]} | layout
    actual = loaded("i32", np.arange(1, 7, dtype=np.int32), **layout)
    assert_same(actual, np.pad(np.int32(expected), (0, 512 - len(expected))))


@pytest.mark.parametrize("element", ["i8", "i32", "f32", "f16"])
@pytest.mark.parametrize(("atomic", "oracle"), [(1, np.add), (2, np.maximum), (3, np.minimum)])
def test_atomic_stores_combine_every_block(element, atomic, oracle):
    kernel = KernelWriter(f"*{element}", f"*{element}")
    tile = kernel.tile(0, element, [37])
    kernel.load(kernel.window(kernel.arguments[0], [37]), tile, element)
    kernel.order("MTE2", "MTE3")
    kernel.store(tile, kernel.window(kernel.arguments[1], [37]), element, atomic=atomic)
    x, out = np.random.default_rng(0).integers(-3, 4, (2, 37)).astype(DTYPES[element])
    expected = oracle.reduce([out, *[x] * 600], dtype=x.dtype)
    launch(kernel.binary(), x, out, blocks=600)
    assert_same(out, expected)


def moved(symbol, element, expected, *sources):
    bench = Bench()
    out = bench.place(element, expected.shape)
    bench.call(f"{symbol}_{VENDOR_NAMES[element]}", *(bench.put(element, x) for x in sources), out)
    assert_same(bench.run(out), expected)


@pytest.mark.parametrize("element", ["i1", "f16", "f32", "i64"])
@pytest.mark.parametrize(
    ("symbol", "source", "result"),
    [
        ("broadcast_1d", (1,), (300,)),
        ("broadcast_first_axis_align_2d", (1, 19), (4, 19)),
        ("broadcast_middle_axis_align_3d", (3, 1, 9), (3, 4, 9)),
        ("broadcast_last_axis_align_2d", (5, 1), (5, 19)),
        ("copy_ubuf_to_ubuf_3d", (2, 3, 9), (2, 3, 9)),
    ],
)
def test_broadcast(element, symbol, source, result):
    x = sample(element, source)
    moved(symbol, element, np.broadcast_to(x, result), x)


@pytest.mark.parametrize("element", WIDTHS)
@pytest.mark.parametrize(
    ("form", "shape", "order"),
    [
        ("2d_with", (32, 16), (1, 0)),
        ("2d_with", (19, 43), (1, 0)),
        ("2d_with", (3, 20), (1, 0)),
        ("3d_with", (9, 3, 17), (2, 1, 0)),
        ("3d_without", (4, 3, 9), (1, 0, 2)),
    ],
)
def test_transpose(element, form, shape, order):
    x = sample(element, shape)
    moved(f"transpose_{form}_last_axis", element, x.transpose(order), x)


@pytest.mark.parametrize("element", ["f16", "i32"])
def test_shuffles(element):
    x = sample(element, (64,))
    moved("flip_1d", element, x[::-1], x)
    moved("interleave_1d", element, x, x[::2], x[1::2])
    moved("deinterleave_channel_0_from_2_channels_1d", element, x[::2], x)
    moved("deinterleave_channel_1_from_2_channels_1d", element, x[1::2], x)
    moved("deinterleave_channel_0_from_n_channels_1d", element, x[::16], x)


@pytest.mark.parametrize("element", ["f16", "i32"])
def test_gather(element):
    x, bench = sample(element, (50,)), Bench()
    indices = np.random.default_rng(0).integers(0, 50, 77, np.int32)
    out = bench.place(element, indices.shape)
    symbol = f"gather_1d_{VENDOR_NAMES[element]}"
    bench.call(symbol, bench.put(element, x), bench.put("i32", indices), out)
    assert_same(bench.run(out), x[indices])


@pytest.mark.parametrize("element", ["i16", "i32", "i64", "f32"])
@pytest.mark.parametrize("shape", [(37,), (3, 9), (2, 3, 5)])
def test_arange(element, shape):
    bench, steps = Bench(), [100, -10, 3][-len(shape) :]
    out = bench.place(element, shape)
    scalars = map(bench.constant, [-5, *steps])
    bench.call(f"arange_{len(shape)}d_{VENDOR_NAMES[element]}", out, *scalars)
    assert_same(
        bench.run(out), (np.tensordot(steps, np.indices(shape), 1) - 5).astype(DTYPES[element])
    )
