"""Top-k, which sorts as little as it can. The first of equal elements wins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Value
from stablehlo_lowering.ir.regions import plain_comparison
from stablehlo_lowering.ir.sizes import ceil_divide, ceil_power
from stablehlo_lowering.kernels.sort.keys import as_rows, decode, encode, from_rows, take
from stablehlo_lowering.kernels.sort.network import sort_by_network
from stablehlo_lowering.kernels.sort.unit_plan import sort_by_keys, suits_sort_unit
from stablehlo_lowering.target import Target, current_target

# Rounds share one kernel while their rows fit the buffer. A long one pays only for many elements.
_FEW_ROUNDS, _MAX_ROUNDS, _MANY = 4, 8, 1 << 17
_MAX_ROUND_LANES = 4096
_MIN_GROUP, _MAX_GROUP = 8, 4096
_GROUP_COST = 40  # Elements that are sorted while one group is fetched.
_MIN_SPARED = 3000  # Elements that a core sorts while the extra launches start.


def exact(op: Op) -> Sequence[Value]:
    target = current_target()
    (x,) = op.operands
    axis = x.rank - 1
    is_largest = op.attrs.get("mhlo.attributes", op.attrs).get("largest", True)
    return _best([x, ops.iota(x.shape, axis)], axis, op.results[0].shape[axis], is_largest, target)


def approximate(op: Op) -> Sequence[Value]:
    """The exact answer, which meets any recall target."""
    target = current_target()
    operands, axis = op.operands[: len(op.results)], op["mhlo.backend_config"]["reduction_dim"]
    if not (direction := plain_comparison(op.regions[0])):
        raise op.unsupported("its comparator must be one comparison of the first operand")
    return _best(operands, axis, op.results[0].shape[axis], direction in ("GT", "GE"), target)


def _best(
    operands: Sequence[Value], axis: int, count: int, is_largest: bool, target: Target
) -> list[Value]:
    x, *others = operands
    key, positions = _least(
        as_rows(x, axis), lambda x: ~encode(x) if is_largest else encode(x), count, target
    )
    values = decode(from_rows(~key if is_largest else key, x.shape, axis), x.dtype)
    return [values, *(take(y, positions, axis) for y in others)]


def _least(
    x: Value, key_of: Callable[[Value], Value], count: int, target: Target
) -> Sequence[Value]:
    """The `count` least keys of each row, in order, and their positions."""
    rows, length = x.shape
    size = min(ceil_power(math.isqrt(length // count)), _MAX_GROUP)
    groups, has_tail = length // size, length % size > 0
    # What pruning would spare the busiest core, in elements to sort.
    spared = (length - groups - count * (size + _GROUP_COST)) * ceil_divide(
        rows, target.vector_cores
    )
    is_by_rounds = count <= (_MAX_ROUNDS if x.size >= _MANY else _FEW_ROUNDS)
    if count == 1 or (is_by_rounds and count * length <= _MAX_ROUND_LANES):
        return _least_by_rounds(key_of(x), count)
    if size < _MIN_GROUP or spared < _MIN_SPARED:
        return _first(key_of(x), count, target)

    # They all lie in the `count` groups that have the least minima, or after the last whole group.
    grouped = ops.view(x, (rows, groups, size), (0, 0), [(0, 1), (1, size), (1, 1)])
    minima, chosen = ops.reduce(key_of(grouped), "minimum", [2]), count + has_tail
    _, best = _least(minima, lambda x: x, chosen, target)
    if has_tail:
        best = ops.select(ops.iota(best.shape, 1) < count, best, groups)
    best, _ = _first(best, chosen, target)  # A stable sort of their elements then breaks ties.

    shape = (rows, chosen, size)
    starts = ops.broadcast(best * size, shape, (0, 1))
    key = key_of(ops.lookup(x, shape, [(0, 1), None, (1, 1)], {1: (starts, length - size)}))
    if has_tail:  # Its window overlaps the group before it.
        is_repeated = ops.iota(shape, 2) < starts - (length - size)
        key = ops.select(is_repeated, dtypes.highest(key.dtype), key)
    key, places = _first(ops.reshape(key, (rows, chosen * size)), count, target)
    starts = take(best, places >> size.bit_length() - 1, 1) * size
    return key, starts.minimum(length - size) + (places & size - 1)


def _first(key: Value, count: int, target: Target) -> Sequence[Value]:
    """The same as `_least`, by a stable sort."""
    if suits_sort_unit(key.shape[1], target):
        return sort_by_keys([key], [key, ops.iota(key.shape, 1)], count, target)
    less = ops.scalar_function(lambda a, b: [a < b], [key.dtype] * 2)
    return [ops.slice_axis(x, 1, 0, count) for x in sort_by_network([key], less, keeps_keys=True)]


def _least_by_rounds(key: Value, count: int) -> Sequence[Value]:
    """Takes the first of the least keys that are left, again and again. These reductions fuse."""
    rows, length = key.shape

    def least(x: Value) -> Value:
        return ops.broadcast(ops.reduce(x, "minimum", [1]), key.shape, [0])

    columns, found = ops.iota(key.shape, 1), []
    for _ in range(count):
        first = least(ops.select(key.eq(least(key)), columns, length))
        found.append(
            [ops.reshape(ops.slice_axis(x, 1, 0, 1), (1, rows)) for x in (least(key), first)]
        )
        is_taken = columns.eq(first)
        key = ops.select(is_taken, dtypes.highest(key.dtype), key)
        columns = ops.select(is_taken, length, columns)
    return [ops.transpose(ops.concatenate(x, 0), (1, 0)) for x in zip(*found, strict=True)]
