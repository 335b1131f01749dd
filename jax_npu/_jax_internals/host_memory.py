"""Arrays in the host's memory, and code that is marked to run there."""

from __future__ import annotations

from typing import Any

from jax._src import dispatch
from jax._src.interpreters import mlir

from jax_npu._jax_internals.patching import PLATFORM, Function, Patch


def enable_host_memory() -> None:
    rule = dispatch._tpu_gpu_device_put_lowering
    mlir.register_lowering(dispatch.device_put_p, rule, platform=PLATFORM)


def patches() -> list[Patch]:
    """Code under `compute_on("device_host")` runs on the device, so it needs the npu's rules.

    JAX would take the CPU's. Both patches hide the mark from the code that chooses.
    """
    return [
        Patch(mlir, "_get_lowering_rules", _rules, when=_is_for_npu),
        Patch(mlir, "_platforms_for_eqn", _platforms, when=lambda x: _is_for_npu(x.module_context)),
    ]


def _is_for_npu(module: mlir.ModuleContext) -> bool:
    return tuple(module.platforms) == (PLATFORM,)


def _rules(original: Function, ctx: mlir.ModuleContext, primitive: Any, eqn_ctx: Any) -> Any:
    return original(ctx, primitive, None)


def _platforms(original: Function, ctx: mlir.LoweringRuleContext) -> tuple[str, ...]:
    return (PLATFORM,)
