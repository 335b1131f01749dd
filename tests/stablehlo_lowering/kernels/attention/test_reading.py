"""Any spelling of a softmax is read as one, and nothing else is."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stablehlo_lowering.program import LibraryCall
from tests.attention_forms import SHAPE, check, with_gradients
from tests.compiled_programs import normal, program_of, steps_of


def test_cross_entropy_is_not_attention(remarks):
    def loss(x, w):
        return -jax.nn.log_softmax(x @ w)[jnp.arange(80), jnp.arange(80)].mean()

    program_of(jax.grad(loss, (0, 1)), normal(80, 16), normal(16, 256))
    assert not remarks


def attention_with(change_weights=lambda x, n: x, change_output=lambda x, e: x / sums(e)):
    def form(q, k, v, lengths):
        s = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=np.float32) / 4
        e = jnp.exp(s - s.max(-1, keepdims=True))
        weights = change_weights(e, lengths[:, None, None, None].astype(np.float32))
        return change_output(jnp.einsum("bhqk,bkhd->bhqd", weights, v), e)

    return form


def sums(exponentials):
    return exponentials.sum(-1, keepdims=True)


NEAR_MISSES = {
    "the sum squared": attention_with(change_output=lambda x, e: x / sums(e) ** 2),
    "the sum and an epsilon": attention_with(change_output=lambda x, e: x / (sums(e) + 0.5)),
    "the sum of other rows": attention_with(change_output=lambda x, e: x / sums(e)[:, ::-1]),
    "a length of 0 over itself": attention_with(lambda e, n: e * n / n),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_near_misses_of_a_late_division(name, remarks):
    check(with_gradients(NEAR_MISSES[name]))
    assert "fused as generated kernels" in remarks[0]


@pytest.mark.parametrize(
    ("algorithm", "dtype"), [("BF16_BF16_F32", "bfloat16"), ("BF16_BF16_F32_X3", "float32")]
)
def test_only_an_algorithm_of_one_pass_rounds_the_weights(algorithm, dtype, remarks):
    def form(q, k, v):
        s = jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=np.float32)
        weights, wide = jax.nn.softmax(s), v.astype(np.float32)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, wide, precision=algorithm).astype(v.dtype)

    (call,) = steps_of(program_of(form, *normal(3, *SHAPE).astype(jnp.bfloat16)), LibraryCall)
    assert call.arguments[0].dtype == dtype
