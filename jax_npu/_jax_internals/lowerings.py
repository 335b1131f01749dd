"""The rules by which JAX lowers primitives for the npu, where its default will not do."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax._src.interpreters import mlir

from jax_npu._jax_internals.custom_calls import emit_custom_call
from jax_npu._jax_internals.patching import PLATFORM


def borrow_lowerings() -> None:
    """Rules that JAX keeps for other accelerators, though we can compile all that they emit."""
    from jax._src.lax import parallel

    mlir.register_lowering(parallel.pbroadcast_p, parallel._pbroadcast_lowering, platform=PLATFORM)


def enable_newer_arithmetic() -> None:
    """Sends as composites the operations that the plugin's StableHLO version lacks.

    `fmuladd` may round twice, so it does not ask for `fma`, which is slow to emulate.
    """
    from jax._src.lax import lax

    def unfused(a: Any, b: Any, c: Any) -> Any:
        return a * b + c

    formulas: dict[str, Callable[..., Any]] = {
        "exp2": lambda x: lax.exp(x * math.log(2)),
        "log2": lambda x: lax.log(x) / math.log(2),
        "fma": unfused,
        "fmuladd": unfused,
    }
    for name, plain in formulas.items():
        if (primitive := getattr(lax, f"{name}_p", None)) is not None:  # JAX 0.10 has only exp2.
            rule = functools.partial(_lower_arithmetic, name, plain)
            mlir.register_lowering(primitive, rule, platform=PLATFORM)


def _lower_arithmetic(
    name: str, plain: Callable[..., Any], ctx: mlir.LoweringRuleContext, *values: Any, **_: Any
) -> Any:
    def as_custom_call(*xs: Any) -> Any:
        return emit_custom_call(f"{PLATFORM}.{name}", jax.typeof(xs[0]), *xs)

    # With symbolic shapes or several platforms, every function takes hidden arguments. That of a
    # composite cannot.
    is_static = not ctx.module_context.shape_poly_state.dim_vars
    if name == "fmuladd":
        function = plain
    elif is_static:
        function = jax.lax.composite(plain, f"{PLATFORM}.{name}")
    else:
        function = as_custom_call
    return mlir.lower_fun(lambda *xs: [function(*jax.numpy.broadcast_arrays(*xs))])(ctx, *values)
