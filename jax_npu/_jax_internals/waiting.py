"""Waiting for arrays on the npu: Ctrl-C, waits inside host callbacks, and callbacks' errors.

The plugin cannot refuse a wait itself, since jaxlib would keep the refusal as the array's outcome.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable
from typing import Any

import jax
from jax._src import array, core, dispatch
from jax._src.lib import xla_client

from jax_npu._jax_internals.patching import PLATFORM, Function, Patch, require
from pjrt_plugin import _plugin

_CALLBACK_FAILED = "A host callback failed:"
_unreported: list[str] = []  # The first callback error since one last reached the user, if any.
_unreported_lock = threading.Lock()


def note_callback_failure(trace: str) -> str:
    """Keeps the error for `jax.effects_barrier`, in case nobody reads that run's results."""
    message = f"{_CALLBACK_FAILED}\n{trace}"
    with _unreported_lock:
        _unreported[:] = _unreported or [message]
    return message


def watch_reads() -> None:
    """Patches JAX's reads of arrays. That is needed once there is a program for the npu."""
    _READ.install()


def watch_waits() -> None:
    """Patches JAX's waits, which is needed once a program for the npu has host callbacks."""
    for patch in _WAITS:
        patch.install()


def wait_for_effects(tokens: Any = dispatch.runtime_tokens) -> None:
    """`jax.effects_barrier` for the npu alone.

    It takes the npu's tokens away from JAX, which might keep a failed one and so raise its error
    at every later barrier.
    """
    ordered, latest = tokens.current_tokens, tokens.output_runtime_tokens
    taken = [ordered.pop(effect) for effect in list(ordered) if _is_on_npu(ordered[effect]._buf)]
    taken += [latest.pop(device) for device in list(latest) if device.platform == PLATFORM]
    for token in taken:
        try:
            token.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            if _CALLBACK_FAILED not in str(error):
                raise
    if message := _take_unreported():
        raise jax.errors.JaxRuntimeError(f"INTERNAL: {message}")


def _read(original: Function, self: Any) -> Any:
    """jaxlib heeds Ctrl-C while it waits for an array, but not while it waits for its host copy."""
    if self._npy_value is None and _is_pending_on_npu(self):
        self.block_until_ready()
    return _noting_errors(original, self)


def _wait(original: Function, self: Any) -> Any:
    _refuse_endless_wait([self])
    return _noting_errors(original, self)


def _wait_for_many(original: Function, arrays: Any) -> Any:
    _refuse_endless_wait(arrays)
    return _noting_errors(original, arrays)


def _barrier(original: Function, self: Any) -> None:
    try:
        wait_for_effects(self)
    finally:
        original(self)


def _noting_errors(wait: Callable[[Any], Any], awaited: Any) -> Any:
    try:
        return wait(awaited)
    except jax.errors.JaxRuntimeError as error:
        if _CALLBACK_FAILED in str(error):
            _take_unreported()
        raise


def _refuse_endless_wait(arrays: Iterable[Any]) -> None:
    for awaited in filter(_is_pending_on_npu, arrays):
        if _plugin.wait_for_work_before_callback() and not awaited.is_ready():
            raise RuntimeError(
                "A host callback cannot wait for an array that was queued on the npu after the"
                " callback itself. Pass the array to the callback as an argument."
            )


def _take_unreported() -> str | None:
    with _unreported_lock:
        return _unreported.pop() if _unreported else None


def _is_on_npu(value: Any) -> bool:
    return (
        isinstance(value, array.ArrayImpl)
        and value.sharding._device_assignment[0].platform == PLATFORM
    )


def _is_pending_on_npu(value: Any) -> bool:
    return _is_on_npu(value) and not value.is_deleted() and not value.is_ready()


# These are checked with all the others, though they are installed only when they are needed.
require(array.ArrayImpl, "_npy_value")
require(core.Token, "__init__", "buf")
require(jax.sharding.Sharding, "_device_assignment")
require(dispatch.runtime_tokens, "current_tokens")
require(dispatch.runtime_tokens, "output_runtime_tokens")
_READ = Patch(array.ArrayImpl, "_value", _read, when=_is_on_npu)
_WAITS = (
    Patch(array.ArrayImpl, "block_until_ready", _wait, when=_is_on_npu),
    Patch(
        xla_client,
        "batched_block_until_ready",
        _wait_for_many,
        when=lambda arrays: any(map(_is_on_npu, arrays)),
    ),
    # A barrier is for all platforms at once. This one leaves the others' tokens to JAX.
    Patch(dispatch.RuntimeTokenSet, "block_until_ready", _barrier, when=lambda _: True),
)
