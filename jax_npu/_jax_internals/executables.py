"""Caching and describing executables."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from jax._src import compilation_cache, stages
from jax._src.interpreters import pxla
from jax._src.lib import _jax

from jax_npu._jax_internals.patching import PLATFORM, Function, Patch, require


def patches(find_compilation: Callable[[Any], Any]) -> list[Patch]:
    def as_text(original: Function, self: Any) -> str:
        """PJRT can describe an executable only as HLO, which ours is not."""
        return find_compilation(self.xla_extension_executable()).text()

    require(stages.Executable, "xla_extension_executable")
    require(_jax, "CompileOnlyPyClient")
    return [
        Patch(compilation_cache, "is_cache_used", _is_cache_used, when=is_npu),
        Patch(stages.Executable, "as_text", as_text, when=_is_for_npu),
        Patch(
            pxla.UnloadedMeshExecutable,
            "build_unsafe_call",
            _refuse_to_run,
            when=lambda x: is_npu(x.backend) and _is_topology(x.backend),
        ),
    ]


def is_npu(backend: Any) -> bool:
    return backend.platform == PLATFORM


def platform_of(executable: Any) -> str | None:
    """Takes JAX's wrapper. jaxlib's own executable has no client if it is for a topology."""
    if (client := getattr(executable.xla_extension_executable(), "client", None)) is not None:
        return client.platform
    unloaded = getattr(executable, "_unloaded_executable", None)
    return unloaded and unloaded.backend.platform


def _is_for_npu(executable: Any) -> bool:
    return platform_of(executable) == PLATFORM


def _is_topology(backend: Any) -> bool:
    return isinstance(backend, _jax.CompileOnlyPyClient)


def _refuse_to_run(original: Function, self: Any) -> NoReturn:
    """JAX would fail with an AttributeError that does not say why."""
    raise RuntimeError(
        f"{self.name} cannot run: its devices come from get_topology_desc, and exist only to"
        " compile for. Use jit(f).lower(...).compile() and jax_npu.estimate, or place the arrays"
        ' on jax.devices("npu")'
    )


class _NamedCpu:
    """A back end under a name that JAX allows to use its persistent cache."""

    platform = "cpu"

    def __init__(self, backend: Any) -> None:
        self._backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self._backend, name)


def _is_cache_used(original: Function, backend: Any) -> bool:
    """JAX cannot load an entry for a topology, and would warn each time that it found one."""
    return not _is_topology(backend) and original(_NamedCpu(backend))
