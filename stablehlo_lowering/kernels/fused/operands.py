"""Which of an operation's operands a kernel may compute on the fly, and which must be in memory."""

from __future__ import annotations

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.addressing.strided import dense_part
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Op, Value, base


def is_inlinable(value: Value) -> bool:
    if value.made_by("constant"):
        return value.size == 1
    return value.role in (Role.ELEMENTWISE, Role.ADDRESSING)


def is_fill(value: Value) -> bool:
    """Whether the array repeats one known number. Each task that overwrites it fills its own."""
    return value.size > 1 and ops.splat_value(value) is not None


def fused_operands(op: Op) -> tuple[Value, ...]:
    if op.role in (Role.ELEMENTWISE, Role.ADDRESSING, Role.REDUCING, Role.ASSEMBLING):
        return op.operands[len(op.ties) :]
    return ()


def stored_operands(op: Op) -> list[Value]:
    """The arrays that must exist before `op` runs, apart from those that it overwrites."""
    if op.role is Role.RESHAPE or fused_operands(op):
        return []
    if op.name == "matmul":
        return [dense_part(x)[0] for x in op.operands]
    tied = set(op.ties.values())
    return [base(x) for position, x in enumerate(op.operands) if x.size and position not in tied]


def ties_of(op: Op) -> list[tuple[Value, Value]]:
    """Each result that is computed in place, and what it starts as, unless that is unspecified."""
    pairs = ((op.results[result], base(op.operands[tied])) for result, tied in op.ties.items())
    return [(result, start) for result, start in pairs if start.size and not start.made_by("empty")]


def needed_in_memory(op: Op) -> list[Value]:
    return [*stored_operands(op), *(start for _, start in ties_of(op) if not is_fill(start))]
