"""Modelled 910B2 times of attention in generated kernels, beside the vendor's plain attention.

Nothing here runs on a card. All forms are causal and in bfloat16. A run at the default size takes
a few minutes, since the simulator does the arithmetic.
"""

import argparse
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

import jax_npu
from ascend_simulator.profile import profile

Adjustment = Callable[[Array], Array]


def slopes(scores: Array) -> Array:
    _, heads, length, _ = scores.shape
    distances = jnp.arange(length)[:, None] - jnp.arange(length)
    return scores - 0.5 ** jnp.arange(1.0, heads + 1)[:, None, None] * distances


FORMS: dict[str, Adjustment] = {
    "plain": lambda scores: scores,
    "soft cap": lambda scores: 50 * jnp.tanh(scores / 50),
    "ALiBi": slopes,
}


def microseconds(function: Callable[..., Any], *arrays: Array) -> tuple[float, float]:
    """As the simulator models it, and as the compiler estimates it."""
    compiled = jax.jit(function).lower(*arrays).compile()
    with profile() as report:
        jax.block_until_ready(compiled(*arrays))
    return 1e6 * report.total.modelled_seconds, 1e6 * jax_npu.estimate(compiled).device_seconds


def times(adjust: Adjustment, arrays: list[Array]) -> dict[str, tuple[float, float]]:
    def forward(q: Array, k: Array, v: Array) -> Array:
        scores = jnp.einsum("bqhd,bkhd->bhqk", q, k).astype(jnp.float32) * q.shape[-1] ** -0.5
        logits = jnp.where(jnp.tri(q.shape[1], dtype=bool), adjust(scores), -jnp.inf)
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(logits).astype(v.dtype), v)

    def both(q: Array, k: Array, v: Array, cotangent: Array) -> Any:
        out, pull_back = jax.vjp(forward, q, k, v)
        return out, pull_back(cotangent)

    return {"forward": microseconds(forward, *arrays[:3]), "both": microseconds(both, *arrays)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", type=int, nargs=4, default=(1, 8192, 8, 128), help="B S N D")
    parser.add_argument("--only", choices=FORMS)
    options = parser.parse_args()
    os.environ.update(JAX_NPU_RUNTIME="simulator", JAX_NPU_SOC="Ascend910B2")
    data = np.random.default_rng(0).standard_normal((4, *options.shape), np.float32)
    arrays = jax.device_put(list(data.astype(jnp.bfloat16)), jax.devices("npu")[0])

    print("| Form | Passes | Modelled µs | Estimated µs | Modelled, over plain |")
    print("|---|---|--:|--:|--:|")
    found = {}
    for name in dict.fromkeys(["plain", options.only] if options.only else FORMS):
        found[name] = times(FORMS[name], arrays)
        for passes, (modelled, estimated) in found[name].items():
            ratio = modelled / found["plain"][passes][0]
            print(f"| {name} | {passes} | {modelled:.0f} | {estimated:.0f} | {ratio:.2f} |")


if __name__ == "__main__":
    main()
