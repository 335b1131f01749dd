"""Recognises the counted loops among `while` loops, as `fori_loop` and `scan` write them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Graph, Op, Value
from stablehlo_lowering.ir.patterns import named

_ADVANCE = named("before") + named("step")
_TEST = named("counter") < named("stop")


class Count(NamedTuple):
    """A carry that is `start + step * trip`."""

    start: int
    step: int

    def fits(self, trips: int, dtype: dtypes.DType) -> bool:
        return bool(self.start + self.step * trips <= dtypes.highest(dtype))


class Loop:
    """A `while` or a `repeat`, on its own operands or on others. Carries go by their positions."""

    def __init__(self, op: Op, operands: Sequence[Value] | None = None) -> None:
        self.op, self.operands = op, op.operands if operands is None else operands
        body = op.regions[-1]
        self.parameters = self.parameters_of(body)
        self.changing = [i for i, x in enumerate(body.results) if x is not self.parameters[i]]
        # What each trip adds to a scalar integer, where that is a positive constant.
        self.steps = {i: step for i in self.changing if (step := self._step(i)) > 0}
        starts = {i: ops.splat_value(self.operands[i]) for i in self.steps}
        self.counts = {i: Count(int(x), self.steps[i]) for i, x in starts.items() if x is not None}

    def parameters_of(self, region: Graph) -> Sequence[Value]:
        """One for each operand. A repeat's body takes its trip before them."""
        return region.parameters[len(region.parameters) - len(self.operands) :]

    def bound(self) -> tuple[int, Value] | None:
        """The counter's position and `stop`, if the loop is `while counter < stop`.

        `stop` is an operand, or a constant of the condition's.
        """
        condition = self.op.regions[0]
        found = _TEST.match(condition.results[0])
        if not found or found["counter"].op or any(x.effect for x in condition.ops):
            return None
        counter = condition.parameters.index(found["counter"])
        stop = self._invariant(found["stop"], condition)
        return (counter, stop) if stop and counter in self.steps else None

    def trips(self) -> int | None:
        """The number of trips, if it is known and the counter does not wrap around."""
        if self.op.name == "repeat":
            return int(self.op["count"])
        if (bound := self.bound()) is None:
            return None
        count, stop = self.counts.get(bound[0]), ops.splat_value(bound[1])
        if count is None or stop is None or int(stop) - count.start >= 1 << 31:
            return None
        trips = len(range(count.start, stop, count.step))
        return trips if count.fits(trips, stop.dtype) else None

    def _step(self, carry: int) -> int:
        body, before = self.op.regions[-1], self.parameters[carry]
        if before.shape or not dtypes.is_integer(before.dtype):
            return 0
        found = _ADVANCE.match(body.results[carry], before=before)
        step = self._invariant(found["step"], body) if found else None
        return int((step and ops.splat_value(step)) or 0)

    def _invariant(self, x: Value, region: Graph) -> Value | None:
        """The operand or the constant that a region's value is in every trip."""
        if x in (parameters := self.parameters_of(region)):
            position = parameters.index(x)
            return None if position in self.changing else self.operands[position]
        return None if ops.splat_value(x) is None else x
