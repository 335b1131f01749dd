"""Reductions, scans and argmax, against NumPy."""

import numpy as np
import pytest
from buffer_bench import Bench, assert_same, sample
from final_ir_writer import DTYPES, VENDOR_NAMES

FORMS = {  # The vendor's name for the axes: a shape, and the reduced axis.
    "r": ((203,), 0),
    "ar": ((5, 43), 1),
    "aar": ((2, 3, 7), 2),
    "ra": ((13, 83), 0),
    "ara": ((3, 6, 11), 1),
    "ra0a1": ((5, 3, 17), 0),
}


def exact_sample(element, shape):
    """Numbers whose sums and products are the same in any order."""
    if element.startswith("i"):
        return sample(element, shape)
    chances = [0.47, 0.47, 0.03, 0.03]
    return (
        np.random.default_rng(0).choice([1, -1, 2, 0.5], shape, p=chances).astype(DTYPES[element])
    )


@pytest.mark.parametrize("axes", FORMS)
@pytest.mark.parametrize(
    ("name", "oracle", "elements"),
    [
        ("sum", np.add, ["f32", "f16", "i32", "i16"]),
        ("prod", np.multiply, ["f32", "i32"]),
        ("max", np.maximum, ["f32", "f16", "i32", "i16"]),
        ("min", np.minimum, ["f32", "i32", "i16"]),
        ("andi", np.bitwise_and, ["i8", "i32", "i64"]),
        ("ori", np.bitwise_or, ["i16", "i64"]),
        ("xori", np.bitwise_xor, ["i8", "i32"]),
    ],
)
def test_reduce(axes, name, oracle, elements):
    shape, axis = FORMS[axes]
    for element in elements:
        x = (sample if name in ("max", "min") else exact_sample)(element, shape)
        expected, bench = oracle.reduce(x, axis, x.dtype, keepdims=True), Bench()
        out = bench.place(element, expected.shape)
        crosses = axes.endswith("r") and element[0] == "f" and name != "prod"
        symbol = f"{'enablevc_' * crosses}reduce_{name}_{axes}_{VENDOR_NAMES[element]}"
        bench.call(symbol, bench.put(element, x), out)
        assert_same(bench.run(out), expected)


@pytest.mark.parametrize("axes", ["ra", "ara"])
@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(("name", "oracle"), [("sum", np.cumsum), ("prod", np.cumprod)])
def test_scan(axes, backwards, name, oracle):
    (shape, axis), bench = FORMS[axes], Bench()
    x, out = exact_sample("f32", shape), bench.place("f32", shape)
    bench.call(f"cum{name}_{axes}{'_reverse' * backwards}_float", bench.put("f32", x), out)
    flipped = (axis,) * backwards
    assert_same(bench.run(out), np.flip(oracle(np.flip(x, flipped), axis), flipped))


@pytest.mark.parametrize("axes", ["r", "ar", "ra"])
@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("name", ["max", "min"])
def test_reduce_with_index(axes, side, name):
    (shape, axis), bench = FORMS[axes], Bench()
    x, find = sample("f32", shape).round(), getattr(np, f"arg{name}")
    places = find(x if side == "left" else np.flip(x, axis), axis, keepdims=True).astype(np.int32)
    outs = bench.place("f32", places.shape), bench.place("i32", places.shape)
    bench.call(f"reduce_{name}_with_index_{side}_{axes}_float", bench.put("f32", x), *outs)
    values, indices = bench.run(*outs)
    assert_same(values, getattr(np, name)(x, axis, keepdims=True))
    assert_same(indices, places if side == "left" else shape[axis] - 1 - places)
