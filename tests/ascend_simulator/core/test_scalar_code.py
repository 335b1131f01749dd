"""Scalar operations, affine maps and control flow, against Python and NumPy."""

import itertools
import operator

import numpy as np
import pytest
from buffer_bench import Bench, assert_same, sample
from final_ir_writer import DTYPES, KernelWriter, Ssa
from kernel_launcher import CannError, launch

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def apply(name, element, *arrays, result=None, attributes="", affine_map=""):
    """Runs one scalar operation on each element. A bit takes a byte, in memory as in NumPy."""
    result = result or element
    kernel = KernelWriter(*[f"*{element}"] * len(arrays), f"*{result}")
    *sources, target = (kernel.window(x, [len(arrays[0])]) for x in kernel.arguments)
    with kernel.loop(kernel.constant(len(arrays[0]))) as i:
        operands = [kernel.op("memref.load", x, i, result=element) for x in sources]
        value = kernel.op(name, *operands, attributes=attributes, result=result)
        kernel.op("memref.store", value, target, i)
    out = np.empty(len(arrays[0]), DTYPES[result])
    launch(kernel.binary(affine_map), *map(np.ascontiguousarray, arrays), out)
    return out


def edge_pairs(element):
    limits = np.iinfo(DTYPES[element])
    edges = [limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, limits.max]
    return np.array(list(itertools.product(edges, edges)), limits.dtype).T


def truncated(a, b):
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


