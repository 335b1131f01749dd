"""A stand-in for CANN that runs what Huawei's kernel compiler produces."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ascend_simulator.assembler import ASSEMBLER_VERSION, AssemblyError, assemble

__all__ = ["ASSEMBLER_VERSION", "AssemblyError", "assemble", "library_path"]


def library_path() -> Path:
    """The shared library that exports CANN's C ABI."""
    return Path(__file__).parent / "libascend_simulator.so"


def __getattr__(name: str) -> Any:
    """Loads the assembler on first use, since every JAX process imports this package."""
    if name in __all__:
        return getattr(importlib.import_module(f"{__name__}.assembler"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
