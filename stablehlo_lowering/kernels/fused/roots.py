"""Chooses the roots: values that are computed once. All others are inlined into their users."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.arithmetic import calls_of, lane_cost
from stablehlo_lowering.cost.lanes import LaneCost
from stablehlo_lowering.ir.addressing.strided import Strided, window_of
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Graph, Op, Value, base
from stablehlo_lowering.ir.ops import repeated_scalar
from stablehlo_lowering.kernels.fused import limits
from stablehlo_lowering.kernels.fused.operands import (
    fused_operands,
    is_fill,
    is_inlinable,
    needed_in_memory,
)
from stablehlo_lowering.target import Target

_Views = tuple[Op, ...]


class _Use(NamedTuple):
    """One copy of a value's code."""

    kernel: Op  # The root, reduction or assembly that it is inlined into.
    view: Hashable = None  # The nearest view on the way there. Each reads at its own positions.
    spread_over: int = 0  # The size of the largest broadcast on the way. Each tile needs it.


class _Recipe(NamedTuple):
    """How a value is made from arrays that are in memory anyway.

    Each step and array comes with the views that it is seen through. Other views mean other
    positions, and so another copy.
    """

    steps: frozenset[tuple[Op, _Views]]
    arrays: frozenset[tuple[Value, _Views]]

    @staticmethod
    def of(arrays: Iterable[Value], steps: Iterable[Op] = ()) -> _Recipe:
        return _Recipe(frozenset((x, ()) for x in steps), frozenset((x, ()) for x in arrays))

    def through(self, view: Op) -> _Recipe:
        return _Recipe(
            frozenset((x, (*views, view)) for x, views in self.steps),
            frozenset((x, (*views, view)) for x, views in self.arrays),
        )


def choose_roots(graph: Graph, target: Target) -> set[Value]:
    """The inlinable values that are not inlined."""
    roots = {x for op in graph.ops for x in needed_in_memory(op)}
    roots.update(base(x) for x in graph.results if not is_fill(x))
    in_memory = set(roots)
    cheap = _cheaper_to_recompute(graph, roots, target)

    # Going backwards, all of a value's uses are known by the time that it is reached.
    uses: dict[Value, set[_Use]] = defaultdict(set)
    calls_in: Counter[Op] = Counter()
    for op in reversed(graph.ops):
        if not fused_operands(op):
            continue
        value, calls = op.results[0], _calls_with_loads(op, roots)
        copies = uses.pop(value, set())
        if is_inlinable(value) and op.name != "view":
            spread = max((x.spread_over for x in copies), default=0)
            is_computed_once = len(copies) == 1 and not spread
            may_repeat = value in cheap and len(copies) <= limits.MOST_COPIES
            may_repeat &= _seconds_over_tiles(op, spread, target) < target.chip.launch_seconds
            fits = all(calls_in[x.kernel] + calls <= limits.MOST_CALLS for x in copies)
            if not (fits and (is_computed_once or may_repeat)):
                roots.add(value)
        if value in roots or not is_inlinable(value):
            copies = {_Use(op)}
        for copy in copies:
            calls_in[copy.kernel] += calls
        _pass_on(op, copies, uses)
    roots.update(_narrowed(graph, roots - in_memory))
    return {x for x in roots if is_inlinable(x) and not x.made_by("constant")}


def _narrowed(graph: Graph, shared: set[Value]) -> Iterator[Value]:
    """Narrower forms of roots, as a ReLU's mask is. Storing one may spare storing its root."""
    for op in graph.ops:
        if op.role is Role.ELEMENTWISE and op.result.size > limits.TINY:
            x, *others = op.operands
            is_narrower = base(x) in shared and op.result.bytes < x.bytes
            if is_narrower and all(map(repeated_scalar, others)):
                yield op.result


def _pass_on(op: Op, copies: set[_Use], uses: dict[Value, set[_Use]]) -> None:
    """Records that each copy of the operation uses its operands."""
    operands = fused_operands(op)
    if op.role is Role.ADDRESSING:
        viewed, *starts = operands
        if op.name == "view" and _stutters(window := window_of(op)) and _is_brief(viewed):
            uses[base(viewed)].update(x._replace(view=(x.view, window)) for x in copies)
            return
        spread = op.result.size if op.result.size > viewed.size else 0
        uses[base(viewed)].update(_Use(x.kernel, op, max(x.spread_over, spread)) for x in copies)
        operands = tuple(starts)
    for operand in operands:
        uses[base(operand)].update(copies)


