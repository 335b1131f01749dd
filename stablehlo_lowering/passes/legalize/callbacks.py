"""Calls into Python on the host. Tokens carry no data: effects keep their order in the graph."""

from collections.abc import Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Op, Rules, Value
from stablehlo_lowering.program import HostCallback

RULES = Rules()


@RULES.rule("@xla_ffi_python_cpu_callback", "@xla_ffi_partitioned_python_cpu_callback")
def _callback(op: Op) -> Sequence[Value]:
    index = op["mhlo.backend_config"]["index"]
    inputs = [(ops.operand_address(i), x.type.in_program()) for i, x in enumerate(op.operands)]
    outputs = [(ops.result_address(i), x.type.in_program()) for i, x in enumerate(op.results)]
    step = HostCallback("", index, tuple(inputs), tuple(outputs))
    return ops.call_step(step, op.operands, op.types, effect=op.effect)
