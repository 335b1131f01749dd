"""Every use of JAX's private modules, so that a new JAX release has one file to check."""

from __future__ import annotations

import functools
import math
import types
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import jax
from jax._src import (
    array,
    callback,
    compilation_cache,
    compiler,
    debugging,
    dispatch,
    stages,
    xla_bridge,
)
from jax._src.interpreters import mlir
from jax._src.lib import _profiler, xla_client

if TYPE_CHECKING:
    from jax_npu._compilation import Compilation

PLATFORM = "npu"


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


def extend_jax(find_compilation: Callable[[Any], Compilation]) -> None:
    """Turns on the features that JAX grants only to a fixed list of platforms."""
    mlir._platforms_with_donation.append(PLATFORM)
    _enable_callbacks(find_compilation)
    _borrow_lowerings()
    _enable_newer_arithmetic()
    _enable_persistent_cache()
    _enable_as_text(find_compilation)


def _intercept(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces one of JAX's functions with one that takes the original as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def intercepted(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, intercepted)

    return install


def _enable_callbacks(find_compilation: Callable[[Any], Compilation]) -> None:
    """Lowers callbacks as for the CPU, where each is an index into the module's list of them."""
    from jax._src import checkify

    @_intercept(callback, "emit_python_callback")
    def emit(original: Any, ctx: Any, *args: Any, **kwargs: Any) -> Any:
        if tuple(ctx.module_context.platforms) == (PLATFORM,):
            as_cpu = ctx.module_context.replace(platforms=("cpu",), backend=None)
            ctx = ctx.replace(module_context=as_cpu)
        return original(ctx, *args, **kwargs)

    @_intercept(compiler, "compile_or_get_cached")
    def compile_(
        original: Any,
        backend: Any,
        computation: Any,
        devices: Any,
        compile_options: Any,
        host_callbacks: Any,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        start = functools.partial(original, backend, computation, devices, compile_options)
        if backend.platform != PLATFORM or not host_callbacks:
            return start(host_callbacks, *args, **kwargs)
        executable = start([], *args, **kwargs)
        find_compilation(executable).callbacks = tuple(host_callbacks)
        return executable

    for primitive, rule in (
        (debugging.debug_callback_p, debugging.debug_callback_lowering),
        (debugging.debug_print_p, debugging.debug_print_lowering_rule),
        (checkify.check_p, checkify.check_lowering_rule),
    ):
        mlir.register_lowering(primitive, rule, platform=PLATFORM)


def _borrow_lowerings() -> None:
    """Rules that JAX keeps for other accelerators, though we can compile all that they emit."""
    from jax._src.lax import linalg, parallel
    from jax._src.tpu.linalg import eigh

    mlir.register_lowering(linalg.eigh_p, eigh._eigh_tpu_lowering, platform=PLATFORM)
    mlir.register_lowering(parallel.pbroadcast_p, parallel._pbroadcast_lowering, platform=PLATFORM)


def _enable_newer_arithmetic() -> None:
    """Sends as composites the operations that the plugin's StableHLO version lacks.

    `fmuladd` may round twice, so it does not ask for `fma`, which is slow to emulate.
    """
    from jax._src.lax import lax

    def unfused(a: Any, b: Any, c: Any) -> Any:
        return a * b + c

    def lowered(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
        function = plain if name == "fmuladd" else lax.composite(plain, f"{PLATFORM}.{name}")
        return mlir.lower_fun(
            lambda *xs, accuracy=None: function(*jax.numpy.broadcast_arrays(*xs)), False
        )

    formulas: dict[str, Callable[..., Any]] = {
        "exp2": lambda x: lax.exp(x * math.log(2)),
        "log2": lambda x: lax.log(x) / math.log(2),
        "fma": unfused,
        "fmuladd": unfused,
    }
    for name, plain in formulas.items():
        if (primitive := getattr(lax, f"{name}_p", None)) is not None:  # JAX 0.10 has only exp2.
            mlir.register_lowering(primitive, lowered(name, plain), platform=PLATFORM)


@functools.cache
def make_reads_interruptible() -> None:
    """jaxlib heeds Ctrl-C while it waits for an array, but not while it waits for its host copy."""
    read = array.ArrayImpl._value.fget  # type: ignore[attr-defined]

    def wait_and_read(self: Any) -> Any:
        if self._npy_value is None and not self.is_deleted() and not self.is_ready():
            self.block_until_ready()
        return read(self)

    array.ArrayImpl._value = property(wait_and_read)  # type: ignore[assignment, method-assign]


def _enable_persistent_cache() -> None:
    @_intercept(compilation_cache, "is_cache_used")
    def is_cache_used(original: Any, backend: Any) -> bool:
        is_ours = backend.platform == PLATFORM
        return bool(original(types.SimpleNamespace(platform="cpu") if is_ours else backend))


def _enable_as_text(find_compilation: Callable[[Any], Compilation]) -> None:
    """PJRT can describe an executable only as HLO, which ours is not."""

    @_intercept(stages.Executable, "as_text")
    def as_text(original: Any, self: Any) -> str:
        executable = self.xla_extension_executable()
        if executable.client.platform != PLATFORM:
            return str(original(self))
        return find_compilation(executable).text()
