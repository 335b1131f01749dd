"""What the expressions of a fused kernel ask of the vector unit."""

from collections import Counter
from collections.abc import Callable, Iterable

from stablehlo_lowering.cost.arithmetic import lane_cost
from stablehlo_lowering.cost.lanes import CAST, LaneCost
from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.kernels.fused.body import Expression

_IN_FLOAT16 = LaneCost(calls=2, cycles=1 + CAST.cycles, scalar_operations=0)


def is_in_float16(x: Expression) -> bool:
    """Whether the vector unit computes it without widening its operands."""
    return x.value.dtype == dtypes.F16 and x.kind in ("add", "subtract", "multiply")


def rounded_cost(x: Expression) -> LaneCost:
    """Of an expression, with its result rounded and widened again."""
    return _IN_FLOAT16 if is_in_float16(x) else lane_cost(x.op)


def computes_in_float64(expressions: Iterable[Expression]) -> bool:
    computed = (x for x in expressions if x.operands and x.kind != "load")
    return any(lane_cost(x.op).float64_operations for x in computed)


def most_alive(
    expressions: list[Expression], size: Callable[[Expression], int] = lambda _: 1
) -> int:
    """The most tiles that are needed at once, with the temporaries of a long operation."""
    last_use: dict[Expression, int] = {}
    for position, x in enumerate(expressions):
        last_use.update(dict.fromkeys([x, *x.inputs], position))
    ends: Counter[int] = Counter()
    for x in expressions:
        ends[last_use[x]] += 0 if x.reduces else size(x)  # Totals stay throughout.
    alive = most = 0
    for position, x in enumerate(expressions):
        alive += size(x)
        is_computed = x.kind != "load" and x.op.role is Role.ELEMENTWISE
        temporaries = max(lane_cost(x.op).temporaries - 1, 0) if is_computed else 0
        most = max(most, alive + temporaries * size(x))
        alive -= ends[position]
    return most
