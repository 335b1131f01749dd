"""The recogniser of counted loops, against running each loop in NumPy."""

import numpy as np
import pytest

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import F32, I8, I32
from stablehlo_lowering.ir.graph import Type, trace
from stablehlo_lowering.ir.loops import Count, Loop


def loop_of(test, advance, start=0, dtype=I32):
    """The carries are `i`, which starts at `start`, and `n`, which starts at 10."""

    def run(unknown):
        first = unknown if start is None else ops.full((), start, dtype)
        return ops.while_loop(test, advance, [first, ops.full((), 10, dtype)])

    return Loop(trace(run, [Type((), dtype)]).ops[-1])


def by_one(i, n):
    return i + 1, n


@pytest.mark.parametrize(
    ("test", "advance", "start"),
    [
        (lambda i, n: i < 7, by_one, 0),
        (lambda i, n: n > i, by_one, 3),
        (lambda i, n: i < n, lambda i, n: (3 + i, n), -4),
        (lambda i, n: i < 95, lambda i, n: (i + n, n), 0),
        (lambda i, n: n < 20, lambda i, n: (i * 2, n + 4), 1),
        (lambda i, n: i < 7, by_one, 9),
        (lambda i, n: i < 127, by_one, -128),
    ],
)
def test_trips_are_those_that_the_loop_takes(test, advance, start):
    carries, trips = (np.int8(start), np.int8(10)), 0
    while test(*carries):
        carries, trips = advance(*carries), trips + 1
    assert loop_of(test, advance, start, I8).trips() == trips


@pytest.mark.parametrize(
    ("test", "advance", "dtype"),
    [
        (lambda i, n: i < 127, lambda i, n: (i + 2, n), I8),  # It wraps from 126 to -128.
        (lambda i, n: i < n, lambda i, n: (i + 2, n + 1), I32),
        (lambda i, n: i < 50, lambda i, n: (i + n, n + 1), I32),
        (lambda i, n: i < 7, lambda i, n: (n + 1, n), I32),
        (lambda i, n: i < 7, lambda i, n: (i + 0, n), I32),
        (lambda i, n: i < 7, lambda i, n: (i + -1, n), I32),
        (lambda i, n: i > 7, by_one, I32),
        (lambda i, n: i * 2 < 7, by_one, I32),
        (lambda i, n: (i < 7) & (n < 7), by_one, I32),
        (lambda i, n: i < 7, by_one, F32),
    ],
)
def test_near_misses_have_no_known_trips(test, advance, dtype):
    assert loop_of(test, advance, dtype=dtype).trips() is None


def test_a_counter_with_an_unknown_start_still_has_its_bound():
    loop = loop_of(lambda i, n: i < n, lambda i, n: (i + 2, n), start=None)
    assert loop.bound() == (0, loop.operands[1])
    assert (loop.steps, loop.counts, loop.trips()) == ({0: 2}, {}, None)


def test_other_carries_may_count_too():
    loop = loop_of(lambda i, n: i < 7, lambda i, n: (i + 1, n + 5))
    assert loop.counts == {0: Count(0, 1), 1: Count(10, 5)}
