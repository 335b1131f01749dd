"""Chooses the order of the axes in which each stretch of elementwise work is done.

A stretch is all elementwise operations and reductions of one shape that feed each other. Whatever
it reads or feeds has an order in memory, and a matrix product has two. The stretch takes the order
that is cheapest to convert to and from those, so that most transposes cancel. A channels-last model
thereby stays channels-first from one library convolution to the next.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.addressing.domain import flat, row_major_strides
from stablehlo_lowering.ir.addressing.index import Axis, Index
from stablehlo_lowering.ir.addressing.strided import Strided, axes_for, inverse_of, window_of
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op, Type, Value, base, replay, rewrite, transform
from stablehlo_lowering.passes.simplify import SIMPLIFY
from stablehlo_lowering.target.chips import BURST_BYTES, LONGEST_ROW

Shape = tuple[int, ...]
Order = tuple[int, ...]  # The axes, from the outermost in memory to the innermost.

_TRANSPOSE_PASSES = 2.0  # What a transpose adds, in passes over the array.
_MANY_REPEATS = 16  # An array that is read so often is small enough to be read in any order.


class _Border(NamedTuple):
    """An array that enters or leaves a stretch, and the orders in which it may lie at no cost."""

    array: Value
    orders: tuple[Order, ...]


def assign_layouts(graph: Graph) -> Graph:
    reordered = _reordered(graph)
    return graph if reordered is graph else rewrite(reordered, SIMPLIFY)


def _reordered(graph: Graph) -> Graph:
    orders = _Chooser(graph).orders()
    if not orders and not graph.has_control_flow:
        return graph

    def change(op: Op, operands: list[Value]) -> Sequence[Value]:
        if op.role is Role.CONTROL:
            return replay(op, operands, regions=[*map(_reordered, op.regions)])
        if (order := orders.get(op)) is None:
            return replay(op, operands)
        operands = [ops.transpose(x, order) for x in operands]
        if op.name == "reduction":
            total = ops.reduce(operands[0], op["kind"], map(order.index, op["axes"]))
            return [_restored(total, [axis for axis in order if axis not in op["axes"]])]
        (result,) = replay(op, operands, [Type(operands[0].shape, op.result.dtype)])
        return [_restored(result, order)]

    return transform(graph, change)


def _restored(x: Value, order: Sequence[int]) -> Value:
    """`x`, whose axes are in `order`, with them in ascending order."""
    return ops.transpose(x, sorted(range(x.rank), key=order.__getitem__))


def _is_flexible(op: Op | None) -> bool:
    works_in_any_order = op is not None and (op.role is Role.ELEMENTWISE or op.name == "reduction")
    return op is not None and works_in_any_order and len(axes_for(op.operands[0].shape)) > 1


def _stretches(graph: Graph) -> list[list[Op]]:
    neighbours: dict[Op, list[Op]] = {op: [] for op in graph.ops if _is_flexible(op)}
    for op in neighbours:
        for x in op.operands:
            if x.op in neighbours and x.role is Role.ELEMENTWISE:
                neighbours[op].append(x.op)
                neighbours[x.op].append(op)
    stretches = []
    while neighbours:
        stretch, pending = [], [next(iter(neighbours))]
        while pending:
            if (op := pending.pop()) in neighbours:
                stretch.append(op)
                pending += neighbours.pop(op)
        stretches.append(stretch)
    return stretches


class _Chooser:
    """Settles the stretches one by one. A later one adapts to the earlier ones."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._settled: dict[Op, Order] = {}
        # By array, each user with its operand. The graph's results have no user.
        self._uses: dict[Value, list[tuple[Op | None, Value]]] = defaultdict(list)
        for op in graph.ops:
            for x in op.operands if op.name != "reshape" else ():
                self._uses[base(x)].append((op, x))
        for x in graph.results:
            self._uses[base(x)].append((None, x))

    def orders(self) -> dict[Op, Order]:
        """The order of each operation that is not done in its own."""
        if not any(op.name == "view" and inverse_of(op.result) for op in self._graph.ops):
            return {}
        for stretch in _stretches(self._graph):
            self._settled |= dict.fromkeys(stretch, self._best_order(stretch))
        return {op: order for op, order in self._settled.items() if order != tuple(sorted(order))}

    def _best_order(self, stretch: list[Op]) -> Order:
        shape, inside = stretch[0].operands[0].shape, set(stretch)
        made = [op.result for op in stretch if op.role is Role.ELEMENTWISE]
        read = {x: None for op in stretch for x in op.operands}.keys() - set(made)
        borders = [y for op in stretch for x in op.operands if x in read for y in self._source(x)]
        borders += [y for x in made for y in self._destinations(x, inside)]
        borders = list(dict.fromkeys(borders))

        def cost(order: Order) -> float:
            return sum(
                x.array.bytes * min(_passes(x.array, order, own) for own in x.orders)
                for x in borders
            )

        # A tie goes to the order of what is read, so that the transpose moves on.
        candidates = [*(order for x in borders for order in x.orders), tuple(range(len(shape)))]
        return min(dict.fromkeys(candidates), key=cost)

    def _source(self, x: Value) -> Iterator[_Border]:
        array, position = base(x), flat(axes_for(x.shape))
        if (view := array.made_by("view")) is not None:
            if view.operands[0].size * _MANY_REPEATS <= x.size:
                return
            if inverse_of(array) is not None:
                array, position = base(view.operands[0]), window_of(view)(position)
        places = [position]
        if array.op in self._settled and array.role is Role.ELEMENTWISE:
            places = [_place(array.shape, self._settled[array.op])(position)]
        elif array.made_by("matmul") and len(self._uses[array]) == 1:
            places.append(_flipped(array.shape)(position))
        yield _Border(x, _orders_of(x.shape, places))

    def _destinations(self, x: Value, inside: set[Op]) -> Iterator[_Border]:
        own = flat(axes_for(x.shape))
        uses = [(user, operand, own) for user, operand in self._uses[x] if user not in inside]
        for user, operand, position in uses:
            if user is not None and user.name == "view" and (inverse := inverse_of(user.result)):
                later = self._uses[user.result]
                # A stretch that is yet to be settled will see what this one has chosen.
                known = [(a, b) for a, b in later if a in self._settled or not _is_flexible(a)]
                uses += [(a, b, inverse(position)) for a, b in known]
                continue
            places = [position]
            if user in self._settled:
                places = [_place(operand.shape, self._settled[user])(position)]
            elif user is not None and user.name == "matmul" and operand.rank > 1:
                places.append(_flipped(operand.shape)(position))
                # The library would copy the order with long rows, so that one is not free.
                rows, columns = operand.shape[-2:]
                if min(rows, columns) <= LONGEST_ROW < max(rows, columns):
                    del places[1 if rows > columns else 0]
            yield _Border(x, _orders_of(x.shape, places))


