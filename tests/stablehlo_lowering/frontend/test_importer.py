import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.compiled_programs import normal, program_of
from tests.cpu_oracle import run_on

INTEGERS = ["bool", "int4", "int8", "uint16", "int32"]
INEXACT = ["float8_e5m2", "float16", "bfloat16", "float32", "complex64"]


@pytest.mark.parametrize("length", [1, 7, 300])  # MLIR prints these in three different ways.
@pytest.mark.parametrize("name", INTEGERS + INEXACT)
def test_constants_arrive_exactly(name, length):
    dtype = jnp.dtype(name)
    values = np.round(normal(length) * 4) * (normal(length, seed=1) > -0.5)
    if jnp.issubdtype(dtype, jnp.inexact):
        values[0] = -np.inf
    array = values.astype(np.int32 if "int" in name else values.dtype).astype(dtype)
    np.testing.assert_array_equal(run_on("npu", lambda: jnp.asarray(array))[0], array, strict=True)


def test_steps_are_labelled_with_the_users_scopes_through_calls():
    @jax.jit
    def inner(x):
        with jax.named_scope("inside"):
            return jnp.exp(x)

    def outer(x):
        with jax.named_scope("outside"):
            return inner(x)

    (step,) = program_of(outer, normal(4)).steps
    assert "outside/jit(inner)/inside/exp (test_importer.py:" in step.label
