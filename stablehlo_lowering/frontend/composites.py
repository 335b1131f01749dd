"""Elementwise operations that the StableHLO we are sent lacks: composites and custom calls."""

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.graph import Op, Value

_DIALECTS = ("chlo", "mhlo", "npu")


def is_elementwise(name: str) -> bool:
    dialect, _, operation = name.partition(".")
    return dialect in _DIALECTS and operation in ELEMENTWISE


def as_elementwise(name: str, op: Op) -> Value:
    return ops.apply(name.partition(".")[2], *op.operands)
