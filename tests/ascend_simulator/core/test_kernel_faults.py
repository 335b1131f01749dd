"""What a card would not survive, or would get wrong, is a fault that names its cause."""

import numpy as np
import pytest
from final_ir_writer import BUFFER_BYTES, KernelWriter
from kernel_launcher import CannError, launch


def floats(count=64):
    return np.ones(count, np.float32)


@pytest.mark.parametrize("checking", [False, True])
@pytest.mark.parametrize(
    ("offset", "size", "stride", "message"),
    [
        (1, 64, 1, "256 bytes at offset 4 is outside a device allocation of 256 bytes"),
        (-1, 8, 1, "at offset -4 is outside a device allocation"),
        (3, 8, -1, "at offset -16 is outside a device allocation"),
        (2**40, 1, 1, "outside a device allocation"),
        (0, 2, 2**62, "no memory holds"),
        (0, 2**62, 1, "no memory holds"),
        (0, -1, 1, "no memory holds"),
        (0, 50_000, 1, "outside the on-chip buffer"),
    ],
)
def test_a_window_must_lie_in_its_memory(offset, size, stride, message, checking):
    kernel = KernelWriter("*f32", "index", "index", "index")
    x, *window = kernel.arguments
    tile = kernel.window(kernel.tile(0, "f32", [64]), [window[1]])
    kernel.load(kernel.window(x, [window[1]], [window[2]], window[0]), tile, "f32")
    with pytest.raises(CannError, match=f"example, block 0: load_gm_to_ubuf_1d_float: .*{message}"):
        launch(kernel.binary(), floats(), *np.int64([offset, size, stride]), checking=checking)


def test_an_empty_window_touches_nothing():
    kernel = KernelWriter("*f32", "index")
    x, size = kernel.arguments
    tile = kernel.window(kernel.tile(0, "f32", [64]), [size])
    kernel.load(kernel.window(x, [size], offset=10**9), tile, "f32")
    launch(kernel.binary(), floats(), np.int64(0))


