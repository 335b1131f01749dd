"""Damaged binaries and wild arguments give errors or faults, and never end the process."""

import collections

import numpy as np
import pytest
from final_ir_writer import KernelWriter
from kernel_launcher import CannError, launch

WORDS = [0, 1, 2, 7, 8, 31, 32, 64, 255, 49152, 196607, 2**31 - 1, 2**31, 2**31 + 3, 2**32 - 1]


def example():
    """A kernel with each kind of instruction and routine."""
    kernel = KernelWriter("*f32", "*f32", "index", "index")
    x, y, rows, stride = kernel.arguments
    a, b = kernel.tile(0, "f32", [16, 16]), kernel.tile(1024, "f32", [16, 16])
    flat, indices = kernel.tile(0, "f32", [256]), kernel.tile(2048, "i32", [256])
    mask, column = kernel.tile(3072, "i1", [256]), kernel.tile(3104, "f32", [16, 1])
    part, one = kernel.window(a, [rows, 13], [16, 1]), kernel.constant(1, "f32")
    with kernel.loop(rows) as i:
        kernel.load(kernel.window(x, [rows, 13], [stride, 1], i), part, "f32", 2)
        kernel.order("MTE2", "V")
        kernel.call("transpose_2d_with_last_axis_float", a, b)
        kernel.call("enablevc_reduce_sum_ar_float", b, column, indices, one)
        kernel.call("vdiv_2d_float", b, column, a)
        kernel.call("cumsum_ra_reverse_float", a, b)
        kernel.call("arange_1d_int32_t", indices, kernel.constant(0), kernel.constant(1))
        kernel.call("gather_1d_float", flat, indices, kernel.tile(1024, "f32", [256]))
        kernel.call("vcmps_lt_1d_float", flat, one, mask)
        kernel.call("vnot_1d_bool", mask, mask)
        kernel.call("vsel_vs_1d_float", mask, flat, one, flat)
        kernel.call("vexp_1d_float", flat, flat)
        kernel.barrier()
        place = kernel.op("arith.remsi", i, stride, result="index")
        value = kernel.op("memref.load", kernel.window(x, [256]), place, result="f32")
        kernel.op("memref.store", value, flat, i)
        kernel.barrier()
        kernel.store(part, kernel.window(y, [rows, 13], [stride, 1]), "f32", 2, atomic=1)
        kernel.barrier()
    return kernel.binary()


def mutate(binary, random):
    data = bytearray(binary)
    for _ in range(random.integers(1, 4)):
        # Whole words, counted from the end, since the names at the start have any length.
        at = len(data) - 4 * random.integers(1, len(data) // 4)
        match random.integers(4):
            case 0:
                data[at] ^= 1 << random.integers(8)
            case 1:
                data[at] = (data[at] + random.choice([-1, 1])) % 256
            case 2:
                data[at : at + 4] = int(random.choice(WORDS)).to_bytes(4, "little")
            case 3:
                other = len(data) - 4 * random.integers(1, len(data) // 4)
                data[at : at + 4] = data[other : other + 4]
    return bytes(data)


def outcome(binary, rows, stride, checking):
    buffers = np.ones((2, 512), np.float32)
    try:
        launch(binary, *buffers, *np.int64([rows, stride]), checking=checking, iteration_limit=50)
    except CannError as error:
        return "refused" if "not a valid simulator kernel" in str(error) else "faulted"
    return "ran"


@pytest.mark.parametrize("checking", [False, True])
def test_mutated_binaries(checking):
    binary, random = example(), np.random.default_rng(checking)
    assert outcome(binary, 3, 16, checking) == "ran"
    outcomes = collections.Counter(
        outcome(mutate(binary, random), 3, 16, checking) for _ in range(2000)
    )
    assert min(outcomes[kind] for kind in ("refused", "faulted", "ran")) > 25


def test_truncated_binaries():
    binary = example()
    assert {outcome(binary[:n], 3, 16, False) for n in range(1, len(binary), 3)} == {"refused"}


def test_wild_arguments():
    binary, numbers = example(), [0, 1, -1, 17, 2**20, 2**35, 2**62, -(2**63), 2**63 - 1]
    outcomes = {outcome(binary, a, b, c) for a in numbers for b in numbers for c in (False, True)}
    assert outcomes == {"ran", "faulted"}
