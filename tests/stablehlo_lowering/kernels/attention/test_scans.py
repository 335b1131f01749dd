"""Attention under a scan stacks no scores for its backward pass."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest

from tests.attention_forms import FUSED, LENGTHS, SHAPE, by_hand, check, scanned, with_gradients
from tests.compiled_programs import normal, program_of


def test_scores_that_nested_scans_keep_are_reported(remarks):
    program_of(with_gradients(scanned(scanned(by_hand()))), *normal(3, *SHAPE), LENGTHS)
    assert "a scan keeps its scores; use jax.checkpoint" in remarks[0]


def test_dropout_under_scan(remarks, disable):
    disable("attention_kernels")

    def layer(q, k, v, lengths):
        key = jax.random.fold_in(jax.random.key(0), lengths[0])
        return nn.dot_product_attention(q, k, v, dropout_rate=0.3, dropout_rng=key)

    check(with_gradients(scanned(layer)))
    assert ["in blocks" in remark for remark in remarks] == [True, True]


@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("layer", ["flax_padded", "grouped_causal"])
def test_a_scan_of_layers_stacks_no_scores(layer, devices, remarks):
    rows = jax.NamedSharding(jax.sharding.Mesh(jax.devices("npu")[:devices], "x"), jax.P("x"))
    arrays = [jax.ShapeDtypeStruct((2, 8192, 4, 64), jnp.bfloat16, sharding=rows)] * 3
    step = jax.jit(with_gradients(scanned(FUSED[layer])))
    memory = step.lower(*arrays, LENGTHS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 4 * 8192**2 * 2 / devices  # Half of one layer's scores.
    assert ["fused" in remark for remark in remarks] == [True, True]
