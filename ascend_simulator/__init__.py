"""A stand-in for CANN that runs what Huawei's kernel compiler produces."""

from pathlib import Path

from ascend_simulator.assembler import ASSEMBLER_VERSION, AssemblyError, assemble

__all__ = ["ASSEMBLER_VERSION", "AssemblyError", "assemble", "library_path"]


def library_path() -> Path:
    """The shared library that exports CANN's C ABI."""
    return Path(__file__).parent / "libascend_simulator.so"
