"""Unrolls the binary search that JAX's `searchsorted` runs for many queries in one table.

Whatever the data, its steps walk down one tree, whose levels probe known places. So a step looks
only among the 2**level keys of its level. Those are few enough for most steps to share a kernel.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.dtypes import I32
from stablehlo_lowering.ir.graph import Graph, Op, Type, Value, constant, full, replay
from stablehlo_lowering.kernels.sort.keys import encode
from stablehlo_lowering.passes.idioms.constants import repeated, whole_number

_MAX_STEPS = 20  # The tree is among the program's constants.
_MIN_QUERIES = 256
_KEYS_PER_QUERY = 8  # With more, the loop is done sooner than the tree's keys are gathered.


class _Search(NamedTuple):
    """A loop of `steps` trips. The next five are positions among its carries."""

    steps: int
    counter: int
    low: int
    high: int
    table: int
    query: int
    probed: Value  # The table's elements at the middles.
    goes_left: Op  # Compares a function of the query with a function of those.


def replace(loop: Op) -> Sequence[Value] | None:
    if (search := search_of(loop)) is None:
        return None
    results, body, comparison = list(loop.operands), loop.regions[1], search.goes_left
    table, query = results[search.table], results[search.query]
    middles, lows, highs = _tree(table.size, search.steps)
    probed = _take(table, constant(np.concatenate(middles)))
    ours = encode(_applied(comparison.operands[0], body.parameters[search.query], query))
    theirs = encode(_applied(comparison.operands[1], search.probed, probed))

    node = full(query.shape, 0, I32)
    for level in range(search.steps):
        keys = ops.slice_axis(theirs, 0, 2**level - 1, 2 ** (level + 1) - 1)
        (goes_left,) = replay(comparison, [ours, _take(keys, node)], total_order=False)
        node = ops.select(goes_left, node * 2, node * 2 + 1)
    for position, leaves in (search.low, lows), (search.high, highs):
        results[position] = ops.convert(_take(constant(leaves), node), results[position].dtype)
    results[search.counter] = full((), search.steps, results[search.counter].dtype)
    return results


def _tree(length: int, steps: int) -> tuple[list[np.ndarray], np.ndarray, np.ndarray]:
    """The places that each level probes, and the bounds at the leaves. Left comes before right."""
    middles, lows, highs = [], np.array([0], I32), np.array([length], I32)
    for _ in range(steps):
        middles.append(middle := lows + (highs - lows) // 2)
        lows, highs = np.stack([lows, middle], 1).ravel(), np.stack([middle, highs], 1).ravel()
    return middles, lows, highs


def _take(table: Value, indices: Value) -> Value:
    return ops.lookup(table, indices.shape, [None] * indices.rank, {0: (indices, table.size - 1)})


def _applied(result: Value, parameter: Value, argument: Value) -> Value:
    """An elementwise function of `parameter`, computed for an argument of any shape."""

    @cache
    def compute(x: Value) -> Value:
        if x is parameter:
            return argument
        if literal := repeated(x).made_by("constant"):
            return full(argument.shape, replay(literal, [])[0], x.dtype)
        assert x.op is not None
        return replay(x.op, [*map(compute, x.op.operands)], [Type(argument.shape, x.dtype)])[0]

    return compute(result)


def search_of(loop: Op) -> _Search | None:
    if loop.name != "while" or loop.effect or len(loop.results) != len(loop.operands):
        return None
    body = loop.regions[1]
    position = {x: i for i, x in enumerate(body.parameters)}
    changing = [i for i, x in enumerate(body.results) if x is not body.parameters[i]]
    if len(changing) != 3:
        return None
    counter, low, high = changing
    steps, halving = _trips(loop, counter), _halving(body, low, high)
    if halving is None or steps is None or not 0 < steps <= _MAX_STEPS:
        return None
    comparison, middle = halving
    left, right = (_sources(x) for x in comparison.operands)
    if len(left) != 1 or len(right) != 1:
        return None
    (query,), (probed,) = left, right
    table = _probed_table(probed, middle)
    if table is None or not {table, query} <= {x for x, i in position.items() if i not in changing}:
        return None

    dtype = comparison.operands[0].dtype
    is_ordered = dtypes.is_integer(dtype) or (dtypes.is_float(dtype) and comparison["total_order"])
    bounds = [whole_number(loop.operands[i]) for i in (low, high)]
    pays = query.size >= max(_MIN_QUERIES, 2**steps // _KEYS_PER_QUERY)
    if not (is_ordered and pays and bounds == [0, table.size] and 0 < table.size < 2**steps):
        return None
    return _Search(steps, counter, low, high, position[table], position[query], probed, comparison)


def _trips(loop: Op, counter: int) -> int | None:
    """If this carry counts up from 0, and alone ends the loop."""
    condition, body = loop.regions
    test, step = condition.results[0].made_by("compare"), body.results[counter].made_by("add")
    if not (test and step and test["direction"] == "LT"):
        return None
    counts = (
        test.operands[0] is condition.parameters[counter]
        and step.operands[0] is body.parameters[counter]
    )
    by_one = whole_number(loop.operands[counter]) == 0 and whole_number(step.operands[1]) == 1
    return whole_number(test.operands[1]) if counts and by_one else None


def _halving(body: Graph, low: int, high: int) -> tuple[Op, Value] | None:
    """The comparison and the middle, if a trip keeps the half of [low, high] that it picks."""
    lower, upper = (body.results[i].made_by("select") for i in (low, high))
    if not (lower and upper):
        return None
    (verdict, _, middle), start, stop = lower.operands, body.parameters[low], body.parameters[high]
    comparison, total = verdict.made_by("compare"), middle.made_by("add")
    half = total.operands[1].made_by("divide") if total and total.operands[0] is start else None
    span = (
        half.operands[0].made_by("subtract")
        if half and whole_number(half.operands[1]) == 2
        else None
    )
    is_halved = span and span.operands == (stop, start) and lower.operands[1] is start
    is_picked = upper.operands == (verdict, middle, stop)
    return (comparison, middle) if comparison and is_halved and is_picked else None


def _sources(x: Value) -> set[Value]:
    """What `x` is an elementwise function of, apart from scalar constants."""
    found, waiting, seen = set(), [x], set()
    while waiting:
        if (x := waiting.pop()) in seen or (
            repeated(x).made_by("constant") and not repeated(x).shape
        ):
            continue
        seen.add(x)
        if x.op and x.role is Role.ELEMENTWISE:
            waiting += x.op.operands
        else:
            found.add(x)
    return found


def _probed_table(probed: Value, middle: Value) -> Value | None:
    """The table, if `probed` is `table[middle]`."""
    reshape = probed.made_by("stablehlo.reshape")
    gather = (reshape.operands[0] if reshape else probed).made_by("stablehlo.gather")
    if gather is None or probed.shape != middle.shape:
        return None
    (table, indices), numbers = gather.operands, gather["dimension_numbers"]
    column = indices.made_by("stablehlo.broadcast_in_dim")
    is_middle = column and column.operands[0] is middle and indices.shape == (*middle.shape, 1)
    is_in_order = column and column["broadcast_dimensions"] == tuple(range(middle.rank))
    is_plain = (
        table.rank == 1
        and numbers["start_index_map"] == (0,)
        and numbers["index_vector_dim"] == middle.rank
    )
    return table if is_middle and is_in_order and is_plain else None
