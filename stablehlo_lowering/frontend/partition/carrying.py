"""Carries our own elementwise operations, such as `fma`, through XLA's partitioner whole.

XLA does not know them. Their formulas would round more than once, and as custom calls their
operands would be gathered. So each travels as a marked operation that XLA does know.
"""

from __future__ import annotations

from jaxlib.mlir import ir

from stablehlo_lowering.frontend.operations import attribute, find
from stablehlo_lowering.frontend.xla_passes import MARKS, temporary_barrier

# No two share a carrier, since XLA ignores marks when it merges equal operations.
_CARRIERS = {
    "npu.exp2": "stablehlo.exponential",
    "npu.fma": "stablehlo.clamp",
    "npu.log2": "stablehlo.log",
}
_NAME, _OPTIONS = "jax_npu_carried", "jax_npu_carried_options"


def disguise(module: ir.Module) -> None:
    """Puts carriers in the place of our operations, before the module is partitioned."""
    for op in find(module, "stablehlo.composite", "stablehlo.custom_call"):
        if (name := attribute(op, "name") or attribute(op, "call_target_name")) in _CARRIERS:
            options = str(op.attributes.get("mhlo.backend_config", "{}"))
            marks = ir.DictAttr.get(
                {_NAME: ir.StringAttr.get(name), _OPTIONS: ir.StringAttr.get(options)}
            )
            with ir.InsertionPoint(op), op.location:
                # The barrier keeps XLA from computing the carrier, or merging it with a real one.
                op.operands[0] = temporary_barrier(op.operands[0]).result
            _substitute(op, _CARRIERS[name], {MARKS: marks})


def reveal(module: ir.Module) -> None:
    """Turns the carriers in the partitioned module into our custom calls."""
    for op in find(module, *_CARRIERS.values()):
        marks = attribute(op, MARKS, {})
        if op.name == _CARRIERS.get(marks.get(_NAME, "")):
            attributes = {
                "call_target_name": ir.StringAttr.get(marks[_NAME]),
                "mhlo.backend_config": ir.Attribute.parse(marks[_OPTIONS]),
            }
            _substitute(op, "stablehlo.custom_call", attributes)


def _substitute(op: ir.Operation, name: str, attributes: dict[str, ir.Attribute]) -> None:
    with ir.InsertionPoint(op), op.location:
        new = ir.Operation.create(name, [op.result.type], list(op.operands), attributes)
    op.result.replace_all_uses_with(new.result)
    op.erase()
