"""Ranges and affine forms against NumPy, on random integer arithmetic that often wraps around."""

import operator
import random

import numpy as np
import pytest

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.affine import Affine, Integers
from stablehlo_lowering.ir.graph import Type, constant, trace

TYPES = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
I8, I32, I64, U8 = map(np.dtype, ("int8", "int32", "int64", "uint8"))
SHAPE = (4, 6)
SCALAR_RANGE = (-3, 100)


def random_number(rng, dtype):
    info = np.iinfo(dtype)
    number = rng.choice([0, 1, 2, 3, 7, 50, -1, -5, info.max, info.max - 3, info.min, 1 << 31])
    return np.array(number % 2**64, np.uint64).astype(dtype)


def random_pair(rng, dtype, depth, scalar, seen):
    """An array of SHAPE in the graph being traced, and its contents. `seen` collects all such."""

    def child(dtype=dtype):
        return random_pair(rng, dtype, depth - 1, scalar, seen)

    leaves = ["iota", "flat", "number", "table", "scalar"]
    inner = ["arithmetic"] * 5 + ["convert", "negate", "view", "select", "extreme", "shift"]
    match rng.choice(inner if depth else leaves):
        case "iota":
            axis = rng.randrange(2)
            pair = ops.iota(SHAPE, axis, dtype), np.indices(SHAPE)[axis].astype(dtype)
        case "flat":
            x = ops.slice_axis(ops.iota([300], 0, dtype), 0, 10, 298, 12)
            pair = ops.reshape(x, SHAPE), np.arange(10, 298, 12).astype(dtype).reshape(SHAPE)
        case "number":
            number = random_number(rng, dtype)
            pair = ops.full(SHAPE, number, dtype), np.full(SHAPE, number)
        case "table":
            table = np.arange(24, dtype=dtype).reshape(SHAPE) * random_number(rng, dtype)
            table[rng.randrange(4), rng.randrange(6)] ^= rng.randrange(2)
            pair = constant(table), table
        case "scalar":
            x = ops.full(SHAPE, ops.convert(scalar[0], dtype), dtype)
            pair = x, np.full(SHAPE, scalar[1]).astype(dtype)
        case "arithmetic":
            function = rng.choice([operator.add, operator.add, operator.sub, operator.mul])
            pair = tuple(map(function, child(), child()))
        case "convert":
            x, array = child(rng.choice(TYPES))
            pair = ops.convert(x, dtype), array.astype(dtype)
        case "negate":
            pair = tuple(-x for x in child())
        case "view":
            x, array = child()
            pair = rng.choice(
                [
                    (ops.reverse(x, [1]), array[:, ::-1]),
                    (ops.reshape(ops.transpose(x, [1, 0]), SHAPE), array.T.reshape(SHAPE)),
                    (ops.broadcast(ops.slice_axis(x, 0, 2, 3), SHAPE, [0, 1]), array[[2] * 4]),
                    (ops.view(x, SHAPE, [3, 1], [None, None]), np.full(SHAPE, array[3, 1])),
                ]
            )
        case "select":
            (x, a), (y, b), (z, c) = child(), child(), child()
            pair = ops.select(x < y, z, x), np.where(a < b, c, a)
        case "extreme":
            (x, a), (y, b) = child(), child()
            pair = rng.choice([(x.maximum(y), np.maximum(a, b)), (x.minimum(y), np.minimum(a, b))])
        case "shift":
            (x, a), count = child(), rng.randrange(8)
            pair = x >> count, (a.view(f"u{dtype.itemsize}") >> count).view(dtype)
    seen.append((*pair, depth))
    return pair


def elements(form, shape, arrays):
    """The form in Python's integers, which do not wrap."""
    positions = np.indices(shape).astype(object)
    total = np.full(shape, form.constant, object)
    for term, factor in form.terms.items():
        total += factor * (positions[term] if isinstance(term, int) else arrays(term))
    return total


