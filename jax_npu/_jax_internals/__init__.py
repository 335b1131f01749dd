"""Every use of JAX's private modules, so that a new JAX release has one folder to check."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from jax._src import dispatch, source_info_util, xla_bridge
from jax._src.interpreters import mlir
from jax._src.lib import _profiler, xla_client

from jax_npu._jax_internals.activations import enable_activations
from jax_npu._jax_internals.callbacks import enable_callbacks
from jax_npu._jax_internals.executables import enable_as_text, enable_persistent_cache
from jax_npu._jax_internals.host_memory import enable_host_memory
from jax_npu._jax_internals.linear_algebra import enable_linear_algebra
from jax_npu._jax_internals.lowerings import borrow_lowerings, enable_newer_arithmetic
from jax_npu._jax_internals.pallas import enable_pallas
from jax_npu._jax_internals.patching import PLATFORM
from jax_npu._jax_internals.precision import keep_high_precision_high
from jax_npu._jax_internals.ragged_dot import enable_grouped_matmul


def register_backend(factory: Callable[[], Any], *, is_default: bool) -> None:
    """A back end that is not the default fails only when it is asked for."""
    priority = 400 if is_default else -100
    xla_bridge.register_backend_factory(
        PLATFORM, factory, priority=priority, fail_quietly=not is_default
    )


def load_plugin(library: str) -> None:
    _profiler.register_plugin_profiler(xla_client.load_pjrt_plugin_dynamically(PLATFORM, library))


def make_client(options: Mapping[str, Any]) -> Any:
    """Also passes the plugin `jax.distributed`'s process id and key-value store."""
    return xla_bridge.make_pjrt_c_api_client(PLATFORM, options)


def requires_devices_during_lowering(primitive: Any) -> None:
    """Lets the primitive's lowering rule use `custom_partitioning`."""
    dispatch.prim_requires_devices_during_lowering.add(primitive)


def extend_jax(find_compilation: Callable[[Any], Any]) -> None:
    """Turns on the features that JAX grants only to a fixed list of platforms."""
    mlir._platforms_with_donation.append(PLATFORM)
    # Remarks and profiles name the caller's line, not one in our lowering rules.
    source_info_util.register_exclusion(f"{Path(__file__).parent}{os.sep}")
    enable_host_memory()
    enable_callbacks(find_compilation)
    borrow_lowerings()
    enable_newer_arithmetic()
    enable_linear_algebra()
    enable_activations()
    keep_high_precision_high()
    enable_grouped_matmul()
    enable_pallas()
    enable_persistent_cache()
    enable_as_text(find_compilation)
