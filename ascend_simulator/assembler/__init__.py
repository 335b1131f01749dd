"""Turns the final IR of Huawei's compiler into a simulator binary, where a card would use hivmc."""

from ascend_simulator.assembler.binary import encode
from ascend_simulator.assembler.ir import AssemblyError, parse
from ascend_simulator.assembler.translate import translate

__all__ = ["ASSEMBLER_VERSION", "AssemblyError", "assemble"]

# Part of the kernel cache's key: raise it whenever some kernel's binary would change.
ASSEMBLER_VERSION = 3


def assemble(final_ir: str) -> bytes:
    """Assembles one kernel, printed with `--mlir-print-op-generic`. Raises AssemblyError."""
    return encode(translate(parse(final_ir)))
