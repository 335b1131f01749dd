"""The body language of fused kernels: what one iteration of a domain loads, computes and stores."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from stablehlo_lowering.ir.addressing import domain as domains
from stablehlo_lowering.ir.addressing.domain import Domain
from stablehlo_lowering.ir.addressing.index import Atom, Axis, Digit, Dynamic, Index
from stablehlo_lowering.ir.addressing.strided import Strided, window_of
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Op, Value, base

MOST_NESTED_DIVISIONS = 2  # In an address. Each one can double its length.
_NOWHERE = Index()


# A tile's length along each of its axes, outermost first.
TileShape = Mapping[Axis, int]


class PackedTile(dict[Axis, int]):
    """A tile that lies in one row, with no padding between its axes. See `packing.py`.

    Its `planes` lie outermost, so that a reduction or a broadcast along them takes whole rows.
    """

    def __init__(self, lengths: TileShape, planes: frozenset[Axis]) -> None:
        super().__init__(lengths)
        self.planes = planes


class TooTangled(Exception):
    """The view that is its argument must be computed first: addresses would grow without bound."""


@dataclass(eq=False, slots=True)
class Expression:
    """One element of `value`.

    `kind` is "load" (from `value` at `index`), "iota" (`index` itself), or the name of the
    operation that makes `value`. `axes` are those that the element varies along, and `sweeps`
    counts the passes over the reduced axes that must end before it is known.
    """

    kind: str
    value: Value
    operands: Sequence[Expression]
    index: Index
    axes: frozenset[Axis]
    sweeps: int

    @property
    def op(self) -> Op:
        assert self.value.op is not None
        return self.value.op

    @property
    def reduces(self) -> bool:
        return self.kind != "load" and self.op.role is Role.REDUCING

    @property
    def inputs(self) -> Sequence[Expression]:
        """Its operands, or for a load the data that says where."""
        return self.operands or self.index.starts


class Piece(NamedTuple):
    """`source`, computed in its own order and placed in `target` through each of `placement`."""

    source: Value
    target: Value
    placement: tuple[Strided, ...] = ()


@dataclass(eq=False, slots=True)
class Store:
    target: Value
    index: Index
    expression: Expression

    @property
    def sweeps(self) -> int:
        return max(x.sweeps for x in (self.expression, *self.index.starts))


@dataclass
class Body:
    """`expressions` has operands before their users. `views` has each inlined view, outer
    ones first, with the index at which it reads; `tangled` has those that needed a division.
    """

    domain: Domain
    stores: list[Store] = field(default_factory=list)
    expressions: list[Expression] = field(default_factory=list)
    views: list[tuple[Value, Index]] = field(default_factory=list)
    tangled: list[Value] = field(default_factory=list)

    @property
    def loads(self) -> list[Expression]:
        return [x for x in self.expressions if x.kind == "load"]

    @property
    def accesses(self) -> list[tuple[Value, Index]]:
        """The array and the index of each load and each store."""
        return [(x.value, x.index) for x in self.loads] + [(x.target, x.index) for x in self.stores]

    @cached_property
    def arrays(self) -> list[Value]:
        return list(dict.fromkeys(x for x, _ in self.accesses))

    @cached_property
    def form(self) -> Hashable:
        """A key that is equal for bodies that do the same to other arrays, as layers do."""
        numbers: dict[object, int] = {x: n for n, x in enumerate([*self.expressions, *self.arrays])}

        def place(index: Index) -> Hashable:
            if not index.starts:
                return index
            return (index.offset, *((atom(x), factor) for x, factor in index.terms.items()))

        def atom(x: Atom) -> Hashable:
            if isinstance(x, Digit):
                return place(x.of), x.divisor, x.modulus
            return (numbers[x.expression], x.limit) if isinstance(x, Dynamic) else x

        def form(x: Expression) -> Hashable:
            own = x.kind, x.value.type, numbers.get(x.value), place(x.index)
            if x.kind == "load":
                return own
            # The results of one fold are computed together.
            maker = numbers.setdefault(x.op, len(numbers)), x.op.results.index(x.value)
            operands = map(numbers.__getitem__, x.operands)
            return (*own, *maker, *operands, *x.op.regions, *x.op.attrs.items())

        stores = (
            (numbers[x.target], x.target.type, place(x.index), numbers[x.expression])
            for x in self.stores
        )
        return (self.domain, *map(form, self.expressions), *stores)

    def sweeps(self) -> tuple[list[tuple[list[Expression], list[Store]]], list[Store]]:
        """The reductions and stores of each pass over the reduced axes, and the stores after."""
        reductions = [x for x in self.expressions if x.reduces]
        wide = [x for x in self.stores if any(axis.reduced for axis in x.index.axes)]
        # The last sweep stores, since an earlier one could overwrite what a later one reads.
        last = max([0, *(x.sweeps for x in reductions), *(x.sweeps + 1 for x in wide)])
        sweeps = [
            ([x for x in reductions if x.sweeps == level], wide if level == last else [])
            for level in range(1, last + 1)
        ]
        return sweeps, [x for x in self.stores if x not in wide]


def lower(pieces: Sequence[Piece], domain: Domain, in_memory: Callable[[Value], bool]) -> Body:
    """The body that stores the pieces, each of which spans the domain or its kept axes."""
    while True:
        lowering = _Lowering(domain, in_memory)
        for piece in pieces:
            lowering.store(piece)
        for position in lowering.cuts:
            domain = domains.cut(domain, position) or domain
        if domain == lowering.body.domain:
            return lowering.body


class _Lowering:
    def __init__(self, domain: Domain, in_memory: Callable[[Value], bool]) -> None:
        self.body = Body(domain)
        self.cuts: list[int] = []
        self._in_memory = in_memory
        self._known: dict[tuple[Value, Index], Expression] = {}

    def store(self, piece: Piece) -> None:
        domain = self.body.domain
        spans_all = piece.source.size == domains.size_of(domain)
        index = domains.flat(domain if spans_all else domains.kept(domain))
        expression = self._element(piece.source, index)
        for window in piece.placement:
            index = self._through(window, index, piece.source)
        self.body.stores.append(Store(piece.target, index, expression))

    def _through(self, window: Strided, position: Index, view: Value) -> Index:
        index = window(position)
        if any(isinstance(atom, Digit) for atom in index.terms):
            self.cuts += domains.helpful_cuts(index)
            if not any(isinstance(atom, Digit) for atom in position.terms):
                self.body.tangled.append(view)
        parts = [(index, 1)]
        for indices, limit, stride in window.dynamic:
            start = self._element(indices, position if indices.size > 1 else _NOWHERE)
            parts.append((Index({Dynamic(start, limit): 1}), stride))
        return Index.sum(parts) if window.dynamic else index

    def _element(self, value: Value, index: Index) -> Expression:
        value = base(value)
        while (view := value.made_by("view", "lookup")) and not self._in_memory(value):
            if view.operands[0].size == 1:  # Most views only repeat a number.
                index = _NOWHERE
            elif index.nested_divisions > MOST_NESTED_DIVISIONS:
                raise TooTangled(value)
            else:
                index = self._through(window_of(view), index, value)
                self.body.views.append((value, index))
            value = base(view.operands[0])
        if (known := self._known.get((value, index))) is not None:
            return known

        op, operands = value.op, []
        kind = "load" if op is None or self._in_memory(value) else op.name
        if op is None or kind in ("load", "iota"):
            axes, sweeps = index.axes, max((x.sweeps for x in index.starts), default=0)
        else:
            inner = domains.flat(self.body.domain) if op.role is Role.REDUCING else index
            for operand in op.operands:
                operands.append(self._element(operand, inner if operand.size > 1 else _NOWHERE))
            axes = frozenset().union(*(x.axes for x in operands))
            sweeps = max((x.sweeps for x in operands), default=0)
            if op.role is Role.REDUCING:
                axes, sweeps = frozenset(domains.kept(self.body.domain)), sweeps + 1
        expression = self._known[value, index] = Expression(
            kind, value, operands, index, axes, sweeps
        )
        self.body.expressions.append(expression)
        return expression
