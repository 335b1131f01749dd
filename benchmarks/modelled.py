"""Modelled 910B2 times of our kernels, beside the vendor library's measured times.

Nothing here runs on a card. The model (docs/simulator.md) is not fitted to these measurements,
which are those of tasks/metadata/910b2.json in hicann/cann-bench at d59d44c.
"""

import functools
import os
import statistics
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from ascend_simulator.profile import Counters, profile

F16, BF16, F32, I32 = jnp.float16, jnp.bfloat16, jnp.float32, jnp.int32


def rms_norm(x: jax.Array, scale: jax.Array) -> jax.Array:
    wide = x.astype(F32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + 1e-6) * scale).astype(
        x.dtype
    )


FUNCTIONS: dict[str, Callable[..., jax.Array]] = {
    "sigmoid": jax.nn.sigmoid,
    "GELU, erf": functools.partial(jax.nn.gelu, approximate=False),
    "GELU, tanh": jax.nn.gelu,
    "softmax": jax.nn.softmax,
    "RMS norm": rms_norm,
    "transpose": jnp.transpose,
}
MEASURED_MICROSECONDS = [
    ("sigmoid", F16, (1024, 1024), 5.3),
    ("sigmoid", F32, (2048, 2048), 18.1),
    ("sigmoid", BF16, (4096, 4096), 35.9),
    ("sigmoid", F16, (8192, 8192), 142.2),
    ("sigmoid", F32, (8192, 8192), 360.2),
    ("GELU, erf", F32, (2048, 2048), 17.3),
    ("GELU, erf", BF16, (4096, 4096), 62.3),
    ("GELU, tanh", F16, (8192, 8192), 232.6),
    ("GELU, tanh", F32, (8192, 8192), 354.2),
    ("softmax", F16, (1023, 2047), 20.0),
    ("softmax", F32, (2048, 2048), 38.0),
    ("softmax", BF16, (4096, 4096), 91.8),
    ("softmax", F32, (8192, 8192), 422.7),
    ("RMS norm", F16, (4096, 768), 21.2),
    ("RMS norm", F32, (4096, 1024), 31.9),
    ("RMS norm", F16, (4096, 4096), 75.7),
    ("RMS norm", F32, (4096, 8192), 145.8),
    ("transpose", F32, (2048, 2048), 40.3),
    ("transpose", BF16, (4096, 4096), 70.6),
    ("transpose", I32, (8192, 8192), 555.0),
]


def model(name: str, dtype: jax.typing.DTypeLike, shape: tuple[int, int]) -> Counters:
    shapes = [shape, shape[-1:]] if name == "RMS norm" else [shape]
    arguments = jax.device_put([np.ones(s, dtype) for s in shapes], jax.devices("npu")[0])
    with profile() as report:
        jax.jit(FUNCTIONS[name])(*arguments).block_until_ready()
    return report.total


def main() -> None:
    os.environ.update(JAX_NPU_RUNTIME="simulator", JAX_NPU_SOC="Ascend910B2")
    print(
        "| Kernel | Type | Shape | Ours, modelled µs | Roofline µs | Vendor, measured µs | Ratio |"
    )
    print("|---|---|--:|--:|--:|--:|--:|")
    ratios = []
    for name, dtype, shape, measured in MEASURED_MICROSECONDS:
        counters = model(name, dtype, shape)
        modelled, roofline = 1e6 * counters.modelled_seconds, 1e6 * counters.roofline_seconds
        ratios.append(modelled / measured)
        print(
            f"| {name} | {np.dtype(dtype)} | {shape[0]} x {shape[1]} | {modelled:.1f}"
            f" | {roofline:.1f} | {measured} | {ratios[-1]:.2f} |",
            flush=True,
        )
    print(f"| Geometric mean | | | | | | {statistics.geometric_mean(ratios):.2f} |")


if __name__ == "__main__":
    main()
