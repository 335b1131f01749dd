"""Patterns match every spelling that they promise, and no near miss."""

import pytest

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import BOOL, F32
from stablehlo_lowering.ir.graph import Type, trace
from stablehlo_lowering.ir.patterns import ANY, either, made_by, named, returns

X, Y = named("x"), named("y")


def graph_of(function):
    return trace(lambda a, b: [function(a, b)], [Type((3,), F32)] * 2)


def in_total_order(a, b):
    return ops.apply("compare", a, b, dtype=BOOL, direction="LT", total_order=True)


@pytest.mark.parametrize(
    ("pattern", "function", "matches"),
    [
        (X + Y * 2, lambda a, b: a + b * 2, True),
        (X + Y * 2, lambda a, b: 2 * b + a, True),
        (X + Y * 2, lambda a, b: a + b * 3, False),
        (X + Y * 2, lambda a, b: b + a * 2, False),
        (X - Y, lambda a, b: b - a, False),
        (X * 0, lambda a, b: a * float("nan"), False),
        (X * 0, lambda a, b: a * b, False),
        (X < Y, lambda a, b: b > a, True),
        (X < Y, lambda a, b: b < a, False),
        (X < Y, lambda a, b: a <= b, False),
        (X < Y, in_total_order, False),
        (X.ne(Y), lambda a, b: b.ne(a), True),
        ((X < 0).select(ANY, X), lambda a, b: ops.select(a < 0, a + b, a), True),
        ((X < 0).select(ANY, X), lambda a, b: ops.select(a < 0, a, b), False),
        (either(X - Y, X / Y), lambda a, b: a / b, True),
        (made_by("negate") + Y, lambda a, b: b + -a, True),
        (made_by("add", X), lambda a, b: a + b, False),
        ((X + Y).where(lambda x: x.rank == 2), lambda a, b: a + b, False),
    ],
)
def test_spellings_and_near_misses(pattern, function, matches):
    assert returns(graph_of(function), "xy", [pattern]) == matches


def test_a_later_operand_can_overturn_an_earlier_order():
    graph = graph_of(lambda a, b: (a + b) - b)
    (a, b), (result,) = graph.parameters, graph.results
    found = ((X + Y).named("sum") - X).match(result)
    assert (found["x"], found["y"], found["sum"]) == (b, a, result.op.operands[0])
    assert ((X + Y) - X).match(result, x=a) is None


def test_a_match_without_names_is_true():
    assert made_by("add").match(graph_of(lambda a, b: a + b).results[0])