@pytest.mark.parametrize("element", ["i8", "i32", "i64"])
@pytest.mark.parametrize(
    ("name", "oracle"),
    {
        "addi": operator.add,
        "subi": operator.sub,
        "muli": operator.mul,
        "andi": operator.and_,
        "ori": operator.or_,
        "xori": operator.xor,
        "divsi": truncated,
        "remsi": lambda a, b: a - b * truncated(a, b),
        "floordivsi": operator.floordiv,
        "ceildivsi": lambda a, b: -(-a // b),
        "divui": operator.floordiv,
        "remui": operator.mod,
        "minsi": min,
        "maxsi": max,
        "minui": min,
        "maxui": max,
        "shli": operator.lshift,
        "shrsi": operator.rshift,
        "shrui": operator.rshift,
    }.items(),
)
def test_integer_arithmetic(element, name, oracle):
    a, b = edge_pairs(element)
    defined = np.full(a.shape, True)
    if name[:2] == "sh":
        defined = (b >= 0) & (b < 8)
    elif "div" in name or "rem" in name:
        defined = (b != 0) & ((a != a.min()) | (b != -1) | ("ui" in name))
    a, b = a[defined], b[defined]
    actual = apply(f"arith.{name}", element, a, b)
    a, b = (x.view(f"u{x.itemsize}" if "ui" in name else x.dtype).tolist() for x in (a, b))
    expected = np.array([oracle(x, y) % 2**64 for x, y in zip(a, b, strict=True)], np.uint64)
    assert_same(actual, expected.astype(actual.dtype))


@pytest.mark.parametrize("element", ["i8", "i32", "i64"])
def test_undefined_integer_arithmetic_is_a_fault(element):
    limits = np.iinfo(DTYPES[element])
    signed = ["divsi", "remsi", "floordivsi", "ceildivsi"]
    shifts = ["shli", "shrsi", "shrui"]
    for names, a, b, message in [
        ([*signed, "divui", "remui"], 5, 0, "divides by zero"),
        (signed, limits.min, -1, "divides the lowest integer by -1"),
        (shifts, 1, limits.bits, "shifts by its type's width"),
        (shifts, 1, -1, "shifts by its type's width"),
    ]:
        for name in names:
            with pytest.raises(CannError, match=message):
                apply(f"arith.{name}", element, *np.array([[a], [b]], limits.dtype))
    one, last = np.array([[1], [limits.bits - 1]], limits.dtype)
    assert apply("arith.shli", element, one, last) == limits.min


@pytest.mark.parametrize(
    ("name", "result", "fitting", "others"),
    [
        ("fptosi", "i8", [-128.9, 127.9], [-129, 128]),
        ("fptosi", "i32", [-(2**31), 2**31 - 128], [-(2**31) - 256, 2**31]),
        ("fptosi", "i64", [-(2**63), 2**63 - 2**39], [-(2**63) - 2**40, 2**63]),
        ("fptoui", "i8", [-0.9, 255.9], [-1, 256]),
        ("fptoui", "i64", [0, 2**64 - 2**40], [-1, 2**64]),
    ],
)
def test_a_conversion_that_overflows_is_a_fault(name, result, fitting, others):
    actual = apply(f"arith.{name}", "f32", np.float32(fitting), result=result)
    actual = actual.view(f"u{actual.itemsize}") if name == "fptoui" else actual
    assert actual.tolist() == list(map(int, fitting))
    for x in *others, np.nan, np.inf, -np.inf:
        with pytest.raises(CannError, match="a float that does not fit"):
            apply(f"arith.{name}", "f32", np.float32([x]), result=result)


@pytest.mark.parametrize("name", ["maximumf", "minimumf", "maxnumf", "minnumf"])
def test_of_two_zeros_the_second_is_the_extreme(name):
    zeros = np.float32([0, -0.0])
    assert np.signbit(apply(f"arith.{name}", "f32", zeros, -zeros)).tolist() == [True, False]


@pytest.mark.parametrize(
    ("predicate", "name"), list(enumerate(["eq", "ne", *["lt", "le", "gt", "ge"] * 2]))
)
def test_integer_comparisons(predicate, name):
    a, b = edge_pairs("i32")
    actual = apply(
        "arith.cmpi", "i32", a, b, result="i1", attributes=f"predicate = {predicate} : i64"
    )
    dtype = np.uint32 if predicate >= 6 else np.int32
    assert_same(actual, getattr(operator, name)(a.astype(dtype), b.astype(dtype)))


@pytest.mark.parametrize("predicate", range(16))
def test_float_comparisons(predicate):
    a, b = np.float32(list(itertools.product([-1, 0, -0.0, 2, np.nan], repeat=2))).T
    unordered = np.isnan(a + b)
    ordered = [a == b, a > b, a >= b, a < b, a <= b, (a != b) & ~unordered]
    expected = [a < a, *ordered, ~unordered, *(x | unordered for x in ordered), unordered, ~(a < a)]
    actual = apply(
        "arith.cmpf", "f32", a, b, result="i1", attributes=f"predicate = {predicate} : i64"
    )
    assert_same(actual, expected[predicate])


@pytest.mark.parametrize("element", ["f32", "f16", "bf16"])
@pytest.mark.parametrize(
    ("name", "oracle"),
    {
        "arith.addf": np.add,
        "arith.subf": np.subtract,
        "arith.mulf": np.multiply,
        "arith.divf": np.divide,
        "arith.maximumf": np.maximum,
        "arith.minimumf": np.minimum,
        "arith.maxnumf": np.fmax,
        "arith.minnumf": np.fmin,
        "arith.negf": np.negative,
        "math.absf": np.abs,
        "math.sqrt": np.sqrt,
    }.items(),
)
def test_float_arithmetic(element, name, oracle):
    operands = sample(element, (oracle.nin, 300))
    assert_same(apply(name, element, *operands), oracle(*operands))


@pytest.mark.parametrize(
    ("name", "source", "result", "oracle"),
    [
        ("extsi", "i8", "i64", lambda x: x),
        ("extsi", "i1", "i32", lambda x: -x.astype(int)),
        ("extui", "i1", "i32", lambda x: x),
        ("extui", "i16", "i32", lambda x: x.view(np.uint16)),
        ("trunci", "i64", "i16", lambda x: x),
        ("trunci", "i32", "i1", lambda x: x & 1),
        ("index_cast", "index", "i32", lambda x: x),
        ("bitcast", "f32", "i32", lambda x: x.view(np.int32)),
        ("sitofp", "i64", "f32", lambda x: x),
        ("uitofp", "i32", "f32", lambda x: x.view(np.uint32)),
        ("truncf", "f32", "f16", lambda x: x),
        ("extf", "bf16", "f32", lambda x: x),
    ],
)
def test_conversions(name, source, result, oracle):
    x = sample(source, (300,))
    assert_same(apply(f"arith.{name}", source, x, result=result), oracle(x).astype(DTYPES[result]))


@pytest.mark.parametrize(
    ("name", "results", "oracle"),
    [
        (
            "apply",
            "-s0 + s1 * 3 - (s1 floordiv 9) * 9 + 1",
            lambda a, b: 1 - a + 3 * b - b // 9 * 9,
        ),
        ("apply", "((s0 - s1 * 2) floordiv 8) mod 2", lambda a, b: (a - 2 * b) // 8 % 2),
        ("apply", "s0 mod 7 - s1 ceildiv 5", lambda a, b: a % 7 + -b // 5),
        ("apply", "s0 * s1 * -2", lambda a, b: -2 * a * b),
        ("min", "s0 * -4 + 10, 4, s1", lambda a, b: np.minimum(10 - 4 * a, b).clip(max=4)),
        ("max", "s0, s1", np.maximum),
    ],
)
def test_affine_maps(name, results, oracle):
    a, b = np.random.default_rng(0).integers(-50, 50, (2, 200))
    definition = f"#map = affine_map<()[s0, s1] -> ({results})>"
    actual = apply(f"affine.{name}", "index", a, b, attributes="map = #map", affine_map=definition)
    assert_same(actual, oracle(a, b))


def run_lines(text, n):
    """`text` computes %out, an i64, from %n and the constants %c0 to %c3."""
    kernel = KernelWriter("*i64", "i64")
    for i in range(4):
        kernel.lines.append(f'%c{i} = "arith.constant"() <{{value = {i} : i64}}> : () -> i64')
    kernel.lines += text.replace("%n", "%arg1").splitlines()
    target = kernel.window(kernel.arguments[0], [1])
    kernel.op("memref.store", Ssa("%out", "i64"), target, kernel.constant(0))
    out = np.zeros(1, np.int64)
    launch(kernel.binary(), out, np.int64(n))
    return out[0]


@pytest.mark.parametrize(("n", "expected"), [(0, 0), (1, 1), (10, 55)])
def test_carried_values_change_all_at_once(n, expected):
    fibonacci = """
        %r:2 = "scf.for"(%c0, %n, %c1, %c1, %c0) ({
        ^bb0(%i: i64, %b: i64, %a: i64):
          %sum = "arith.addi"(%a, %b) : (i64, i64) -> i64
          "scf.yield"(%sum, %b) : (i64, i64) -> ()
        }) : (i64, i64, i64, i64, i64) -> (i64, i64)
        %out = "arith.addi"(%r#1, %c0) : (i64, i64) -> i64
    """
    assert run_lines(fibonacci, n) == expected


def test_a_value_lifted_out_of_a_loop_that_never_runs_is_still_computed():
    text = """
        %r = "scf.for"(%c3, %n, %c1, %c0) ({
        ^bb0(%i: i64, %a: i64):
          %inside = "arith.muli"(%n, %c3) : (i64, i64) -> i64
          "scf.yield"(%inside) : (i64) -> ()
        }) : (i64, i64, i64, i64) -> i64
        %out = "arith.muli"(%n, %c3) : (i64, i64) -> i64
    """
    assert [run_lines(text, n) for n in (5, 2)] == [15, 6]


@pytest.mark.parametrize(("n", "expected"), [(0, 0), (2, 1)])
def test_a_loop_that_never_runs_does_not_divide(n, expected):
    text = """
        %out = "scf.for"(%c0, %n, %c1, %c0) ({
        ^bb0(%i: i64, %a: i64):
          %inside = "arith.divsi"(%c3, %n) : (i64, i64) -> i64
          "scf.yield"(%inside) : (i64) -> ()
        }) : (i64, i64, i64, i64) -> i64
    """
    assert run_lines(text, n) == expected


def test_a_counter_on_the_stack():
    text = """
        %cell = "memref.alloca"() : () -> memref<1xi64>
        "memref.store"(%c2, %cell, %c0) : (i64, memref<1xi64>, index) -> ()
        %before = "memref.load"(%cell, %c0) : (memref<1xi64>, index) -> i64
        "scf.for"(%c0, %n, %c1) ({
        ^bb0(%i: i64):
          %old = "memref.load"(%cell, %c0) : (memref<1xi64>, index) -> i64
          %new = "arith.muli"(%old, %c3) : (i64, i64) -> i64
          "memref.store"(%new, %cell, %c0) : (i64, memref<1xi64>, index) -> ()
          "scf.yield"() : () -> ()
        }) : (i64, i64, i64) -> ()
        %after = "memref.load"(%cell, %c0) : (memref<1xi64>, index) -> i64
        %out = "arith.subi"(%after, %before) : (i64, i64) -> i64
    """
    assert [run_lines(text, n) for n in (0, 4)] == [0, 2 * 3**4 - 2]


@pytest.mark.parametrize(("n", "expected"), [(1, 0), (27, 111)])
def test_while_and_if(n, expected):
    collatz = """
        %r:2 = "scf.while"(%n, %c0) ({
        ^bb0(%x: i64, %steps: i64):
          %go = "arith.cmpi"(%x, %c1) <{predicate = 1 : i64}> : (i64, i64) -> i1
          "scf.condition"(%go, %steps, %x) : (i1, i64, i64) -> ()
        }, {
        ^bb0(%count: i64, %z: i64):
          %odd = "arith.trunci"(%z) : (i64) -> i1
          %y = "scf.if"(%odd) ({
            %triple = "arith.muli"(%z, %c3) : (i64, i64) -> i64
            %up = "arith.addi"(%triple, %c1) : (i64, i64) -> i64
            "scf.yield"(%up) : (i64) -> ()
          }, {
            %down = "arith.divsi"(%z, %c2) : (i64, i64) -> i64
            "scf.yield"(%down) : (i64) -> ()
          }) : (i1) -> i64
          %more = "arith.addi"(%count, %c1) : (i64, i64) -> i64
          "scf.yield"(%y, %more) : (i64, i64) -> ()
        }) : (i64, i64) -> (i64, i64)
        %out = "arith.addi"(%r#0, %c0) : (i64, i64) -> i64
    """
    assert run_lines(collatz, n) == expected


@pytest.mark.parametrize("checking", [False, True])
def test_a_loop_that_tallies(checking):
    def tally(values):
        bench = Bench()
        places, counts = bench.put("i32", values), bench.put("i32", np.ones(9, np.int32))
        amount = bench.constant(3, "i32")
        with bench.loop(bench.constant(len(values))) as i:
            place = bench.op("memref.load", places, i, result="i32")
            place = bench.op("arith.index_cast", place, result="index")
            old = bench.op("memref.load", counts, place, result="i32")
            bench.op(
                "memref.store", bench.op("arith.addi", old, amount, result="i32"), counts, place
            )
        return bench.run(counts, checking=checking)

    values = np.random.default_rng(0).integers(0, 9, 500, np.int32)
    np.testing.assert_array_equal(tally(values), 1 + 3 * np.bincount(values))
    with pytest.raises(CannError, match="outside the on-chip buffer"):
        tally(np.int32([1, 2, 1 << 20]))
