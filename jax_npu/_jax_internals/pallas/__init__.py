"""Lowers `pallas_call` to one custom call that carries its kernel. docs/api.md has the format."""

from __future__ import annotations

from typing import Any

from jax._src.interpreters import mlir

from jax_npu._jax_internals.patching import PLATFORM, Function, Patch, reliance_on_jax


def patches() -> list[Patch]:
    """Joins the platforms that JAX's own rule picks from, once it has dealt with `interpret`.

    Registering a rule instead would make every program pay for importing Pallas.
    """
    return [Patch(mlir, "lower_per_platform", _lower_per_platform, when=_includes_npu)]


def _includes_npu(ctx: mlir.LoweringRuleContext) -> bool:
    return PLATFORM in ctx.module_context.platforms


def _lower_per_platform(
    original: Function,
    /,
    ctx: mlir.LoweringRuleContext,
    description: str,
    platform_rules: dict[str, Function],
    *args: Any,
    **params: Any,
) -> Any:
    if description == "pallas_call":
        with reliance_on_jax():
            from jax_npu._jax_internals.pallas.call import lower_call

        platform_rules = {**platform_rules, PLATFORM: lower_call}
    return original(ctx, description, platform_rules, *args, **params)
