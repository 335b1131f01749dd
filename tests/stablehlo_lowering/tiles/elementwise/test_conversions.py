import jax
import jax.numpy as jnp
import numpy as np
import pytest
from awkward_values import assert_identical, assert_identical_to_cpu, floats, integers, run
from jax import lax

TARGETS = "bool int4 int8 uint8 int16 int32 uint32 int64 uint64 bfloat16 float32 float64"
MINIFLOATS = [
    jnp.float8_e3m4, jnp.float8_e4m3, jnp.float8_e4m3fn, jnp.float8_e4m3fnuz,
    jnp.float8_e4m3b11fnuz, jnp.float8_e5m2, jnp.float8_e5m2fnuz, jnp.float8_e8m0fnu,
    jnp.float4_e2m1fn,
]  # fmt: skip


@pytest.fixture(autouse=True)
def _with_64_bits():
    with jax.enable_x64():
        yield


def to_every_type(x):
    return {name: lax.convert_element_type(x, jnp.dtype(name)) for name in TARGETS.split()}


@pytest.mark.parametrize("dtype", ["int8", "uint16", "uint32", "int64", "uint64"])
def test_from_integers(dtype):
    assert_identical_to_cpu(to_every_type, integers(dtype, 200))


def test_from_booleans():
    assert_identical_to_cpu(to_every_type, np.array([True, False]))


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_from_floats_saturates(dtype):
    limits = [
        sign * 2.0**n + step for n in (7, 8, 31, 32, 63, 64) for sign in (1, -1) for step in (0, -1)
    ]
    with np.errstate(over="ignore"):
        x = np.append(floats(dtype, 200, 70), np.array(limits, dtype))
    assert_identical_to_cpu(to_every_type, x)


def test_float64_rounds_once_even_among_subnormals():
    x = np.append(floats("float64", 900, 160), [1 + 2**-11 + 2**-40, 1 + 2**-24, 2.0**-150])
    single, half = run("npu", lambda x: (x.astype("float32"), x.astype("float16")), x)
    with np.errstate(over="ignore"):
        assert_identical(single, x.astype("float32"))
        assert_identical(half, x.astype("float16"))
    assert_identical(run("npu", lambda x: x.astype("float64"), single), single.astype("float64"))


@pytest.mark.parametrize("dtype", MINIFLOATS)
def test_minifloats_at_every_code_and_tie(dtype):
    codes = np.arange(1 << jnp.finfo(dtype).bits, dtype=np.uint8).view(dtype)
    values = np.sort(codes.astype(np.float32))
    ties = values[1:] / 2 + values[:-1] / 2
    x = np.concatenate([values, ties, np.nextafter(ties, np.float32(0)), floats("float32")])
    wide, narrow = run("npu", lambda c, x: (c.astype("float32"), x.astype(dtype)), codes, x)
    assert_identical(wide, codes.astype(np.float32))
    assert_identical(narrow, x.astype(dtype))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_a_round_trip_rounds(dtype):
    x = floats("float32", largest_exponent=5)
    result = run("npu", lambda x: (x * 3).astype(dtype).astype("float32") * 2, x)
    assert_identical(result, (x * 3).astype(dtype).astype("float32") * 2)


def test_bitcasts_keep_every_bit():
    def bitcasts(x):
        cast = lax.bitcast_convert_type
        return {
            "same width": cast(cast(x, jnp.float32), jnp.uint32),
            "halves": cast(cast(x, jnp.bfloat16), jnp.int16),
            "bytes": cast(x + 1, jnp.uint8) + 1,
            "nibbles": cast(x, jnp.uint4),
            "from nibbles": cast(x.astype(jnp.int4), jnp.uint8),
            "doubled": cast(x, jnp.int64),
        }

    x = np.random.default_rng(0).integers(-(2**31), 2**31, (300, 2), np.int32)
    assert_identical_to_cpu(bitcasts, x)
