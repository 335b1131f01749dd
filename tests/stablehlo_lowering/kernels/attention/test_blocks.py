"""What no kernel takes runs a block of queries at a time, and gives what XLA:CPU gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.attention_forms import GENERATED, IN_BLOCKS, LENGTHS, check, with_gradients
from tests.compiled_programs import program_of


@pytest.mark.parametrize("name", GENERATED)
def test_without_generated_kernels(name, remarks, disable):
    disable("attention_kernels")
    check(with_gradients(GENERATED[name][0]))
    (remark,) = remarks
    assert "in blocks of 32 queries, because JAX_NPU_DISABLE names attention_kernels" in remark


@pytest.mark.parametrize("name", IN_BLOCKS)
def test_in_blocks(name, remarks):
    form, reason = IN_BLOCKS[name]
    check(with_gradients(form))
    (remark,) = remarks
    assert "in blocks of 32 queries" in remark
    assert reason in remark.partition("in blocks")[2]


def test_weights_that_are_returned_too(remarks):
    def function(q, k, v, _):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights, weights.max(2)

    check(function)
    assert "used elsewhere" in remarks[0]


def test_blocks_take_memory_linear_in_the_length():
    def scratch(length):
        arrays = np.zeros((3, 1, length, 8, 64), jnp.bfloat16)
        return program_of(with_gradients(IN_BLOCKS["sine"][0]), *arrays, LENGTHS).arena_size

    assert scratch(16384) < 2.2 * scratch(8192)
