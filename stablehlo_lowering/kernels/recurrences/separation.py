"""Writes a loop as a kernel's graph of single elements, which every lane runs by itself."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from stablehlo_lowering.ir import in_kernel, ops
from stablehlo_lowering.ir.addressing.index import Axis, Index
from stablehlo_lowering.ir.addressing.strided import Strided, window_of
from stablehlo_lowering.ir.dtypes import I64
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Type, Value, base, full, trace
from stablehlo_lowering.kernels.recurrences.elements import (
    MOST_ELEMENTS,
    Element,
    Inseparable,
    Recipe,
    element,
    recipe_for,
    shift_of,
)

_MOST_RECIPES = 2000
_STILL = Strided(())


class Planar(NamedTuple):
    """An array whose lanes, `stride` apart in it, the kernel finds side by side."""

    array: Value
    stride: int


class Slot(NamedTuple):
    """Where an element lies in one of the kernel's buffers. Its lanes follow it, if it has any."""

    buffer: int
    offset: int
    has_lanes: bool

    def addresses(self, lane: Value, shift: Value | int = 0) -> in_kernel.Addresses:
        offset = full((), shift, I64) + self.offset
        return in_kernel.Addresses(self.buffer, offset, indices=[(lane, 1)] * self.has_lanes)


class Separation:
    """Raises `Inseparable` unless each of so many lanes needs only a few elements of its own.

    A stack is a carry that the loop only writes to. Any other carry is state.
    The kernel has `buffers`, and then a result for each of those that are `changed`.
    """

    def __init__(self, body: Graph, invariants: set[Value], lanes: int) -> None:
        self._body, self._invariants, self._lanes = body, invariants, lanes
        self.buffers: dict[Planar, int] = {}
        self.stacks = stacks_of(body)
        self._state: dict[Element, Element] = {}  # Each with its value after the trip.
        self._writes: list[tuple[Slot, Element, Recipe]] = []
        for carry, result in zip(body.parameters[1:], body.results, strict=False):
            if carry in self.stacks:
                self._write(carry, self.stacks[carry])
            else:
                for index in self._indices(carry):
                    self._state[element(carry, index)] = element(result, index)
        self.state_slots = [*map(self._slot, self._state)]
        self._recipes = self._find_recipes()
        carries = body.parameters[1 : 1 + len(body.results)]
        self.changed = {x: buffer for x, buffer in self.buffers.items() if x.array in carries}
        self.lane_body = trace(self._run_lane, [Type((), I64), ops.COUNTER], Rules())

    def _indices(self, x: Value) -> list[Index]:
        """Lists where one lane's elements are. The lanes are the first run of axes with as many."""
        stride = lane_runs(x.shape).get(self._lanes) if self._lanes > 1 else None
        if x.size > MOST_ELEMENTS * (self._lanes if stride else 1):
            raise Inseparable
        if stride is None:
            return [Index({}, offset) for offset in range(x.size)]
        lane, starts = Axis(1, self._lanes), range(0, x.size, self._lanes * stride)
        return [Index({lane: stride}, start + i) for start in starts for i in range(stride)]

    def _slot(self, x: Element, window: Strided = _STILL) -> Slot:
        offset, stride = x.place.offset, x.lane_stride
        # Blocks of [lanes, stride] are transposed whole, and each lane of a stack has one writer.
        if stride not in (0, 1) or (stride and x.array in self.stacks):
            block = self._lanes * stride
            lengths = [x.array.size, *(step for _, limit, step in window.dynamic if limit)]
            if stride < 0 or offset % block >= stride or any(n % block for n in lengths):
                raise Inseparable
            # Once its block is transposed, each of the `stride` columns is a row of all the lanes.
            column = offset % block
            offset = offset - column + column * self._lanes
        buffer = self.buffers.setdefault(Planar(x.array, max(stride, 1)), len(self.buffers))
        return Slot(buffer, offset, has_lanes=stride != 0)

    def _write(self, stack: Value, update: Op) -> None:
        window, piece = window_of(update), update.operands[1]
        for index in self._indices(piece):
            slot = self._slot(element(stack, window(index)), window)
            self._writes.append((slot, element(piece, index), shift_of(window, Index())))

    def _find_recipes(self) -> dict[Value, dict[Index, Recipe]]:
        recipes: dict[Value, dict[Index, Recipe]] = defaultdict(dict)
        pending = [*self._state.values()]
        pending += [y for _, x, shift in self._writes for y in (x, *shift.sources)]
        count = 0
        while pending:
            x = pending.pop()
            is_given = x in self._state or x.array is self._body.parameters[0]
            if not is_given and x.place not in recipes[x.array]:
                recipes[x.array][x.place] = recipe = self._recipe(x)
                pending += recipe.sources
                if (count := count + 1) > _MOST_RECIPES:
                    raise Inseparable
        return recipes

    def _recipe(self, x: Element) -> Recipe:
        array, index = x
        if not index.terms and (known := ops.literal(array)) is not None:
            return Recipe([], lambda: full((), known.flat[index.offset], array.dtype))
        if not index.terms and array.made_by("iota"):
            return Recipe([], lambda: full((), index.offset, array.dtype))
        if array in self._invariants:
            return self._read(x, _STILL, index)
        if array.op is None:
            raise Inseparable  # One lane needs another's state.
        if array.op.name == "lookup" and (table := base(array.op.operands[0])) in self._invariants:
            window = window_of(array.op)
            if not any(start.lane_stride for start in shift_of(window, index).sources):
                return self._read(Element(table, window(index)), window, index)
        return recipe_for(x)

    def _read(self, x: Element, window: Strided, index: Index) -> Recipe:
        if not all(isinstance(atom, Axis) for atom in x.place.terms):
            raise Inseparable
        slot, shift = self._slot(x, window), shift_of(window, index)
        return Recipe(shift.sources, lambda *xs: self._load(x, slot, shift.combine(*xs)))

    def _load(self, x: Element, slot: Slot, shift: Value | int = 0) -> Value:
        return in_kernel.load(slot.addresses(self._lane, shift), Type((), x.array.dtype))

    def _store(self, value: Value, slot: Slot, shift: Value | int = 0) -> None:
        result = len(self.buffers) + [*self.changed.values()].index(slot.buffer)
        in_kernel.store(slot._replace(buffer=result).addresses(self._lane, shift), value)

    def _run_lane(self, lane: Value, count: Value) -> list[Value]:
        self._lane, known = lane, dict[Element, Value]()
        made = [x for op in self._body.ops for x in op.results]

        def cook(recipe: Recipe) -> Value:
            return recipe.combine(*(known[x] for x in recipe.sources))

        def cook_what_is_ready() -> None:
            for array in (*self._body.parameters, *made):
                for index, recipe in self._recipes.get(array, {}).items():
                    x = Element(array, index)
                    if x not in known and all(source in known for source in recipe.sources):
                        known[x] = cook(recipe)

        def advance(trip: Value, *state: Value) -> list[Value]:
            known.update(zip(self._state, state, strict=True))
            known[Element(self._body.parameters[0], Index())] = trip
            cook_what_is_ready()
            for slot, x, shift in self._writes:
                self._store(known[x], slot, cook(shift))
            return [known[x] for x in self._state.values()]

        cook_what_is_ready()  # Before the loop, that is what no trip changes.
        first = list(map(self._load, self._state, self.state_slots))
        last = in_kernel.loop((0, count, 1), advance, first)
        for value, slot in zip(last, self.state_slots, strict=True):
            self._store(value, slot)
        return []


def lane_runs(shape: Sequence[int]) -> dict[int, int]:
    """The stride of the first run of neighbouring axes that has each size."""
    runs: dict[int, int] = {}
    for first in range(len(shape)):
        for end in range(first + 1, len(shape) + 1):
            runs.setdefault(math.prod(shape[first:end]), math.prod(shape[end:]))
    return runs


def stacks_of(body: Graph) -> dict[Value, Op]:
    uses = Counter(base(x) for op in body.ops if op.name != "reshape" for x in op.operands)
    uses.update(map(base, body.results))
    stacks = {}
    for carry, result in zip(body.parameters[1:], body.results, strict=False):
        update = base(result).made_by("update")
        if update and base(update.operands[0]) is carry and uses[carry] == uses[update.result] == 1:
            stacks[carry] = update
    return stacks
