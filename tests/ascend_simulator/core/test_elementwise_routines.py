"""Arithmetic, comparisons, selects and casts, against NumPy."""

import itertools
import operator
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest
from buffer_bench import Bench, assert_same, sample
from final_ir_writer import DTYPES, VENDOR_NAMES

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

FLOATS = ["f32", "f16"]
ARITHMETIC = [*FLOATS, "i32", "i16"]
BITWISE = ["i1", "i8", "i16", "i32", "i64"]
BINARY = {
    "add": (np.add, ARITHMETIC),
    "sub": (np.subtract, ARITHMETIC),
    "mul": (np.multiply, ARITHMETIC),
    "div": (np.divide, FLOATS),
    "max": (np.maximum, ARITHMETIC),
    "min": (np.minimum, ARITHMETIC),
    "and": (np.bitwise_and, BITWISE),
    "or": (np.bitwise_or, BITWISE),
    "xor": (np.bitwise_xor, BITWISE),
}
BINARY_CASES = [(name, element) for name, (_, types) in BINARY.items() for element in types]


@pytest.mark.parametrize(("name", "element"), BINARY_CASES)
def test_binary_with_any_axis_broadcast(name, element):
    shapes = [((301,), (301,)), ((1,), (1,)), ((1,), (9,)), ((5, 19), (5, 1)), ((1, 19), (5, 19))]
    if name != "xor":
        shapes += [((3, 4, 16), (3, 1, 16)), ((3, 1, 1), (3, 4, 9)), ((3, 1, 1), (1, 4, 1))]
    for left, right in shapes:
        a, b, bench = sample(element, left), sample(element, right, 1), Bench()
        expected = BINARY[name][0](a, b)
        out = bench.place(element, expected.shape)
        symbol = f"v{name}_{a.ndim}d_{VENDOR_NAMES[element]}"
        bench.call(symbol, bench.put(element, a), bench.put(element, b), out)
        assert_same(bench.run(out), expected)


@pytest.mark.parametrize(
    ("name", "element"), [c for c in BINARY_CASES if BINARY[c[0]][1] != BITWISE]
)
def test_binary_with_a_scalar(name, element):
    x, three = sample(element, (3, 21)), DTYPES[element](3)
    for form in ["_vs", "_sv"] if name in ("sub", "div") else ["s_vs"]:
        bench, order = Bench(), -1 if form == "_sv" else 1
        out = bench.place(element, x.shape)
        operands = [bench.put(element, x), bench.constant(3, element)][::order]
        bench.call(f"v{name}{form}_2d_{VENDOR_NAMES[element]}", *operands, out)
        assert_same(bench.run(out), BINARY[name][0](*[x, three][::order]))


@pytest.mark.parametrize("element", ["i1", "i16", "i32"])
def test_unaligned_and_strided_operands_are_right_when_not_checked(element):
    a, b, bench = sample(element, (3, 70)), sample(element, (3, 70), 1), Bench()
    out = bench.place(element, a.shape, strides=[211, 3], offset=5)
    left, right = bench.put(element, a, strides=[71, 1], offset=3), bench.put(element, b)
    bench.call(f"vor_2d_{VENDOR_NAMES[element]}", left, right, out)
    assert_same(bench.run(out, checking=False), a | b)


def unary(symbol, element, x, result=None, *scalars):
    bench = Bench(192 * 1024 if x.size > 1000 else 8192)
    out = bench.place(result or element, x.shape)
    bench.call(symbol, bench.put(element, x), out, *(bench.constant(s, "i32") for s in scalars))
    return bench.run(out)


@pytest.mark.parametrize(
    ("name", "oracle", "elements"),
    [
        ("abs", np.abs, FLOATS),
        ("sqrt", np.sqrt, FLOATS),
        ("rec", np.reciprocal, FLOATS),
        ("rsqrt", lambda x: 1 / np.sqrt(x), ["f32"]),
        ("relu", lambda x: np.maximum(x, 0), [*FLOATS, "i32"]),
        ("not", np.invert, BITWISE),
    ],
)
def test_unary(name, oracle, elements):
    for element in elements:
        x = sample(element, (301,))
        assert_same(unary(f"v{name}_1d_{VENDOR_NAMES[element]}", element, x), oracle(x))


