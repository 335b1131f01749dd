"""Finds and reads the operations of an MLIR module, and runs MLIR's passes on it."""

from __future__ import annotations

from typing import Any

from jaxlib.mlir import ir, passmanager

from stablehlo_lowering.frontend.importer import python_value


def find(within: ir.Module | ir.Operation, *names: str) -> list[ir.Operation]:
    """The operations that have one of the names, or all if none is given."""
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if not names or op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    within.operation.walk(visit)
    return found


def attribute(op: ir.Operation, name: str, default: Any = None) -> Any:
    return python_value(op.attributes[name]) if name in op.attributes else default


def run_pipeline(module: ir.Module | ir.Operation, passes: str) -> None:
    passmanager.PassManager.parse(f"builtin.module({passes})").run(module.operation)
