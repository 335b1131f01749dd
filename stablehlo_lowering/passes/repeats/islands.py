"""Cuts a graph into islands, at values that no pass and no fusion would look through.

The cuts depend only on the operations nearby, so layers that are alike are cut alike. Any choice
of cuts gives a right program. A poor one costs an array in memory, or leaves nothing repeated.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import chain

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.addressing.strided import inverse_of
from stablehlo_lowering.ir.graph import Graph, Op, Value, base

PRODUCT = "stablehlo.dot_general"
_BARRIER = "stablehlo.optimization_barrier"
_EXPONENTIALS = ("exponential", "exp2")


class Islands:
    """Each island is named by one of its operations.

    `home` gives an operation's island, or None if it serves several. `members` gives each island's
    operations, in order. `leaving` has the values that are used outside their own island.

    What no product of matrices leads to is *preparation*: masks, random numbers, casts of weights.
    It never joins two islands, but goes to the one that uses it.
    """

    def __init__(self, graph: Graph) -> None:
        self.results = set(graph.results)
        self.home: dict[Op, Op | None] = {}
        self._uses = Counter(chain.from_iterable(op.operands for op in graph.ops))
        self._depth: dict[Value, int] = {}  # The most products on a way to it. Not for preparation.
        self._uncut: set[Value] = set()
        self._cuts: list[tuple[Value, Op]] = []
        for op in graph.ops:
            sources = [x for x in op.operands if x in self._depth]
            if sources or op.effect or (op.name == PRODUCT and _contracts(op)):
                self._place(op, sources)
        self.home = {op: self._leader(op) for op in self.home}
        self.leaving = {x for x, user in self._cuts if self.home[user] is not self._home_of(x)}
        # The order in which parts send and receive. Preparation never has to wait for a part.
        ordered = sorted(graph.ops, key=self.home.__contains__)
        self.turn: dict[Op | None, int] = {op: turn for turn, op in enumerate(ordered)}
        self._place_preparation(graph)
        self.members: dict[Op, list[Op]] = defaultdict(list)
        for op in ordered:
            if (home := self.home.get(op)) is not None:
                self.members[home].append(op)

    def is_preparation(self, value: Value) -> bool:
        return value not in self._depth

    def in_order(self, values: Iterable[Value]) -> list[Value]:
        """Results of operations, in the order in which they are handed over."""
        return sorted(values, key=lambda x: (self.turn[x.op], x.op.results.index(x) if x.op else 0))

    def _home_of(self, value: Value) -> Op | None:
        return value.op and self._leader(value.op)

    def _leader(self, op: Op) -> Op | None:
        """Follows `home` to its end, as in a union-find."""
        leader = self.home[op]
        while leader is not None and (further := self.home[leader]) is not leader:
            self.home[op] = leader = further
        return leader

    def _place(self, op: Op, sources: list[Value]) -> None:
        """Joins an operation to the islands of those of its operands that are not cut."""
        depth = max([self._depth[x] for x in sources], default=0) + (op.name == PRODUCT)
        for result in op.results:
            self._depth[result] = depth
        # Attention must see the whole of its scores, and a product its quantised weights.
        inherits = op.name != PRODUCT and not self._uncut.isdisjoint(sources)
        if inherits or op.name in _EXPONENTIALS or _dequantises(op):
            self._uncut.update(op.results)

        homes = [self._home_of(x) for x in sources]
        # A total over many islands, such as the norm of all gradients, belongs to none of them.
        is_of_numbers = op.name == "view" or not any(x.shape for x in op.operands)
        if is_of_numbers and (None in homes or len(set(homes)) > 1) and not op.effect:
            self.home[op] = None
            self._cuts += [(x, op) for x in sources]
            return
        leader = None
        for x, home in zip(sources, homes, strict=True):
            if home is None or self._is_cut(x, op, depth):
                self._cuts.append((x, op))
            elif leader is None:
                leader = home
            else:
                self.home[home] = leader
        self.home[op] = leader or op

    def _is_cut(self, x: Value, user: Op, depth: int) -> bool:
        if user.name == "add":  # A residual connection, which passes by a product.
            is_stored = self._depth[x] < depth and self._uses[x] > 1
        elif user.name == PRODUCT:
            is_stored = _is_read_as_it_lies(x, user)
        else:
            is_stored = user.name == _BARRIER
        return is_stored and x not in self._uncut and _is_worth_storing(base(x))

    def _place_preparation(self, graph: Graph) -> None:
        home = self.home
        home.update((x.op, None) for x in graph.results if x.op and x not in self._depth)
        for op in reversed(graph.ops):
            own = home[op]
            for x in op.operands:
                if x.op and x not in self._depth and home.setdefault(x.op, own) is not own:
                    home[x.op] = None


def _contracts(product: Op) -> bool:
    """Whether it sums. An outer product may well be preparation, as a table of angles is."""
    axes = product["dot_dimension_numbers"]["lhs_contracting_dimensions"]
    return math.prod(product.operands[0].shape[axis] for axis in axes) > 1


def _dequantises(op: Op) -> bool:
    if op.name != "convert" or (dtype := op.operands[0].dtype) == dtypes.BOOL:
        return False
    return dtype.itemsize == 1 or dtypes.is_integer(dtype)


def _is_read_as_it_lies(x: Value, product: Op) -> bool:
    """Whether the operand is a plain matrix: its summed axes are its first or its last."""
    numbers, side = product["dot_dimension_numbers"], "lhs" if x is product.operands[0] else "rhs"
    summed = numbers[f"{side}_contracting_dimensions"]
    ends = tuple(range(len(summed))), tuple(range(x.rank - len(summed), x.rank))
    return summed in ends and not numbers["lhs_batching_dimensions"]


def _is_worth_storing(x: Value) -> bool:
    """Whether storing it loses nothing. Users look through widenings, and most views."""
    if op := x.made_by("view"):
        inverse = inverse_of(x) if op.operands[0].made_by(PRODUCT) else None
        return inverse is not None and len(inverse.runs) > 2
    if op := x.made_by("convert"):
        return op.operands[0].dtype.itemsize > x.dtype.itemsize > 1
    return dtypes.is_float(x.dtype)