@pytest.mark.parametrize(("name", "oracle"), [("exp", np.exp), ("ln", np.log)])
def test_exp_and_log_are_within_about_an_ulp_everywhere(name, oracle):
    random = np.random.default_rng(0)
    for x in [
        np.frombuffer(random.bytes(64000), np.float32),
        random.uniform(-110, 95, 16000).astype(np.float32),
        random.uniform(0.5, 2, 16000).astype(np.float32),
        np.float32([0, -0.0, 1, 1e-45, -1e-45, 88.72283, 88.72284, np.inf, -np.inf, np.nan]),
    ]:
        actual, exact = unary(f"v{name}_1d_float", "f32", x), oracle(x.astype(np.float64))
        nearest = exact.astype(np.float32)
        ordinary = np.isfinite(nearest) & (exact != 0)
        assert_same(actual[~ordinary], nearest[~ordinary])
        errors = np.abs(actual - exact) / np.spacing(np.abs(nearest))
        assert errors[ordinary].max() <= 1.1


@pytest.mark.parametrize("element", ["i16", "i32"])
@pytest.mark.parametrize("count", [0, 1, 15, 16, 31, 32, 100])
def test_shifts(element, count):
    x, vendor = sample(element, (21,)), VENDOR_NAMES[element]
    unsigned = x.view(f"u{x.itemsize}")
    for symbol, expected in [
        (f"vshls_vs_1d_{vendor}", x << count),
        (f"vshrs_vs_1d_{vendor}", x >> count),
        (f"vshrs_vs_1d_u{vendor}", (unsigned >> count).view(x.dtype)),
    ]:
        bench = Bench()
        out = bench.place(element, x.shape)
        bench.call(symbol, bench.put(element, x), bench.constant(count, element), out)
        assert_same(bench.run(out), expected)


@pytest.mark.parametrize("name", ["eq", "ne", "lt", "le", "gt", "ge"])
def test_comparisons_pack_bits(name):
    for element in FLOATS + ["i32"] * (name in ("eq", "ne")):
        a, b, bench = sample(element, (301,)), sample(element, (301,), 1), Bench()
        left, outs = bench.put(element, a), [bench.place("i1", a.shape) for _ in range(2)]
        suffix = f"{name}_1d_{VENDOR_NAMES[element]}"
        bench.call(f"vcmp_{suffix}", left, bench.put(element, b), outs[0])
        bench.call(f"vcmps_{suffix}", left, bench.constant(1, element), outs[1])
        for actual, right in zip(bench.run(*outs), [b, 1], strict=True):
            assert_same(actual, getattr(operator, name)(a, right))


@pytest.mark.parametrize("element", ["bf16", "f32", "i64"])
@pytest.mark.parametrize("form", ["vv", "vs", "sv", "ss"])
def test_select(element, form):
    mask, bench = sample("i1", (77,)), Bench()
    choices = [
        sample(element, (77,), i) if kind == "v" else np.array(i - 3, DTYPES[element])
        for i, kind in enumerate(form)
    ]
    operands = [bench.put(element, x) if x.ndim else bench.constant(x, element) for x in choices]
    out = bench.place(element, mask.shape)
    symbol = f"vsel_{form}_1d_{'bool_' * (form == 'vv')}{VENDOR_NAMES[element]}"
    bench.call(symbol, bench.put("i1", mask), *operands, out)
    assert_same(bench.run(out), np.where(mask, *choices))


@pytest.mark.parametrize("element", ["i32", "i64"])
def test_a_byte_condition_is_packed_except_for_int64(element):
    mask, a, b, bench = sample("i1", (16,)), *sample(element, (2, 16)), Bench()
    condition = mask if element == "i64" else np.packbits(mask, bitorder="little")
    out, symbol = bench.place(element, a.shape), f"vsel_vv_1d_int8_t_{VENDOR_NAMES[element]}"
    condition = bench.put("i8", condition.view(np.int8))
    bench.call(symbol, condition, bench.put(element, a), bench.put(element, b), out)
    assert_same(bench.run(out), np.where(mask, a, b))


def cast(source, result, x, mode):
    symbol = f"vcast_{VENDOR_NAMES[source]}_to_{VENDOR_NAMES[result]}_1d_with_mode"
    return unary(symbol, source, x, result, mode)


def round_away(x):
    return np.copysign(np.floor(np.abs(x) + 0.5), x)


