"""Measures the worst error of each float32 function on "npu", against NumPy in float64.

python benchmarks/accuracy.py [--per-exponent 4096]
"""

import argparse
from collections.abc import Callable

import jax
import numpy as np
import scipy.special
from jax import lax

Function = Callable[..., np.ndarray]

UNARY: dict[str, tuple[Callable[..., jax.Array], Function]] = {
    "exp": (lax.exp, np.exp),
    "exp2": (lax.exp2, np.exp2),
    "expm1": (lax.expm1, np.expm1),
    "log": (lax.log, np.log),
    "log1p": (lax.log1p, np.log1p),
    "rsqrt": (lax.rsqrt, lambda x: 1 / np.sqrt(x)),
    "cbrt": (lax.cbrt, np.cbrt),
    "tanh": (lax.tanh, np.tanh),
    "erf": (lax.erf, scipy.special.erf),
    "sin": (lax.sin, np.sin),
    "cos": (lax.cos, np.cos),
    "tan": (lax.tan, np.tan),
}


def every_exponent(rng: np.random.Generator, count: int) -> np.ndarray:
    """`count` numbers of each sign and exponent, the first and the last among them."""
    fractions = rng.integers(1 << 23, size=(512, count), dtype=np.uint32)
    fractions[:, :2] = 0, (1 << 23) - 1
    return (np.arange(512, dtype=np.uint32)[:, None] << 23 | fractions).ravel().view(np.float32)


def near_right_angles(count: int) -> np.ndarray:
    """Where reducing the argument cancels the most."""
    return (np.arange(count) * (np.pi / 2)).astype(np.float32)


def ulps(actual: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """A wrong NaN or sign of zero counts as infinite. Infinity lies one step past the largest."""
    spacing = 2.0 ** (np.clip(np.frexp(exact)[1], -125, 128) - 24)
    a, e = (np.clip(x.astype(np.float64), -(2.0**128), 2.0**128) for x in (actual, exact))
    error = np.nan_to_num(abs(a - e) / np.where(np.isinf(exact), 2.0**104, spacing), nan=np.inf)
    error[(exact == 0) & ((actual != 0) | (np.signbit(actual) != np.signbit(exact)))] = np.inf
    return np.where(np.isnan(actual) & np.isnan(exact), 0, error)


def report(
    name: str, function: Callable[..., jax.Array], reference: Function, *xs: np.ndarray
) -> None:
    actual = np.asarray(jax.jit(function)(*jax.device_put(xs, jax.devices("npu")[0])))
    error = ulps(actual, reference(*(x.astype(np.float64) for x in xs)))
    worst = error.argmax()
    print(f"| `{name}` | {error[worst]:.1f} | {', '.join(str(x[worst]) for x in xs)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-exponent", type=int, default=4096)
    count, rng = parser.parse_args().per_exponent, np.random.default_rng(0)
    x = np.concatenate([every_exponent(rng, count), near_right_angles(256 * count)])

    print("| Function | Worst error (ulp) | At |\n|---|---|---|")
    for name, (function, reference) in UNARY.items():
        report(name, function, reference, x)
    # Unrelated arguments nearly always give 0, 1 or infinity, so half are drawn to do neither.
    other, twice = rng.permutation(x), np.tile(x, 2)
    exponent = (rng.uniform(-150, 128, x.size) / np.log2(abs(x))).astype(np.float32)
    report("pow", lax.pow, np.power, twice, np.append(other, exponent))
    near = (x * rng.standard_cauchy(x.size)).astype(np.float32)
    report("atan2", lax.atan2, np.arctan2, twice, np.append(other, near))
    report("rem", lax.rem, np.fmod, twice, np.append(other, near))


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()
