"""What is folded or recognised in canonical form gives the CPU's results."""

import jax.numpy as jnp
import numpy as np
import pytest
from cpu_oracle import assert_like_cpu
from jax import lax

from stablehlo_lowering import program
from tests.compiled_programs import normal, program_of, steps_of


def test_folded_extremes_order_the_zeros():
    def signs(x):
        zeros = jnp.zeros_like(x), -jnp.zeros_like(x)
        return [x / f(*pair) for f in (lax.max, lax.min) for pair in (zeros, zeros[::-1])]

    assert_like_cpu(signs, np.ones(3, np.float32))


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "uint32"])
def test_arithmetic_on_iotas_wraps_around(dtype):
    def counts(x):
        i, j = (lax.broadcasted_iota(dtype, x.shape, axis) for axis in (0, 1))
        top = np.array(np.iinfo(dtype).max, dtype)
        forms = [i * 7 + j, 9 - j, i - j, j + (top - 3), (i * 60).astype("int32") + 1]
        forms += [jnp.where(j - 2 < 0, j + 5, j), (j * 50) >> 7, jnp.minimum(i + 9, j), j > top - 1]
        flat = i.ravel() * 2 + j.ravel(), j.T.ravel() + j.ravel()
        return [x + y.astype("int32").reshape(x.shape) for y in (*forms, *flat)]

    assert_like_cpu(counts, np.zeros((5, 6), np.int32))


def test_a_branch_leaves_a_transpose_with_its_product():
    def guarded(a, b, flag):
        gradient = (a @ b).T
        return lax.cond(flag, lambda: gradient * 2, lambda: gradient + 1)

    found = program_of(guarded, normal(64, 32), normal(32, 48), np.True_)
    (product,) = steps_of(found, program.Matmul)
    assert product.out.shape == (48, 64)
