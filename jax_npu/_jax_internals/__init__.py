"""Every use of JAX's private modules, so that a new JAX release has one folder to check.

This file holds only what registers the platform. That then works with a JAX that has changed in
other ways, and the change is reported to whoever asks for the npu.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax._src import xla_bridge

from jax_npu._jax_internals.patching import PLATFORM


def register_backend(
    factory: Callable[[], Any], make_topology: Callable[..., Any], *, is_default: bool
) -> None:
    """A back end that is not the default fails only when it is asked for."""
    priority = 400 if is_default else -100
    xla_bridge.register_backend_factory(
        PLATFORM,
        factory,
        priority=priority,
        fail_quietly=not is_default,
        make_topology=make_topology,
    )
