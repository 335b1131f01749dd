"""StableHLO in, `Program` out. `pipeline` reads top to bottom."""

from stablehlo_lowering.pipeline import compile_module

__all__ = ["compile_module"]
