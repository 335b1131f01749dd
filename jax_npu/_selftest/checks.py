"""The table of checks, and the comparison with the CPU that most of them are."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from jax_npu._settings import Settings

CHECKS: dict[str, Callable[[], None]] = {}
MOST_DEVICES = 8

Function = Callable[..., Any]


class Skipped(Exception):
    """The check cannot run on this machine."""


def check(name: str, feature: str | None = None) -> Callable[[Callable[[], None]], None]:
    """Registers a function that raises if something is wrong.

    If JAX_NPU_DISABLE can do without the `feature` that it tries, a failure says so.
    """

    def register(function: Callable[[], None]) -> None:
        CHECKS[name] = functools.partial(_try_feature, function, feature) if feature else function

    return register


def _try_feature(function: Callable[[], None], feature: str) -> None:
    try:
        function()
    except Skipped:
        raise
    except Exception as error:
        if feature in Settings.from_environment().disabled:
            raise
        raise RuntimeError(f"{error}\nTo do without it, set JAX_NPU_DISABLE={feature}") from error


def compared(name: str, *arguments: Any, tolerance: float = 1e-5) -> Callable[[Function], None]:
    """Registers a function that must give the same on the npu as on the CPU."""

    def register(function: Function) -> None:
        CHECKS[name] = lambda: assert_close(
            run_on("npu", function, *arguments), run_on("cpu", function, *arguments), tolerance
        )

    return register


def compared_on_mesh(name: str) -> Callable[[Function], None]:
    """`compared`, for a function of one shard. Its mesh is two wide, with axes "row", "column"."""

    def register(function: Function) -> None:
        def run(platform: str) -> Any:
            count = len(several_devices()) // 2 * 2
            mesh = Mesh(np.reshape(jax.devices(platform)[:count], (-1, 2)), ("row", "column"))
            rows = PartitionSpec(("row", "column"))
            mapped = jax.shard_map(function, mesh=mesh, in_specs=rows, out_specs=rows)
            return jax.device_get(jax.jit(mapped)(normal(count * count, 100)))

        CHECKS[name] = lambda: assert_close(run("npu"), run("cpu"), 1e-5)

    return register


def several_devices() -> list[Any]:
    if len(devices := jax.devices("npu")) < 2:
        raise Skipped("there is only one device")
    return list(devices[:MOST_DEVICES])


def run_on(platform: str, function: Function, *arguments: Any) -> Any:
    # XLA:CPU's YNN fusions can lose a NaN, or the wrap-around of a small integer.
    options = {"xla_cpu_experimental_ynn_fusion_type": ""} if platform == "cpu" else None
    with jax.default_device(jax.devices(platform)[0]):
        return jax.device_get(jax.jit(function, compiler_options=options)(*arguments))


def assert_close(actual: Any, expected: Any, tolerance: float) -> None:
    """The tolerance is both relative and absolute. Integers must be equal."""
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        got, wanted = np.asarray(got), np.asarray(wanted)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted, strict=True)
        else:
            wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), tolerance, tolerance)


def normal(*shape: int, dtype: Any = np.float32) -> np.ndarray:
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def integers(limit: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(shape).integers(0, limit, shape, np.int32)
