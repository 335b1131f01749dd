"""HCCL's calls among groups of devices, with the pieces in JAX's order.

HCCL splits and joins buffers along their first axis, by rank. Across hosts a communicator's ranks
are sorted, and the pieces are then put in that order before a call and back in JAX's after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Type, Value, constant
from stablehlo_lowering.program import Collective
from stablehlo_lowering.target import Target

Groups = tuple[tuple[int, ...], ...]


class Peers:
    """The groups of one collective, as lists of partition ids in JAX's order."""

    def __init__(self, groups: Groups, target: Target) -> None:
        self._groups = groups
        self._ranked = tuple(map(target.in_rank_order, groups))
        self._partitions = len(target.seats)

    @property
    def size(self) -> int:
        return max(map(len, self._groups), default=1)

    def gather(self, x: Value) -> Value:
        """Stacks the `x` of every member."""
        stack = hccl_call("all_gather", x, (self.size, *x.shape), self._ranked)
        return self._reordered(stack, self._ranked, self._groups)

    def exchange(self, stack: Value) -> Value:
        """Sends each member one piece of the stack, and stacks what they send."""
        stack = self._reordered(stack, self._groups, self._ranked)
        stack = hccl_call("all_to_all", stack, stack.shape, self._ranked)
        return self._reordered(stack, self._ranked, self._groups)

    def reduce(self, kind: str, reduction: str, stack: Value) -> Value:
        """The stack has one piece for "all_reduce", and one per member for "reduce_scatter"."""
        if kind == "reduce_scatter":
            stack = self._reordered(stack, self._groups, self._ranked)
        return hccl_call(kind, stack, stack.shape[1:], self._ranked, reduction)

    def _reordered(self, stack: Value, given: Groups, wanted: Groups) -> Value:
        if given == wanted:
            return stack
        # Groups may need different orders, so each device looks up its own.
        orders: dict[tuple[int, ...], int] = {}  # Each with its row in the table.
        rows = np.zeros(self._partitions, np.int32)
        for old, new in zip(given, wanted, strict=True):
            position = {member: at for at, member in enumerate(old)}
            rows[list(new)] = orders.setdefault(tuple(position[x] for x in new), len(orders))
        table = np.array(list(orders), np.int32)
        if len(table) == 1:
            return _pieces(stack, constant(table[0]))
        own = ops.reshape(ops.convert(ops.partition_id(), table.dtype), (1,))
        order = _pieces(constant(table), _pieces(constant(rows), own))
        return _pieces(stack, ops.reshape(order, (self.size,)))


def _pieces(stack: Value, indices: Value) -> Value:
    """`stack[indices]`."""
    shape = (indices.size, stack.size // stack.shape[0])
    rows = ops.reshape(stack, (stack.shape[0], shape[1]))
    starts = {0: (ops.broadcast(indices, shape, [0]), stack.shape[0] - 1)}
    picked = ops.lookup(rows, shape, [None, (1, 1)], starts)
    return ops.reshape(picked, (indices.size, *stack.shape[1:]))


def hccl_call(
    kind: Any,
    x: Value,
    shape: Sequence[int],
    groups: Groups,
    reduction: Any = None,
    initial: Value | None = None,
) -> Value:
    """One HCCL call. Any type can be moved; only some can be reduced."""
    result = Type(tuple(shape), x.dtype)
    count = x.size // len(groups[0]) if kind in ("reduce_scatter", "all_to_all") else x.size
    places = ops.operand_address(0), ops.result_address(0)
    step = Collective("", kind, *places, count, x.dtype.name, reduction, groups)
    operands, in_place = ([x], {}) if initial is None else ([x, initial], {0: 1})
    return ops.call_step(step, operands, [result], in_place=in_place, effect=True)[0]
