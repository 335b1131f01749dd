"""Carries our own elementwise operations, such as `fma`, through XLA's partitioner whole.

XLA does not know them. Their formulas would round more than once, and as custom calls their
operands would be gathered. So each travels as a marked operation that XLA does know.
"""

from __future__ import annotations

from jaxlib.mlir import ir

from stablehlo_lowering.frontend.importer import python_value
from stablehlo_lowering.frontend.xla_passes import MARKS, temporary_barrier

# No two share a carrier, since XLA ignores marks when it merges equal operations.
_CARRIERS = {
    "npu.exp2": "stablehlo.exponential",
    "npu.fma": "stablehlo.clamp",
    "npu.log2": "stablehlo.log",
}
_NAMED_BY = {"stablehlo.composite": "name", "stablehlo.custom_call": "call_target_name"}
_NAME, _OPTIONS = "jax_npu_carried", "jax_npu_carried_options"


def disguise(op: ir.Operation) -> ir.WalkResult:
    """Visits the module before it is partitioned."""
    name = python_value(op.attributes[_NAMED_BY[op.name]]) if op.name in _NAMED_BY else None
    if name in _CARRIERS:
        options = op.attributes.get("mhlo.backend_config", "{}")
        marks = ir.DictAttr.get(
            {_NAME: ir.StringAttr.get(name), _OPTIONS: ir.StringAttr.get(str(options))}
        )
        with ir.InsertionPoint(op), op.location:
            # The barrier keeps XLA from computing the carrier, or merging it with a real one.
            operands = [temporary_barrier(op.operands[0]).result, *list(op.operands)[1:]]
            carrier = ir.Operation.create(_CARRIERS[name], [op.result.type], operands)
        carrier.attributes[MARKS] = marks
        op.result.replace_all_uses_with(carrier.result)
        op.erase()
    return ir.WalkResult.ADVANCE


def reveal(op: ir.Operation) -> ir.WalkResult:
    """Visits the partitioned module."""
    marks = python_value(op.attributes[MARKS]) if MARKS in op.attributes else {}
    if op.name == _CARRIERS.get(marks.get(_NAME, "")):
        attributes = {
            "call_target_name": ir.StringAttr.get(marks[_NAME]),
            "mhlo.backend_config": ir.Attribute.parse(marks[_OPTIONS]),
        }
        with ir.InsertionPoint(op), op.location:
            operands = list(op.operands)
            call = ir.Operation.create(
                "stablehlo.custom_call", [op.result.type], operands, attributes
            )
        op.result.replace_all_uses_with(call.result)
        op.erase()
    return ir.WalkResult.ADVANCE
