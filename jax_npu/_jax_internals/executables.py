"""Caching and describing executables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jax._src import compilation_cache, stages

from jax_npu._jax_internals.patching import PLATFORM, Function, Patch, require


def patches(find_compilation: Callable[[Any], Any]) -> list[Patch]:
    def as_text(original: Function, self: Any) -> str:
        """PJRT can describe an executable only as HLO, which ours is not."""
        return find_compilation(self.xla_extension_executable()).text()

    require(stages.Executable, "xla_extension_executable")
    return [
        Patch(compilation_cache, "is_cache_used", _is_cache_used, when=is_npu),
        Patch(stages.Executable, "as_text", as_text, when=_runs_on_npu),
    ]


def is_npu(backend: Any) -> bool:
    return backend.platform == PLATFORM


def _runs_on_npu(executable: Any) -> bool:
    # One that was compiled ahead of time, for devices that are not here, has no client.
    client = getattr(executable.xla_extension_executable(), "client", None)
    return client is not None and is_npu(client)


class _NamedCpu:
    """A back end under a name that JAX allows to use its persistent cache."""

    platform = "cpu"

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _is_cache_used(original: Function, backend: Any) -> bool:
    return original(_NamedCpu(backend))
