"""float64 in software: exact operations against NumPy and fractions, functions against mpmath."""

import math
from fractions import Fraction

import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from awkward_values import SPECIAL_FLOATS, assert_identical, assert_identical_to_cpu, pairs, run
from jax import lax

INFO = np.finfo(np.float64)
NEAREST_TO_A_RIGHT_ANGLE = 6381956970095103 * 2.0**797
NORMAL_EDGES = [INFO.max, 2.0**52 + 1, 2.0**52 - 0.5, 1 - 2**-53, 1 + 2**-52, 0.5 - 2**-54, 709.7]
SUBNORMALS = [INFO.smallest_subnormal, 1e-310, INFO.tiny - INFO.smallest_subnormal, INFO.tiny]
EDGES = np.array([*SPECIAL_FLOATS, *(s * x for x in NORMAL_EDGES + SUBNORMALS for s in (1, -1))])


@pytest.fixture(autouse=True)
def with_x64():
    with jax.enable_x64(), np.errstate(all="ignore"):
        yield


def drawn(count, seed):
    """Any bits; everyday sizes; neighbours of 1; and short numbers, whose results often tie."""
    rng = np.random.default_rng(seed)

    def scaled(x, low, high):
        return x * 2.0 ** rng.integers(low, high, count)

    short = rng.integers(-(2**27), 2**27, count)
    return np.concatenate(
        [
            rng.integers(-(2**63), 2**63, count).view(np.float64),
            scaled(rng.normal(size=count), -8, 11),
            1 + scaled(rng.normal(size=count), -52, 0),
            scaled(short, -1100, -1000),
            scaled(short, -560, -530),
            scaled(short, -40, 0),
        ]
    )


def operands(count):
    return [np.append(edges, drawn(count, seed)) for seed, edges in enumerate(pairs(EDGES))]


def test_exact_operations_round_correctly():
    names = ["add", "subtract", "multiply", "divide", "less", "less_equal", "equal", "not_equal"]
    unary = ["sqrt", "floor", "ceil", "rint", "negative", "abs", "isfinite"]

    def everything(module, x, y):
        results = {name: getattr(module, name)(x, y) for name in names}
        return results | {name: getattr(module, name)(x) for name in unary}

    x, y = operands(1000)
    actual = run("npu", lambda x, y: everything(jnp, x, y) | {"fmod": lax.rem(x, y)}, x, y)
    for name, expected in (everything(np, x, y) | {"fmod": np.fmod(x, y)}).items():
        assert_identical(actual[name], expected, name)


def test_choices_and_roundings_are_those_of_the_cpu():
    def everything(x, y):
        results = {"max": lax.max(x, y) + 1, "min": lax.min(x, y) + 1, "sign": lax.sign(x)}
        results |= {"clamp": lax.clamp(y, x, 2.0) + 1, "round": lax.round(x)}
        return results | {str(n): lax.reduce_precision(x, *n) for n in [(8, 23), (11, 3), (5, 52)]}

    x, y = (np.where((v != 0) & (abs(v) < INFO.tiny), 7.5, v) for v in operands(100))  # It flushes.
    assert_identical_to_cpu(everything, x, y)


def test_fma_rounds_once():
    fma = lax.composite(lambda x, y, z: x * y + z, "npu.fma")  # JAX 0.10 has no `lax.fma`.
    x, y = operands(100)
    z = np.concatenate([-x * y, np.random.default_rng(0).permutation(x), x * y * 2.0**53, x * 0])
    x, y = np.tile(x, 4), np.tile(y, 4)

    def exactly(x, y, z):
        if x == 0 or y == 0 or not np.isfinite([x, y]).all():
            return x * y + z
        if not np.isfinite(z):
            return z
        total = Fraction(x) * Fraction(y) + Fraction(z)
        overflows = abs(total) >= 2**1024 - 2**970
        return (math.inf if total > 0 else -math.inf) if overflows else float(total)

    assert_identical(run("npu", fma, x, y, z), np.array(list(map(exactly, x, y, z))))


def assert_within(ulps, actual, plain, precise, *arguments):
    """NumPy's `plain` decides where the result is zero, infinite or NaN, or an argument is."""
    expected = plain(*arguments)
    is_special = np.any([(v == 0) | ~np.isfinite(v) for v in (expected, *arguments)], axis=0)
    is_exact = (expected == 0) | ~np.isfinite(expected)
    assert_identical(actual[is_exact], expected[is_exact])
    np.testing.assert_allclose(actual[is_special], expected[is_special], rtol=INFO.eps)
    with mpmath.workprec(100):
        for result, *xs in zip(*(v[~is_special] for v in (actual, *arguments)), strict=True):
            exact = precise(*map(mpmath.mpf, xs))
            assert abs(mpmath.mpf(result) - exact) <= ulps * mpmath.mpf(math.ulp(float(exact))), xs


FUNCTIONS = {
    "exp": (lax.exp, np.exp, mpmath.exp),
    "exp2": (lax.exp2, np.exp2, lambda x: 2**x),
    "expm1": (lax.expm1, np.expm1, lambda x: mpmath.expm1(max(x, -99))),
    "log": (lax.log, np.log, mpmath.log),
    "log2": (lax.composite(jnp.log2, "npu.log2"), np.log2, lambda x: mpmath.log(x, 2)),
    "log1p": (lax.log1p, np.log1p, mpmath.log1p),
    "cbrt": (lax.cbrt, np.cbrt, lambda x: mpmath.sign(x) * mpmath.cbrt(abs(x))),
    "tanh": (lax.tanh, np.tanh, mpmath.tanh),
    "erf": (lax.erf, np.vectorize(math.erf), mpmath.erf),
    "logistic": (
        lax.composite(lax.logistic, "npu.logistic"),
        lambda x: np.exp(-np.logaddexp(0, -x)),
        lambda x: 1 / (1 + mpmath.exp(-x)),
    ),
    "sin": (lax.sin, np.sin, mpmath.sin),
    "cos": (lax.cos, np.cos, mpmath.cos),
    "tan": (lax.tan, np.tan, mpmath.tan),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_nearly_correctly_rounded(name):
    function, plain, precise = FUNCTIONS[name]
    x = np.concatenate(
        [EDGES, drawn(100, 0), np.arange(20) * np.pi / 2, [NEAREST_TO_A_RIGHT_ANGLE]]
    )
    assert_within(0.65, run("npu", function, x), plain, precise, x)


def test_functions_of_two_arguments():
    x, y = operands(50)
    assert_within(0.65, run("npu", lax.atan2, x, y), np.arctan2, mpmath.atan2, x, y)
    # Unrelated arguments nearly always give 0, 1 or infinity, so half are drawn to do neither.
    exponents = np.random.default_rng(0).uniform(-740, 709, x.size) / np.log(abs(x))
    x, y = np.append(x, abs(x)), np.append(y, exponents)
    assert_within(1.5, run("npu", lax.pow, x, y), np.power, mpmath.power, x, y)
