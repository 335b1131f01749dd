import jax
import jax.numpy as jnp
import numpy as np
import pytest
from absl.testing import parameterized
from jax import lax

from stablehlo_lowering import program
from tests.compiled_programs import normal, program_of, steps_of
from tests.cpu_oracle import assert_like_cpu, run_on

LENGTHS = {"a": 3, "b": 5, "c": 7, "d": 2, "e": 9, "o": 1, "z": 0}


class DotTest(parameterized.TestCase):
    @parameterized.parameters(
        *["ab,bc->ac", "ba,cb->ca", "abc,cbe->ea", "abc,cba->b"],
        *["dabc,cedb->aed", "ab,b->a", "a,a->", "a,b->ba", "ao,ob->ab", "az,zb->ab", "za,ab->zb"],
    )
    def test_arrangements_of_axes(self, spec):
        shapes = [[LENGTHS[axis] for axis in x] for x in spec.partition("->")[0].split(",")]
        assert_like_cpu(lambda x, y: jnp.einsum(spec, x, y), *(normal(*x) for x in shapes))

    @parameterized.parameters(
        ("bfloat16", "bfloat16", "bfloat16"),
        ("bfloat16", "bfloat16", "float32"),
        ("float16", "float16", "float16"),
        ("float32", "bfloat16", "float32"),
        ("float32", "int32", "float32"),
        ("float8_e4m3fn", "float8_e4m3fn", "float32"),
        ("int8", "int8", "int32"),
        ("uint32", "uint32", "uint32"),
        ("bool", "bool", "bool"),
    )
    def test_types(self, left, right, result):
        rng = np.random.default_rng(0)
        x, y = rng.integers(-3, 4, (6, 11)), rng.integers(-3, 4, (11, 10))
        assert_like_cpu(
            lambda x, y: lax.dot(x, y, preferred_element_type=result),
            x.astype(jnp.dtype(left)),
            y.astype(jnp.dtype(right)),
            tolerance=0,
        )

    def test_only_tensorfloat32_loses_precision(self):
        def product(precision):
            return lambda x: lax.dot(x, x, precision=precision)

        x = normal(16, 16)
        exact = x.astype(np.float64) @ x
        errors = [
            np.abs(run_on("npu", product(precision), x)[0] - exact).max()
            for precision in ("default", "highest", "high", lax.DotAlgorithmPreset.TF32_TF32_F32)
        ]
        assert max(errors[:3]) < 1e-5 < errors[3] < 1e-1


def test_a_narrower_result_does_not_narrow_the_operands():
    x, y = np.array([[1e300, 1 + 2**-40, -1]]), np.array([[0.0], [1], [1]])
    with jax.enable_x64(True):
        (actual,) = run_on("npu", lambda *xs: lax.dot(*xs, preferred_element_type="float32"), x, y)
    assert actual == 2**-40


def test_an_operand_that_is_rounded_to_bfloat16_stays_finite():
    x = np.array([[0, 2], [0.5, 0]], jnp.bfloat16)
    w = np.float32([[np.finfo(np.float32).min, np.inf, 1], [1, 1, np.nan]])
    assert_like_cpu(lambda x, w: (x @ w).astype(x.dtype), x, w, tolerance=2**-7)


def test_an_operand_that_runs_along_rows_whichever_way_it_is_read():
    def product(x, y):
        return x.transpose(1, 0, 3, 2).reshape(6, 64, 32) @ y

    assert_like_cpu(product, normal(2, 2, 32, 96), normal(6, 32, 96), tolerance=1e-4)


@pytest.mark.parametrize("dtype, is_folded", [("float32", True), ("bfloat16", False)])
def test_only_a_product_of_float32_takes_its_bias(dtype, is_folded):
    """With 16-bit factors the library would add it in another kernel, which fuses with nothing."""

    def layer(x, w, bias):
        return jnp.matmul(x, w, preferred_element_type=jnp.float32) + bias

    x = normal(32, 32).astype(dtype)
    (product,) = steps_of(program_of(layer, x, x, x[0]), program.Matmul)
    assert (product.bias is not None) == is_folded
