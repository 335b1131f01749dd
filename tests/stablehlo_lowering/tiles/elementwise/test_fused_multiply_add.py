"""`fma` rounds once over the whole range. Exact fractions are the oracle."""

import math
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.stablehlo_lowering.tiles.elementwise.awkward_values import assert_identical, run

# What `lax.fma` lowers to, which the oldest JAX lacks.
fma = lax.composite(lambda a, b, c: a * b + c, "npu.fma")


def rounded_once(a, b, c, form):
    if not all(map(math.isfinite, (a, b, c))) or a * b + c == 0 == a * b:
        return a * b + c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    exponent = abs(exact.numerator).bit_length() - exact.denominator.bit_length()
    unit = Fraction(2) ** (max(exponent, form.minexp) - form.nmant)
    result = float(round(exact / unit) * unit)
    return math.copysign(math.inf if abs(result) > float(form.max) else result, exact)


def triples(dtype, count):
    """Products of every size, some with few bits, and addends that cancel them or break a tie."""
    rng, form = np.random.default_rng(0), jnp.finfo(dtype)
    least = form.minexp - form.nmant

    def numbers(exponents):
        steps = 2.0 ** rng.choice([1, 3, form.nmant // 2 + 1, form.nmant], count)
        fractions = np.round(rng.uniform(1, 2, count) * steps) / steps * rng.choice([-1, 1], count)
        return (fractions * 2.0**exponents).astype(dtype)

    sizes = rng.choice([least, form.minexp, form.minexp // 2, 0, form.maxexp], count)
    sizes += rng.integers(-form.nmant, form.nmant, count) // rng.choice([1, 8], count)
    first = rng.integers(least, form.maxexp, count)
    a, b = numbers(first), numbers(sizes - first)
    addends = [
        (-np.float64(a) * np.float64(b)).clip(float(form.min), float(form.max)).astype(dtype),
        numbers(sizes + rng.integers(-2, 3, count)),
        numbers(sizes + rng.integers(0, form.nmant + 3, count)),
        numbers(rng.integers(least, form.maxexp, count)),
        numbers(np.full(count, least)),
        rng.choice([0, -0.0, np.inf, -np.inf, np.nan], count).astype(dtype),
    ]
    return np.tile(a, len(addends)), np.tile(b, len(addends)), np.concatenate(addends)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_one_rounding_at_every_size(dtype):
    with np.errstate(all="ignore"):
        a, b, c = triples(jnp.dtype(dtype), 4000)
    columns = (np.float64(x).tolist() for x in (a, b, c))
    expected = [rounded_once(*xs, jnp.finfo(dtype)) for xs in zip(*columns, strict=True)]
    assert_identical(run("npu", fma, a, b, c), np.array(expected).astype(a.dtype))


def test_scalars_and_constants():
    huge = np.float32(2.0**127)
    assert run("npu", fma, huge, np.float32(2), -huge) == huge
    halved = run("npu", lambda x: fma(x, jnp.full(9, 2.5), jnp.full(9, -huge)), np.full(9, huge))
    np.testing.assert_array_equal(halved, 1.5 * huge)
