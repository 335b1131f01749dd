"""Host callbacks, which JAX grants only to a fixed list of platforms."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax._src import buffer_callback, callback, checkify, compiler, debugging
from jax._src.callback import emit_python_callback
from jax._src.interpreters import mlir
from jax.experimental.buffer_callback import ExecutionStage

from jax_npu._jax_internals import waiting
from jax_npu._jax_internals.executables import is_npu
from jax_npu._jax_internals.patching import PLATFORM, Function, Patch, require


def enable_callbacks() -> None:
    """Lowers callbacks as for the CPU, where each is an index into the module's list of them."""
    require(callback, "emit_python_callback", "has_side_effect", "returns_token")
    rules: dict[Any, Function] = {
        callback.pure_callback_p: callback.pure_callback_lowering,
        callback.io_callback_p: callback.io_callback_lowering,
        debugging.debug_callback_p: debugging.debug_callback_lowering,
        debugging.debug_print_p: debugging.debug_print_lowering_rule,
        checkify.check_p: checkify.check_lowering_rule,
        buffer_callback.buffer_callback_p: _lower_buffer_callback,
    }
    for primitive, rule in rules.items():
        mlir.register_lowering(primitive, functools.partial(_as_for_cpu, rule), platform=PLATFORM)


def patches(find_compilation: Callable[[Any], Any]) -> list[Patch]:
    def compile_(original: Function, backend: Any, *args: Any, **kwargs: Any) -> Any:
        """jaxlib cannot pass callbacks to a plugin, so they go straight to the compilation."""
        # Their position differs between releases of JAX.
        call = inspect.signature(original).bind(backend, *args, **kwargs)
        host_callbacks, call.arguments["host_callbacks"] = call.arguments["host_callbacks"], []
        executable = original(*call.args, **call.kwargs)
        if host_callbacks:
            waiting.watch_waits()
            find_compilation(executable).callbacks = tuple(host_callbacks)
        return executable

    require(compiler, "compile_or_get_cached", "host_callbacks")
    return [Patch(compiler, "compile_or_get_cached", compile_, when=is_npu)]


def _as_for_cpu(rule: Function, ctx: mlir.LoweringRuleContext, /, *args: Any, **params: Any) -> Any:
    if len(ctx.module_context.platforms) > 1:
        return rule(ctx, *args, **params)  # JAX refuses this in its own words.
    module = ctx.module_context.replace(platforms=("cpu",), backend=None)
    as_cpu = ctx.replace(module_context=module)
    results = rule(as_cpu, *args, **params)
    if as_cpu.tokens_out is not None:
        ctx.set_tokens_out(as_cpu.tokens_out)
    return results


class _Buffer(np.ndarray):
    """A host copy of an operand or a result, with the attributes of JAX's `Buffer`."""

    @property
    def writeable(self) -> bool:
        return self.flags.writeable


def _lower_buffer_callback(
    ctx: Any,
    *operands: Any,
    callback: Function,
    in_tree: Any,
    out_tree: Any,
    has_side_effect: bool,
    input_output_aliases: Sequence[tuple[int, int]],
    **_: Any,
) -> Any:
    """An ordinary callback, whose results are arrays that the user's function has filled."""
    result_types = ctx.avals_out

    def fill_results(*arrays: np.ndarray) -> list[np.ndarray]:
        inputs = [x.view(_Buffer) for x in arrays]
        results = [np.zeros(x.shape, x.dtype).view(_Buffer) for x in result_types]
        for operand, result in input_output_aliases:
            results[result][...] = inputs[operand]
            inputs[operand] = results[result]
        args, kwargs = in_tree.unflatten(inputs)
        context = types.SimpleNamespace(stage=ExecutionStage.EXECUTE)
        if callback(context, out_tree.unflatten(results), *args, **kwargs) is not None:
            raise ValueError("The function given to buffer_callback must not return any values")
        return list(results)

    results, *_rest = emit_python_callback(
        ctx,
        fill_results,
        None,
        operands,
        ctx.avals_in,
        result_types,
        has_side_effect=has_side_effect,
        returns_token=False,
    )
    return results