def _place(shape: Shape, order: Order) -> Strided:
    """Where each element of an array lies, if its axes are kept in `order`."""
    strides = row_major_strides([shape[axis] for axis in order])
    return Strided.of(shape, [strides[order.index(axis)] for axis in range(len(shape))])


def _flipped(shape: Shape) -> Strided:
    rank = len(shape)
    return _place(shape, (*range(rank - 2), rank - 1, rank - 2))


def _orders_of(shape: Shape, places: Sequence[Index]) -> tuple[Order, ...]:
    """The order of each place that only permutes the axes. If none does, their own order."""
    natural, strides = tuple(range(len(shape))), row_major_strides(shape)
    long = {axis: Axis(strides[axis], shape[axis]) for axis in natural if shape[axis] > 1}
    orders = []
    for place in places:
        if place.terms.keys() == set(long.values()):
            ordered = iter(sorted(long, key=lambda axis: -place.terms[long[axis]]))
            orders.append(tuple(next(ordered) if axis in long else axis for axis in natural))
    return tuple(orders) or (natural,)


def _passes(x: Value, order: Order, other: Order) -> float:
    """What it adds to move an array between two orders. Their common last axes move as one run."""
    if order == other:
        return 0
    last_difference = max(at for at in range(x.rank) if order[at] != other[at])
    run = math.prod(x.shape[axis] for axis in order[last_difference + 1 :]) * x.dtype.itemsize
    return min(BURST_BYTES / run, _TRANSPOSE_PASSES)
