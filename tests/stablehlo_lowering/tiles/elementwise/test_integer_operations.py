import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward_values import assert_identical_to_cpu, integers, pairs, run
from jax import lax

BINARY = [
    lax.add, lax.sub, lax.mul, lax.div, lax.rem, lax.max, lax.min, lax.lt, lax.ge, lax.eq,
    lax.bitwise_and, lax.bitwise_or, lax.bitwise_xor,
    lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical,
]  # fmt: skip
UNARY = [lax.neg, lax.sign, lax.bitwise_not, lax.population_count, lax.clz]


@pytest.fixture(autouse=True)
def _with_64_bits():
    with jax.enable_x64():
        yield


def every_operation(x, y):
    results = {f.__name__: f(x, y) for f in BINARY} | {f.__name__: f(x) for f in UNARY}
    return results | {"abs": jnp.abs(x), "wraps before comparing": x * y + x < y}


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64", "uint64"])
def test_operations_on_tiles(dtype):
    assert_identical_to_cpu(every_operation, *pairs(integers(dtype)))


@pytest.mark.parametrize("dtype", ["int16", "uint32"])
def test_operations_on_scalars(dtype):
    values = integers(dtype)
    for x in values[[0, 5, -1]]:
        for y in (*values[[0, -1]], *np.array([0, -1, 3]).astype(dtype)):
            assert_identical_to_cpu(every_operation, x, y)


@pytest.mark.parametrize("dtype", [jnp.int4, jnp.uint2])
def test_types_narrower_than_a_byte(dtype):
    def arithmetic(x, y):
        return {f.__name__: f(x, y) for f in (lax.add, lax.mul, lax.div, lax.max, lax.lt)}

    assert_identical_to_cpu(arithmetic, *pairs(integers(dtype)))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint32"])
def test_constant_divisors_and_shifts(dtype):
    def by_constants(x):
        divisions = [(f, n) for f in (lax.div, lax.rem) for n in (1, 7, 16)]
        shifts = [(f, n) for f in BINARY[-3:] for n in (0, 5, 40)]
        return {f"{f.__name__} {n}": f(x, x.dtype.type(n)) for f, n in divisions + shifts}

    assert_identical_to_cpu(by_constants, integers(dtype))


@pytest.mark.parametrize("dtype", ["int32", "uint32"])
def test_division_is_exact_around_multiples(dtype):
    rng, top = np.random.default_rng(1), np.iinfo(dtype).max
    divisor = np.maximum(rng.integers(top, size=30000) >> rng.integers(32, size=30000), 1)
    dividend = rng.integers(top, size=30000) // divisor * divisor + rng.integers(-1, 2, 30000)
    assert_identical_to_cpu(
        lambda x, y: {"div": lax.div(x, y)}, dividend.astype(dtype), divisor.astype(dtype)
    )


def test_booleans():
    def logic(x, y):
        operations = jnp.add, jnp.multiply, *BINARY[5:13], lax.ne, lax.le, lax.gt
        return {f.__name__: f(x, y) for f in operations} | {"select": lax.select(x, y, ~y)}

    assert_identical_to_cpu(logic, *pairs(np.array([False, True])))


def test_integer_power_wraps():
    x, n = pairs(np.array([0, 1, 2, 3, -1, -2, 7, 31, 33], np.int32))
    expected = [pow(int(a), int(b), 2**32) for a, b in zip(x, abs(n), strict=True)]
    np.testing.assert_array_equal(run("npu", jnp.power, x, abs(n)).view(np.uint32), expected)


def test_threefry_gives_the_same_bits():
    def draw(seed):
        key = jax.random.key(seed)
        return {
            "bits": jax.random.bits(key, (7, 33), "uint32"),
            "uniform": jax.random.uniform(key, (9,), "float32"),
        }

    assert_identical_to_cpu(draw, np.uint32(42))


@pytest.mark.parametrize("compare", [lax.eq, lax.ne, lax.ge])
def test_a_narrow_comparison_selects_64_bits(compare):
    i, x = np.arange(25, dtype=np.int32) % 3, np.arange(25) << 40
    with jax.enable_x64():
        chosen = run("npu", lambda i, x, y: jnp.where(compare(i, np.int32(1)), x, y), i, x, -x)
    np.testing.assert_array_equal(chosen, np.where(compare(i, np.int32(1)), x, -x))