ROUNDINGS = [np.rint, round_away, np.floor, np.ceil, np.trunc]  # By the vendor's mode.


@pytest.mark.parametrize(
    ("source", "result"),
    [*itertools.product(["f32"], ["f32", "i16", "i32", "i64"]), ("f16", "i8"), ("bf16", "i32")],
)
@pytest.mark.parametrize("mode", range(5))
def test_rounding_to_whole_numbers_saturates(source, result, mode):
    edges = [0.49999997, -0.5, 127.5, -200, 4e4, 2**23 + 1, 2**31, -(2**31), -3e9, 2.0**63, -1e19]
    x = np.concatenate([sample(source, (90,)), np.array(edges).astype(DTYPES[source])])
    expected = ROUNDINGS[mode](x.astype(np.float64))
    if result != "f32":
        limits = np.iinfo(DTYPES[result])
        expected = [min(max(int(n), limits.min), limits.max) for n in np.nan_to_num(expected)]
    assert_same(cast(source, result, x, mode), np.array(expected, DTYPES[result]))


@pytest.mark.parametrize(
    ("source", "result"),
    [("f32", "f16"), ("f32", "bf16"), ("i16", "f16"), ("i32", "f32"), ("i64", "f32")],
)
def test_rounding_to_floats_picks_the_right_neighbour(source, result):
    x, dtype = sample(source, (200,)), DTYPES[result]
    if source == "f32":
        x = np.concatenate([x[np.isfinite(x)], np.float32([1 + 2**-11, -1 - 2**-8, 65510])])
    nearest = x.astype(dtype)
    assert_same(cast(source, result, x, 0), nearest)
    exact = np.array([Fraction(n) for n in x.tolist()])
    excess = np.array([Fraction(float(n)) for n in nearest]) - exact
    below = np.where(excess > 0, np.nextafter(nearest, dtype(-np.inf)), nearest)
    above = np.where(excess < 0, np.nextafter(nearest, dtype(np.inf)), nearest)
    tie = 2 * abs(excess) == above.astype(np.float64) - below.astype(np.float64)
    inward, outward = np.where(x < 0, above, below), np.where(x < 0, below, above)
    for mode, expected in enumerate([np.where(tie, outward, nearest), below, above, inward], 1):
        assert_same(cast(source, result, x, mode), expected)
    if (source, result) == ("f32", "f16"):
        assert_same(cast(source, result, x, 5), np.where(below.view("u2") & 1, below, above))


@pytest.mark.parametrize("element", ["f16", "bf16"])
def test_half_floats_widen_exactly(element):
    for x in np.arange(2**16, dtype=np.uint16).view(DTYPES[element]).reshape(8, -1):
        assert_same(cast(element, "f32", x, 0), x.astype(np.float32))


def test_nan_survives_narrowing_to_bfloat16():
    x = np.uint32([0x7F800001, 0xFFFFFFFF, 0x7FFF8000, 0x7F7FFFFF]).view(np.float32)
    assert_same(cast("f32", "bf16", x, 0), x.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize(("source", "result"), [("i64", "i32"), ("i32", "i16"), ("i32", "i8")])
def test_integers_narrow_by_wrapping_or_saturating(source, result):
    x, limits = sample(source, (37,)), np.iinfo(DTYPES[result])
    symbol = f"vcast_{VENDOR_NAMES[source]}_to_{VENDOR_NAMES[result]}_1d_with_overflow"
    assert_same(unary(symbol, source, x, result), x.astype(limits.dtype))
    if result != "i8":
        assert_same(cast(source, result, x, 0), x.clip(limits.min, limits.max).astype(limits.dtype))


def test_the_symbol_says_whether_bytes_are_signed():
    x = sample("i8", (37,))
    assert_same(cast("i8", "f16", x, 0), x.astype(np.float16))
    unsigned = unary("vcast_uint8_t_to_half_1d_with_mode", "i8", x, "f16", 0)
    assert_same(unsigned, x.view(np.uint8).astype(np.float16))


@pytest.mark.parametrize("result", ["i16", "i32", "f16", "bf16", "f32"])
def test_bits_become_zero_and_one(result):
    x = sample("i1", (77,))
    symbol = f"vcast_bool_to_{VENDOR_NAMES[result]}_1d_with_temp"
    assert_same(unary(symbol, "i1", x, result), x.astype(DTYPES[result]))
