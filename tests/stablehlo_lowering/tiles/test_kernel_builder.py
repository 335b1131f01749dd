"""The builder refuses what Huawei's compiler is known to get wrong."""

import numpy as np
import pytest

from stablehlo_lowering.codegen.writer import write_kernel
from stablehlo_lowering.ir.errors import InvalidKernel
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles import KernelBuilder
from stablehlo_lowering.toolchain import BufferOverflow
from tests import random_products


def matrix(k, element="bf16", shape=(32, 32), extent=None):
    return k.buffer(0, element).load(0, shape, (shape[1], 1), extent)


def lane_beside_a_channel(k):
    with k.channel([(k.buffer(0, "f32"), (32, 32))], from_cube=True) as channel:
        channel.receive(k.block)[0][0, 0]


UNSOUND = {
    "lane beside a channel": (lane_beside_a_channel, "cannot read a lane"),
    "unaligned tile": (lambda k: k.buffer(0, "f32").load(0, (4, 3), (3, 1)), "unaligned"),
    "unaligned reshape": (lambda k: k.iota(48).reshape((16, 3)), "unaligned"),
    "stride 0": (lambda k: k.buffer(0, "f32").load(0, (4, 8), (0, 1)), "strides"),
    "half arithmetic": (lambda k: k.buffer(0, "bf16").load(0, (16,)) + 1, "not sound"),
    "integer true division": (lambda k: k.iota(8) / 3, "not sound"),
    "vector integer division": (lambda k: k.iota(8) // 3, "not sound"),
    "mixed types": (lambda k: k.iota(8) + k.iota(8).to("f32"), "cannot combine"),
    "store of another type": (lambda k: k.buffer(0, "f32").store(k.iota(8), 0), "cannot store"),
    "branch on data": (lambda k: bool(k.iota(8)[0] > 0), "truth value"),
    "factors of two types": (lambda k: k.dot(matrix(k), matrix(k, "f32")), "cube takes"),
    "factors of i16": (lambda k: k.dot(matrix(k, "i16"), matrix(k, "i16")), "cube takes"),
    "factors that do not meet": (lambda k: k.dot(matrix(k), matrix(k, shape=(16, 32))), "matrices"),
    "undefined lanes in a sum": (lambda k: k.dot(matrix(k), matrix(k, extent=(9, 32))), "pad it"),
}


@pytest.mark.parametrize("name", UNSOUND)
def test_unsound_forms_are_refused(name):
    build, reason = UNSOUND[name]
    k = KernelBuilder(Target.of("Ascend910B4", 40))
    with pytest.raises((TypeError, ValueError, InvalidKernel), match=reason):
        build(k)
        k.finish("unsound")


def test_arguments_stay_out_of_the_text():
    def build(length, scale):
        k = KernelBuilder(Target.of("Ascend910B4", 40))
        x, extent = k.buffer("x", "f32"), [k.size(length)]
        x.store(x.load(0, (64,), extent=extent) * k.argument(scale, "f32"), 0, extent=extent)
        code = k.finish("scale")
        return write_kernel(code).text, code.arguments

    (first, first_arguments), (second, second_arguments) = build(29, 0.5), build(60, 3.0)
    assert first == second
    assert first_arguments != second_arguments


@pytest.mark.parametrize("seed", [*range(40), 371])
def test_a_random_product_agrees_with_numpy(seed):
    random_products.check(seed)


def test_a_product_that_is_too_large_names_the_memory():
    k = KernelBuilder(random_products.TARGET)
    product = k.dot(matrix(k, shape=(256, 32)), matrix(k, shape=(32, 256)))
    k.buffer(1, "f32").store(product, 0, (256, 1))
    with pytest.raises(BufferOverflow, match=r"262144 bytes of .*L0C.* 131072"):
        random_products.run(k, {})


# Only the newer compiler needs the rules below. `./dev vendor` runs this file on it.


def whole_numbers(*shape):
    return np.random.default_rng(0).integers(-3, 4, shape).astype(np.float32)


def multiply_to_depth(depth, pads, copies):
    """a @ b over `depth` of 64, for each of several loads of b. Gives the kernel too."""
    k, out = KernelBuilder(random_products.TARGET), np.zeros((copies, 64, 64), np.float32)
    a, b = whole_numbers(2, 64, 64) if depth < 64 else np.full((2, 64, 64), np.nan, np.float32)
    length = k.size(depth)
    left = k.buffer("a", "f32").load(0, (64, 64), (64, 1), (64, length), pads[0])
    for copy in range(copies):
        right = k.buffer("b", "f32").load(0, (64, 64), (64, 1), (length, 64), pads[1])
        k.buffer("out", "f32").store(k.dot(left, right), copy * 64 * 64, (64, 1))
    kernel = random_products.run(k, {"a": a, "b": b, "out": out})
    np.testing.assert_array_equal(out, [a[:, :depth] @ b[:depth]] * copies)
    return kernel


@pytest.mark.parametrize("copies", [1, 2])
@pytest.mark.parametrize("pads", [(None, None), (0, None), (None, 0), (0, 0)], ids=str)
def test_a_product_sums_only_the_depth_that_was_loaded(pads, copies):
    multiply_to_depth(64, pads, copies)  # Leaves NaN in the cube's operand buffer.
    kernel = multiply_to_depth(37, pads, copies)
    is_free = pads == (None, None) and copies == 1
    assert (b"set_l1_2d" not in kernel.binary) == is_free


@pytest.mark.parametrize("rows", [5, 20, 32])
@pytest.mark.parametrize("at_launch", [False, True])
def test_a_load_that_two_vector_cores_share_stops_at_its_extent(rows, at_launch):
    k, out = KernelBuilder(random_products.TARGET), np.zeros((32, 32), np.float32)
    a, b = whole_numbers(rows, 32), whole_numbers(32, 32)
    extent = (k.size(rows) if at_launch else rows, 32)
    left = k.buffer("a", "f32").load(0, (32, 32), (32, 1), extent, pad=1)
    product = k.dot(left + 1, k.buffer("b", "f32").load(0, (32, 32), (32, 1)))
    k.buffer("out", "f32").store(product, 0, (32, 1))
    random_products.run(k, {"a": a, "b": b, "out": out})
    padded = np.pad(a, [(0, 32 - rows), (0, 0)], constant_values=1)
    np.testing.assert_array_equal(out, (padded + 1) @ b)


@pytest.mark.parametrize("trips", [0, 1, 3])
@pytest.mark.parametrize("is_made_again", [False, True])
def test_a_loop_yields_a_tile_from_outside_only_if_it_runs(trips, is_made_again):
    k, out = KernelBuilder(random_products.TARGET), np.zeros(64, np.float32)
    x = k.buffer("x", "f32").load(0, (64,))
    tripled = x * 3
    (y,) = k.loop(0, k.size(trips), lambda *_: [x * 3 if is_made_again else tripled], [x + 10])
    k.buffer("out", "f32").store(y + tripled, 0)
    values = whole_numbers(64)
    random_products.run(k, {"x": values, "out": out})
    np.testing.assert_array_equal(out, (values * 3 if trips else values + 10) + values * 3)


@pytest.mark.parametrize("element", ["i32", "i64"])
def test_a_sum_may_hold_a_scalar_twice(element):
    def sums(x, s, spread, three):
        one, zero = three - 2, three - 3
        plain = [(s + x) + s, (x + s) + (x * 2 + s), spread + s, (x + three) + 3]
        return [*plain, (x + s) * one + s, one * (x + s) + s, (x + s) - zero + s]

    k, dtype = KernelBuilder(random_products.TARGET), f"int{element[1:]}"
    s, three = k.argument(7, element), k.constant(3, element)
    tiles = sums(k.buffer("x", element).load(0, (64,)), s, s.splat((64,)), three + three - three)
    for row, tile in enumerate(tiles):
        k.buffer("out", element).store(tile, row * 64)
    x, out = whole_numbers(64).astype(dtype), np.zeros((7, 64), dtype)
    random_products.run(k, {"x": x, "out": out})
    np.testing.assert_array_equal(out, sums(x, 7, np.full(64, 7), 3))