@pytest.mark.parametrize(("space", "index"), [("gm", 64), ("gm", -1), ("ub", BUFFER_BYTES // 4)])
def test_scalar_accesses_are_checked_too(space, index):
    kernel = KernelWriter("*f32")
    view = kernel.window(kernel.arguments[0], [64]) if space == "gm" else kernel.tile(0, "f32", [8])
    kernel.op("memref.store", kernel.constant(1, "f32"), view, kernel.constant(index))
    with pytest.raises(CannError, match="is outside"):
        launch(kernel.binary(), floats(), checking=False)


def test_a_wild_address_is_not_followed():
    kernel = KernelWriter("*f32")
    kernel.load(kernel.window(kernel.arguments[0], [8]), kernel.tile(0, "f32", [8]), "f32")
    with pytest.raises(CannError, match="not in any device allocation"):
        launch(kernel.binary(), np.int64(4096))


def test_left_padding_must_lie_in_the_buffer():
    kernel = KernelWriter("*f32")
    kernel.load(kernel.window(kernel.arguments[0], [8]), kernel.tile(32, "f32", [8]), "f32", left=9)
    with pytest.raises(CannError, match="left padding"):
        launch(kernel.binary(), floats())


@pytest.mark.parametrize("index", [-1, BUFFER_BYTES // 4])
def test_a_gather_must_stay_in_the_buffer(index):
    kernel = KernelWriter("i32")
    source, indices, out = (kernel.tile(64 * i, "i32", [16]) for i in range(3))
    kernel.call("broadcast_scalar_int32_t_to_1d", kernel.arguments[0], indices)
    kernel.call("gather_1d_int32_t", source, indices, out)
    with pytest.raises(CannError, match=f"index {index} leaves"):
        launch(kernel.binary(), np.int32(index))


def test_an_endless_loop_times_out():
    kernel = KernelWriter("index")
    with kernel.loop(kernel.arguments[0]):
        pass
    with pytest.raises(CannError, match="timed out"):
        launch(kernel.binary(), np.int64(2**62), iteration_limit=1000)


def pipeline(*, without=None, offset=0):
    """y = |x|, twice through the same two tiles, with all the flags that needs but one."""
    kernel = KernelWriter("*f32", "*f32")
    x, y = (kernel.window(buffer, [64]) for buffer in kernel.arguments)
    a, b = kernel.tile(0, "f32", [64], [1], offset), kernel.tile(1024, "f32", [64])

    def order(*pipes):
        if pipes != without:
            kernel.order(*pipes)

    with kernel.loop(kernel.constant(2)):
        kernel.load(x, a, "f32")
        order("MTE2", "V")
        kernel.call("vabs_1d_float", a, b)
        order("V", "MTE2")
        order("V", "MTE3")
        kernel.store(b, y, "f32")
        order("MTE3", "V")
    return kernel.binary()


@pytest.mark.parametrize(
    ("without", "message"),
    [
        (
            ("MTE2", "V"),
            "PIPE_V reads on-chip bytes 0 to 256, which PIPE_MTE2 may still be writing",
        ),
        (("V", "MTE2"), "PIPE_MTE2 writes .* PIPE_V may still be reading"),
        (("V", "MTE3"), "PIPE_MTE3 reads .* PIPE_V may still be writing"),
        (("MTE3", "V"), "PIPE_V writes .* PIPE_MTE3 may still be reading"),
    ],
)
def test_checking_finds_each_missing_flag(without, message):
    launch(pipeline(), floats(), floats())
    launch(pipeline(without=without), floats(), floats(), checking=False)
    with pytest.raises(CannError, match=message):
        launch(pipeline(without=without), floats(), floats())


@pytest.mark.parametrize(("column", "races"), [(8, False), (7, True)])
def test_checking_tells_overlap_in_device_memory_from_interleaving(column, races):
    kernel = KernelWriter("*f32")
    stored, loaded = (kernel.window(kernel.arguments[0], [4, 8], [16, 1], c) for c in (0, column))
    kernel.store(kernel.tile(0, "f32", [4, 8]), stored, "f32", 2)
    kernel.load(loaded, kernel.tile(1024, "f32", [4, 8]), "f32", 2)
    if races:
        with pytest.raises(CannError, match="PIPE_MTE2 reads device memory"):
            launch(kernel.binary(), floats())
    else:
        launch(kernel.binary(), floats())


def test_checking_wants_a_flag_after_a_scalar_store():
    kernel = KernelWriter()
    tile = kernel.tile(0, "f32", [8])
    kernel.op("memref.store", kernel.constant(1, "f32"), tile, kernel.constant(0))
    kernel.call("vabs_1d_float", tile, tile)
    with pytest.raises(CannError, match="PIPE_S may still be writing"):
        launch(kernel.binary())


@pytest.mark.parametrize(("verb", "message"), [("set", "left set"), ("wait", "wait forever")])
def test_checking_finds_unmatched_flags(verb, message):
    kernel = KernelWriter()
    kernel.flag(verb, "V", "MTE3")
    with pytest.raises(CannError, match=message):
        launch(kernel.binary())


def test_checking_refuses_unaligned_arithmetic():
    with pytest.raises(CannError, match="vabs_1d_float: unaligned operand at on-chip address 4"):
        launch(pipeline(offset=1), floats(), floats())


def test_checking_poisons_what_earlier_kernels_left_and_scratch():
    launch(pipeline(), floats(), floats())
    kernel = KernelWriter("*f32")
    a, scratch = kernel.tile(256, "f32", [8]), kernel.tile(224, "f32", [8])
    for tile in (a, scratch):
        kernel.call("broadcast_scalar_float_to_1d", kernel.constant(1, "f32"), tile)
    kernel.call("vexp_1d_float", a, a, scratch)
    kernel.barrier()
    kernel.store(kernel.tile(0, "f32", [64]), kernel.window(kernel.arguments[0], [64]), "f32")
    out = floats()
    launch(kernel.binary(), out)
    assert np.isnan(out).all()
