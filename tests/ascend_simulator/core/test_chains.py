"""Unobserved, elementwise calls run in strips. Checking mode runs each whole, and is the oracle."""

import numpy as np
import pytest
from final_ir_writer import KernelWriter
from kernel_launcher import launch

BYTES = 65536


def random_call(kernel, random, tile):
    rows, columns = 8, 256
    flat = [rows * columns]
    match random.integers(8):
        case 0:
            kernel.call("vadd_1d_int32_t", *(tile("i32", flat) for _ in range(3)))
        case 1:
            three = kernel.constant(3, "i32")
            kernel.call("vmuls_vs_1d_int32_t", tile("i32", flat), three, tile("i32", flat))
        case 2:
            shapes = [rows, columns], [[rows, 1], [1, columns]][random.integers(2)], [rows, columns]
            kernel.call("vsub_2d_int32_t", *(tile("i32", shape) for shape in shapes))
        case 3:
            kernel.call("vcmp_lt_1d_float", tile("f32", flat), tile("f32", flat), tile("i1", flat))
        case 4:
            choices = (tile("i32", flat) for _ in range(3))
            kernel.call("vsel_vv_1d_bool_int32_t", tile("i1", flat), *choices)
        case 5:
            symbol = "vcast_int32_t_to_int16_t_1d_with_overflow"
            kernel.call(symbol, tile("i32", flat), tile("i16", flat))
        case 6:
            kernel.call("vxor_1d_bool", *(tile("i1", flat) for _ in range(3)))
        case 7:
            kernel.call("vadd_1d_int32_t", tile("i32", flat), tile("i32", [1]), tile("i32", flat))


@pytest.mark.parametrize("seed", range(40))
def test_strips_change_nothing_however_operands_overlap(seed):
    random, kernel = np.random.default_rng(seed), KernelWriter("*i8")
    whole = kernel.window(kernel.arguments[0], [BYTES]), kernel.tile(0, "i8", [BYTES])
    kernel.load(*whole, "i8")
    kernel.barrier()
    # Six passes give a moving operand more addresses than a chain remembers.
    with kernel.loop(kernel.constant(6)) as i:
        moving = kernel.op("arith.muli", i, kernel.constant(256), result="index")

        def tile(element, shape):
            address = 8192 * random.integers(6) + random.choice([0] * (seed % 8) + [32, 2048, 4096])
            placed, strides = kernel.tile(address, element, shape), [shape[-1], 1][-len(shape) :]
            return kernel.window(placed, shape, strides, moving if random.random() < 0.03 else 0)

        for _ in range(25):
            random_call(kernel, random, tile)
    kernel.barrier()
    kernel.store(*reversed(whole), "i8")

    fast = np.frombuffer(random.bytes(BYTES), np.int8).copy()
    checked = fast.copy()
    launch(kernel.binary(), fast, checking=False)
    launch(kernel.binary(), checked, checking=True)
    np.testing.assert_array_equal(fast, checked)
