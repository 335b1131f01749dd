"""Finds counted loops, and moves out of loops what does not change in them."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Value, base, replay
from stablehlo_lowering.ir.loops import Count, Loop
from stablehlo_lowering.passes.speculation import work_at_risk

RULES = Rules()

_NEGLIGIBLE_WORK = 1 << 20  # It takes less time than asking the device whether a loop will run.


@RULES.rule("while", "repeat")
def _loop(op: Op) -> Sequence[Value] | None:
    """Rebuilds the loop with only the carries that change, and a counter in place of its count."""
    if op.attrs.get("tidy"):
        return None
    loop, body, finals = Loop(op), op.regions[-1], list(op.operands[: len(op.results)])
    changing, trips = loop.changing, loop.trips()
    if trips == 0:
        return finals

    if trips is None:
        results = _uncounted(loop)
    else:
        counts = {i: x for i, x in loop.counts.items() if x.fits(trips, finals[i].dtype)}
        for i, count in counts.items():
            finals[i] = ops.full((), count.start + count.step * trips, finals[i].dtype)
        changing = [i for i in changing if i not in counts]
        carries = [op.operands[i] for i in changing]
        step = _Region(loop, body, changing, counts, outputs=changing)
        if trips == 1:
            results = step(ops.full((), 0, dtypes.I32), *carries)
        else:
            results = ops.repeat(trips, step, carries, tidy=True)
    for position, result in zip(changing, results, strict=True):
        finals[position] = result
    return finals


def _uncounted(loop: Loop) -> Sequence[Value]:
    """The loop may take no trip, so costly work leaves its body only for a branch that knows."""
    (condition, body), changing = loop.op.regions, loop.changing
    carries = [loop.operands[i] for i in changing]
    test = _Region(loop, condition, changing, None, outputs=[0])

    def run(*, may_be_idle: bool) -> Sequence[Value]:
        step = _Region(loop, body, changing, None, outputs=changing, may_be_idle=may_be_idle)
        return ops.while_loop(lambda *xs: test(*xs)[0], step, carries, tidy=True)

    hoisted = _invariant_ops(body, {body.parameters[i] for i in changing}, may_be_idle=False)
    can_test_twice = not any(x.effect for x in condition.ops)
    if all(map(_is_cheap, hoisted)) or not can_test_twice:
        return run(may_be_idle=True)
    takes_a_trip = ops.convert(test(*carries)[0], dtypes.I32)
    return ops.case(takes_a_trip, [lambda: carries, lambda: run(may_be_idle=False)])


class _Region:
    """What is left of a loop's region once its invariant work has been emitted outside.

    It is called with the trip's number, if the loop is counted, and the carries that change.
    """

    def __init__(
        self,
        loop: Loop,
        region: Graph,
        changing: list[int],
        counts: dict[int, Count] | None,
        outputs: list[int],
        may_be_idle: bool = False,
    ) -> None:
        parameters = loop.parameters_of(region)
        self._inputs = [parameters[i] for i in changing]
        self._counts = {parameters[i]: count for i, count in (counts or {}).items()}
        if loop.op.name == "repeat":
            self._counts[region.parameters[0]] = Count(0, 1)
        self._outputs = outputs
        varying = {*self._inputs, *self._counts}
        self._rest, self._invariants = _hoist(region, varying, loop.operands, may_be_idle)

    def __call__(self, *arguments: Value) -> list[Value]:
        carries = arguments[1:] if self._counts else arguments
        values = self._invariants | dict(zip(self._inputs, carries, strict=True))
        for x, count in self._counts.items():
            values[x] = ops.convert(arguments[0], x.dtype) * count.step + count.start
        results = self._rest(*(values[x] for x in self._rest.parameters))
        return [results[i] for i in self._outputs]


def _hoist(
    region: Graph, varying: set[Value], operands: Sequence[Value], may_be_idle: bool
) -> tuple[Graph, dict[Value, Value]]:
    """Emits the region's invariant work here, outside the loop. Gives the rest, and its inputs."""
    outside = zip(region.parameters[::-1], operands[::-1], strict=False)
    invariants = {x: value for x, value in outside if x not in varying}
    hoisted, remaining = _invariant_ops(region, varying, may_be_idle), []
    for op in region.ops:
        if op in hoisted:
            results = replay(op, [invariants[x] for x in op.operands])
            invariants.update(zip(op.results, results, strict=True))
        else:
            remaining.append(op)
    parameters = (*(x for x in region.parameters if x in varying), *invariants)
    return Graph(parameters, tuple(remaining), region.results), invariants


def _invariant_ops(region: Graph, varying: set[Value], may_be_idle: bool) -> set[Op]:
    """The operations to move out of the loop: only the cheap ones, if the region may never run."""
    invariants, found = set(region.parameters) - varying, set()
    for op in region.ops:
        is_movable = invariants.issuperset(op.operands) and _worth_hoisting(op)
        if is_movable and (not may_be_idle or _is_cheap(op)):
            invariants.update(op.results)
            found.add(op)
    return found


def _is_cheap(op: Op) -> bool:
    """Whether it is at most one pass over arrays that the program has anyway."""
    return work_at_risk(op) <= max(_held(op), _NEGLIGIBLE_WORK)


def _worth_hoisting(op: Op) -> bool:
    """An operation stays in the loop if its result is larger than the arrays it is made from."""
    if op.effect or op.regions or op.name in ("barrier", "step"):
        return False
    return op.is_free or sum(x.size for x in op.results) <= _held(op)


def _held(op: Op) -> int:
    """The elements that the operands take in memory."""
    views = [(x, base(x).made_by("view")) for x in op.operands]
    return sum(x.size if view is None else min(x.size, view.operands[0].size) for x, view in views)