def _stutters(window: Strided) -> bool:
    """Whether it repeats each of many elements so few times that one tile holds all the copies."""
    if [stride for _, stride in window.runs] != [1, 0]:
        return False
    elements, copies = window.shape
    return elements > limits.TINY and copies <= limits.SHORT_AXIS


def _is_brief(value: Value) -> bool:
    """Whether all that could be inlined with the value is only a few calls."""
    found, calls = [base(value)], 0
    for x in found:
        if x.op is not None and x.size > 1 and is_inlinable(x):
            calls += 0 if x.op.name == "view" else calls_of(x.op)
            found += [y for y in dict.fromkeys(map(base, x.op.operands)) if y not in found]
        if calls > limits.MOST_CALLS_OVER_SHORT_AXIS:
            return False
    return True


def _seconds_over_tiles(op: Op, spread: int, target: Target) -> float:
    """What a small operation takes in all if it is done for each tile of a large array."""
    if op.result.size == 1 or _widens(op):  # Scalars move out of loops; a load widens anyway.
        return 0
    return spread * machine.lane_seconds(target, LaneCost(calls_of(op), 0, 0))


def _widens(op: Op) -> bool:
    return op.name == "convert" and op.result.dtype.itemsize > op.operands[0].dtype.itemsize


def _calls_with_loads(op: Op, roots: set[Value]) -> int:
    """What the operation adds to a kernel's size, with the tiles that it is known to load."""
    if op.name == "view" and not window_of(op).varies:
        return 0
    operands = set(map(base, fused_operands(op)))
    loads = sum(x.size > 1 and (x in roots or not is_inlinable(x)) for x in operands)
    return limits.CALLS_PER_LOAD * loads + (0 if op.name == "view" else calls_of(op))


def _cheaper_to_recompute(graph: Graph, roots: set[Value], target: Target) -> set[Value]:
    users = Counter(base(x) for op in graph.ops if op.name != "reshape" for x in set(op.operands))
    recipes: dict[Value, _Recipe] = {}

    def belongs_to(value: Value, operand: Value) -> bool:
        """Whether a costly operand would be stored in the value's place, which gains nothing."""
        is_private = is_inlinable(operand) and operand not in roots and users[operand] == 1
        return is_private and operand not in recipes and operand.size <= value.size

    for op in graph.ops:
        if not op.results or not is_inlinable(value := op.results[0]) or value in roots:
            continue
        operands = [base(x) for x in op.operands]
        if op.name != "view" and not _widens(op) and any(belongs_to(value, x) for x in operands):
            continue
        parts = [recipes.get(x) or _Recipe.of([x]) for x in operands]
        if op.role is Role.ELEMENTWISE:
            parts.append(_Recipe.of([], [op]))
        elif parts:
            parts[0] = parts[0].through(op)
        recipe = _Recipe(
            frozenset().union(*(x.steps for x in parts)),
            frozenset().union(*(x.arrays for x in parts)),
        )
        if _widens(op) and not _pays(recipe, value, max(users[value], 2), target):
            recipe = _Recipe.of(operands, [op])  # The narrow value is the one to store.
            recipes.pop(operands[0], None)
        if _widens(op) or _pays(recipe, value, max(users[value], 2), target):
            recipes[value] = recipe
    return set(recipes)


def _pays(recipe: _Recipe, value: Value, users: int, target: Target) -> bool:
    """Whether making the value again for each further user beats writing it and reading it back."""
    if len(recipe.arrays) > limits.MOST_REPEATED_LOADS:
        return False
    if sum(calls_of(x) for x, _ in recipe.steps) > limits.MOST_REPEATED_CALLS:
        return False
    if value.size <= limits.TINY:
        return True
    # Smaller arrays are repeated, and stay in the cache.
    loaded = sum(x.dtype.itemsize for x, _ in recipe.arrays if x.size >= value.size)
    large = (x for x, _ in recipe.steps if x.result.size >= value.size)
    again = max(
        machine.memory_seconds(target, loaded, 0),
        sum(machine.lane_seconds(target, lane_cost(x)) for x in large),
    )
    size = value.dtype.itemsize
    return (users - 1) * again <= machine.memory_seconds(target, (users - 1) * size, size)
