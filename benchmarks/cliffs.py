"""Common functions and their gradients beside the roofline, on a modelled 910B2. Nothing runs.

The floor is one launch, and the arguments and results crossing memory once.
"""

import argparse
import os
import re
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from everyday_functions import FUNCTIONS

import jax_npu

LAUNCH_SECONDS, BYTES_PER_SECOND = 5e-6, 1.4e12


def gradient(function: Callable[..., Any], cotangent: Any, first: Any, *rest: Any) -> Any:
    return jax.vjp(lambda x: function(x, *rest), first)[1](cotangent)


def with_gradients(only: str) -> Iterator[tuple[str, Callable[..., Any], tuple]]:
    for name, (function, *arguments) in FUNCTIONS.items():
        if re.search(only, name):
            yield name, function, tuple(arguments)
            result = jax.eval_shape(function, *arguments)
            ends = jax.tree.leaves((arguments[0], result))
            if all(jnp.issubdtype(x.dtype, jnp.floating) for x in ends):
                yield f"gradient of {name}", partial(gradient, function), (result, *arguments)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="the functions whose name has this pattern")
    parser.add_argument("--over", type=float, default=10, help="list those above this ratio")
    parser.add_argument("--explain", action="store_true", help="print their estimates' tables")
    options = parser.parse_args()
    os.environ.update(JAX_NPU_RUNTIME="simulator", JAX_NPU_SOC="Ascend910B2")
    jax.config.update("jax_default_device", jax.devices("npu")[0])

    print("| Function | First argument | Modelled µs | Times the floor |\n|---|---|--:|--:|")
    ratios = []
    for name, function, arguments in with_gradients(options.only):
        cost = jax_npu.estimate(jax.jit(function).lower(*arguments).compile())
        arrays = jax.tree.leaves((arguments, jax.eval_shape(function, *arguments)))
        floor = LAUNCH_SECONDS + sum(x.size * x.dtype.itemsize for x in arrays) / BYTES_PER_SECOND
        ratios.append(cost.device_seconds / floor)
        if ratios[-1] > options.over:
            first = arguments[name.startswith("gradient of")]
            figures = f"{1e6 * cost.device_seconds:,.0f} | {ratios[-1]:.0f}"
            print(f"| {name} | `{first.dtype}{list(first.shape)}` | {figures} |", flush=True)
            if options.explain:
                print(cost)
    over = sum(x > options.over for x in ratios)
    mean = statistics.geometric_mean(max(x, 1) for x in ratios)
    print(f"\n{over} of {len(ratios)} are over {options.over:g}; the geometric mean is {mean:.1f}")


if __name__ == "__main__":
    main()
