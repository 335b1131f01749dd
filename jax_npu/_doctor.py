"""Says what is installed and what it found, even when the npu cannot start."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from collections.abc import Callable

import jax
import numpy as np

from jax_npu import _cann, _runtime
from jax_npu._settings import Settings
from jax_npu._version import __version__

_PACKAGES = ("jax", "jaxlib", "ascendnpu-ir", "msgspec", "numpy", "scipy-openblas32")
_RELEVANT_VARIABLE = re.compile(r"JAX_NPU_|JAX_PLATFORMS|ASCEND_|HCCL_")


def report() -> bool:
    """Prints a line for each subject, and returns whether all is well."""
    subjects: dict[str, Callable[[], str]] = {
        "jax-npu": lambda: __version__,
        "packages": lambda: ", ".join(f"{p} {importlib.metadata.version(p)}" for p in _PACKAGES),
        "python": lambda: f"{platform.python_version()} on {platform.platform()}",
        "environment": _environment,
        "runtime": _choice,
        "devices": _devices,
        "default": lambda: str(jax.default_backend()),
        "kernel cache": _cache,
        "last step": _last_step,
        "first kernel": _first_kernel,
    }
    problems: list[str] = []
    for subject, describe in subjects.items():
        try:
            finding = describe()
        except Exception as error:  # Whatever went wrong is the finding.
            is_repeat = any(problem in str(error) for problem in problems)
            finding = "PROBLEM: " + ("as above" if is_repeat else str(error))
            problems.append(str(error))
        print(f"{subject + ':':14}{finding}".replace("\n", "\n" + " " * 14), flush=True)
    return not problems


def _environment() -> str:
    names = sorted(filter(_RELEVANT_VARIABLE.match, os.environ))
    return "\n".join(f"{name}={os.environ[name]}" for name in names) or "nothing relevant is set"


def _choice() -> str:
    uses_cann, reason = _runtime.choose()
    if not uses_cann:
        return f"the simulator, because {reason}"
    cann = _cann.find_installation()
    return f"CANN {cann.version} at {cann.root}, because {reason}"


def _devices() -> str:
    cores = _runtime.start().vector_cores
    return "\n".join(
        f"{device} {device.device_kind}, {cores} vector cores,"
        f" {device.memory_stats()['bytes_limit'] / 2**30:.1f} GiB"
        for device in jax.local_devices(backend="npu")
    )


def _cache() -> str:
    from stablehlo_lowering.toolchain.cache import DiskCache

    cache = DiskCache(Settings.from_environment().cache_dir)
    return f"{cache.directory}, {cache.size() / 2**20:.1f} of {cache.limit / 2**20:.0f} MiB used"


def _last_step() -> str:
    """Makes a binary of each kind, since each links another part of Huawei's device library."""
    from stablehlo_lowering.toolchain import KernelCompiler

    runtime = _runtime.start()
    compiler = KernelCompiler(runtime.compiler_target, runtime.last_step(), cache_dir=None)
    kernels = [compiler.submit(_sample(kind)) for kind in ("vector", "cube", "mixed")]
    kinds = ", ".join(kernel.result().kind for kernel in kernels)
    tool = "CANN's hivmc linked" if runtime.cann else "the simulator assembled"
    return f"{tool} a kernel of each kind: {kinds}"


def _sample(kind: str) -> str:
    from stablehlo_lowering.codegen.writer import write_kernel
    from stablehlo_lowering.tiles import KernelBuilder

    k = KernelBuilder(_runtime.start().target())
    tile = k.buffer("in", "f32").load(0, (32, 32), (32, 1))
    if kind != "vector":
        tile = k.dot(tile, tile)
    if kind != "cube":
        tile = tile.exp()
    k.buffer("out", "f32").store(tile, 0, (32, 1))
    return write_kernel(k.finish(kind)).text


def _first_kernel() -> str:
    values = np.arange(100, dtype=np.float32)
    device = jax.local_devices(backend="npu")[0]
    if not np.array_equal(
        jax.jit(lambda x: 2 * x + 1)(jax.device_put(values, device)), 2 * values + 1
    ):
        raise RuntimeError("it ran, but gave wrong numbers; run `python -m jax_npu selftest`")
    return "compiled, ran and gave the right numbers"
