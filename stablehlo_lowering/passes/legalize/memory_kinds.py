"""Arrays that move between device memory and the host's."""

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Op, Rules, Value

RULES = Rules()


@RULES.rule("@MoveToHost", "@MoveToDevice")
def _move(op: Op) -> Value:
    return ops.transfer(op.operands[0], to_host=op["call_target_name"] == "MoveToHost")
