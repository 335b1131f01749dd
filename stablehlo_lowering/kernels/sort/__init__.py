"""Sort: compute integer keys once, and move the operands in the order of those."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Graph, Op, Value, replay
from stablehlo_lowering.ir.regions import scalar_region, vectorized
from stablehlo_lowering.kernels.sort.keys import as_rows, decode, encode, from_rows, is_iota, take
from stablehlo_lowering.kernels.sort.network import sort_by_network
from stablehlo_lowering.kernels.sort.unit_plan import sort_by_keys, suits_sort_unit
from stablehlo_lowering.target import current_target


def lower(op: Op) -> Sequence[Value]:
    target = current_target()
    operands, axis = op.operands, op.attrs.get("dimension", -1) % op.operands[0].rank
    keys, less = _split_comparator(scalar_region(op), operands)
    shape = operands[0].shape
    if not keys or shape[axis] == 1:
        return operands
    keys = [as_rows(x, axis) for x in keys]
    ranking = _ranking(less.results[0], less.parameters)
    if not (ranking and suits_sort_unit(shape[axis], target)):
        positions = sort_by_network(keys, less, keeps_keys=False)[-1]
        return [take(x, positions, axis) for x in operands]

    # Beside an iota, as in `argsort`, the others are seldom wanted. Unused lookups are dropped.
    has_iota = any(is_iota(x, axis) for x in operands)
    arrays = [ops.iota(keys[0].shape, 1)] if has_iota else [as_rows(x, axis) for x in operands]
    moved = sort_by_keys([keys[i] for i in ranking], arrays, shape[axis], target)
    if has_iota:
        return [take(x, moved[0], axis) for x in operands]
    return [from_rows(x, shape, axis) for x in moved]


def _ranking(verdict: Value, parameters: Sequence[Value]) -> list[int] | None:
    """The keys from the most significant, if the verdict is `a < b or (a == b and ...)`."""
    count = len(parameters) // 2
    pairs = list(zip(parameters[:count], parameters[count:], strict=True))

    def compared(x: Value, direction: str) -> list[int] | None:
        op = x.made_by("compare")
        if op is None or op["direction"] != direction or op.operands not in pairs:
            return None
        return [pairs.index(op.operands)]

    either = verdict.made_by("or")
    both = either and either.operands[1].made_by("and")
    if either is None or both is None:
        return compared(verdict, "LT")
    first, rest = compared(either.operands[0], "LT"), _ranking(both.operands[1], parameters)
    return first + rest if first and rest and first == compared(both.operands[0], "EQ") else None


def _split_comparator(comparator: Graph, operands: Sequence[Value]) -> tuple[list[Value], Graph]:
    """The keys, which hold all that the comparator computes from one element alone, and what is
    left of it: a function of the left element's keys and then the right one's.
    """
    sides = {x: frozenset([i % 2]) for i, x in enumerate(comparator.parameters)}
    for op in comparator.ops:
        sides[op.result] = frozenset().union(*(sides[x] for x in op.operands))
    rest = [op for op in comparator.ops if len(sides[op.result]) != 1]
    used = (*(x for op in rest for x in op.operands), *comparator.results)
    inputs = tuple(x for x in used if len(sides[x]) == 1)
    # With the same array on both sides, an expression and its mirror image give the same key.
    doubled = [x for x in operands for _ in range(2)]
    arrays = vectorized(Graph(comparator.parameters, comparator.ops, inputs), doubled)
    distinct = list(dict.fromkeys(arrays))
    keys = [encode(x) for x in distinct]

    def less(*parameters: Value) -> list[Value]:
        codes = {
            x: parameters[min(sides[x]) * len(keys) + distinct.index(array)]
            for x, array in zip(inputs, arrays, strict=True)
        }
        values = {x: decode(code, x.dtype) for x, code in codes.items()}
        for op in rest:
            is_ordering = op.name == "compare" and all(x in codes for x in op.operands)
            if is_ordering and (op["total_order"] or not dtypes.is_float(op.operands[0].dtype)):
                (values[op.result],) = replay(
                    op, [codes[x] for x in op.operands], total_order=False
                )
            else:
                (values[op.result],) = replay(op, [values[x] for x in op.operands])
        return [values[x] for x in comparator.results]

    return keys, ops.scalar_function(less, [x.dtype for x in keys] * 2)
