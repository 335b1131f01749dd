"""erf, which StableHLO lacks and so arrives as a composite or a custom call."""

from stablehlo_lowering import ops
from stablehlo_lowering.graph import Op, Value
from stablehlo_lowering.legalize.rules import custom_call, rule


@rule("chlo.erf")
@custom_call("mhlo.erf")
def _erf(op: Op) -> Value:
    return ops.apply("erf", op.operands[0])
