"""What an operation of the graph asks of the vector unit."""

from __future__ import annotations

from stablehlo_lowering.cost.lanes import LaneCost, elementwise_cost
from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Op

ONE_CALL = LaneCost(calls=1, cycles=2, scalar_operations=0)
COPY = LaneCost(calls=1, cycles=1, scalar_operations=0)
SHUFFLE = LaneCost(calls=2, cycles=12, scalar_operations=0)

_SCALAR_OPERATIONS_PER_CALL = 4  # That take the vendor compiler about as long.


def is_specialised(op: Op) -> bool:
    """Whether the operation has shorter code if its last operand is written into the kernel."""
    if op.name == "divide":
        return dtypes.is_integer(op.result.dtype)
    return op.name in ("power", "remainder") or op.name.startswith("shift")


def lane_cost(op: Op) -> LaneCost:
    if op.name == "reduction" and op.result.dtype == dtypes.F64:
        return elementwise_cost(op["kind"], dtypes.F64, dtypes.F64, None, True)
    if op.role is not Role.ELEMENTWISE:
        inner = [lane_cost(x) for region in op.regions for x in region.ops if x.operands]
        return LaneCost(*map(sum, zip(ONE_CALL, *inner, strict=True))) if inner else ONE_CALL
    last = op.operands[-1]
    known = ops.splat_value(last) if is_specialised(op) else None
    is_rounded = "unrounded" not in op.attrs
    return elementwise_cost(op.name, last.dtype, op.result.dtype, known, is_rounded)


def calls_of(op: Op) -> int:
    """Vector calls, which drive both a kernel's compile time and its use of the buffer."""
    cost = lane_cost(op)
    # The scalar unit has more instructions, so it needs fewer for one operation.
    calls = cost.calls if op.results[0].size > 1 else cost.calls // 3
    return max(calls + cost.float64_operations // _SCALAR_OPERATIONS_PER_CALL, 1)
