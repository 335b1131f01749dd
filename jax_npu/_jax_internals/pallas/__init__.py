"""Lowers `pallas_call` to one custom call that carries its kernel, and that exports store.

`npu_pallas` has the operands and results of `pallas_call`. Its arrays are numbered: operands, then
results, then scratch. It has two attributes beside its version:

- `description` is JSON: the `grid`, with null for a length that is an operand; its `parallel` axes;
  each array's `blocks`, and its `padding` along axes that are indexed by element; the types of
  `scratch`, of which the first `kept_scratch` outlast a step; and `aliases`.
- `kernel` is one step, as a StableHLO function of the grid's indices, serialised and in base64. It
  reaches an `array` by the calls `npu_pallas_load` and `npu_pallas_store`. They take the block's
  corner, each element's position along each axis of the block, a mask and, to store, the values.
"""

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