def check_random_graph(seed):
    """Gives how many results of arithmetic had an exact form, and how many only a wrapping one."""
    rng, seen, counts = random.Random(seed), [], np.zeros(2, int)
    number = rng.choice([*SCALAR_RANGE, 0, 17])

    def check(parameter):
        random_pair(rng, rng.choice(TYPES), 3, (parameter, number), seen)
        integers, contents = Integers(), {x: array for x, array, _ in seen}
        integers[parameter] = SCALAR_RANGE

        def scalar(term):
            if term is parameter:
                return number
            if term.made_by("convert"):
                return int(np.array(number).astype(term.dtype))
            return int(contents[term.op.operands[0]][term.op["starts"]])

        for x, array, depth in seen:
            low, high = integers[x]
            assert low <= int(array.min()) and int(array.max()) <= high, seed
            for shape in SHAPE, (2, 2, 3, 2), (24,):
                expected = array.reshape(shape).astype(object)
                exact, wrapping = integers.exact(x, shape), integers.wrapping(x, shape)
                if exact:
                    assert (elements(exact, shape, scalar) == expected).all(), seed
                if wrapping:
                    error = elements(wrapping, shape, scalar) - expected
                    assert not (error % 2 ** (8 * x.dtype.itemsize)).any(), seed
                    counts[0 if exact else 1] += depth > 0
        return []

    trace(check, [Type((), I32)])
    return counts


def test_every_claim_holds_on_random_graphs():
    exact, only_wrapping = sum(map(check_random_graph, range(500)))
    assert exact > 1000 and only_wrapping > 500  # An analysis that says nothing is right too.


def traced(function):
    return trace(lambda n: [function(n)], [Type((), I32)]).results[0]


def rows(dtype=I32):
    return ops.iota(SHAPE, 0, dtype)


def wrapped_index(i):
    return ops.select(i < 0, i + 9, i)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda _: 5 - rows() * 2 + ops.iota(SHAPE, 1), Affine(5, {0: -2, 1: 1})),
        (lambda _: wrapped_index(rows() * 3), Affine(0, {0: 3})),
        (lambda _: ops.reshape(ops.iota([24], 0), SHAPE), Affine(0, {0: 6, 1: 1})),
        (lambda _: constant(np.arange(24).reshape(SHAPE).T * 2), Affine(0, {0: 2, 1: 12})),
        (lambda n: (rows() + n) - n, Affine(0, {0: 1})),  # Wrapping there and back cancels.
        (lambda _: rows(U8) * 85, Affine(0, {0: 85})),  # It ends at 255.
        (lambda _: rows(U8) * 86, None),
        (lambda _: ops.convert(rows(I8) * 50, I32), None),  # Widening does not undo a wrap.
        (lambda _: ops.convert(rows() * 50, I8), None),
        (lambda _: wrapped_index(rows() - 1), None),
        (lambda _: rows() * rows(), None),
        (lambda n: rows() + n, None),  # `n` may be the greatest int32.
        (lambda _: ops.reshape(rows(), [24]), None),
        (lambda _: ops.convert(ops.convert(rows(), np.dtype(bool)), I32), None),
        (lambda _: ops.convert(ops.convert(rows(), np.dtype("float16")) * 999, I32), None),
    ],
)
def test_exact_forms_and_near_misses(function, expected):
    assert Integers().exact(traced(function)) == expected


def test_low_bits_survive_a_wider_type():
    x = traced(lambda n: ops.convert(ops.convert(rows() + n, I64) * 2, I32))
    form = Integers().wrapping(x)
    assert form.steps == {0: 2} and [*form.scalars.values()] == [2]
    assert Integers().wrapping(x.op.operands[0]) is None


def test_a_long_chain_does_not_exhaust_the_stack():
    x = traced(lambda _: sum([1] * 3000, rows()))
    low, high = Integers()[x]
    assert low <= 3000 and high >= 3003
    assert Integers().exact(x) in (None, Affine(3000, {0: 1}))
