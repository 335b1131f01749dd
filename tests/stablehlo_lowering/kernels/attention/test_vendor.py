"""Plain attention goes to the vendor's operator, and gives what XLA:CPU gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh

from tests.attention_forms import FUSED, attend, check, with_gradients
from tests.compiled_programs import normal, program_of
from tests.cpu_oracle import run_on


@pytest.mark.parametrize("name", FUSED)
def test_fused(name, remarks):
    check(with_gradients(FUSED[name]))
    assert remarks
    assert all("fused as FlashAttentionScore" in remark for remark in remarks)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float16])
def test_half_precision_with_masked_rows(dtype, remarks):
    check(with_gradients(FUSED["both_lengths_causal"]), dtype, tolerance=3e-2)
    assert "fused" in remarks[0]


@pytest.mark.parametrize("name", ["scan", "flax_padded"])
@pytest.mark.parametrize(
    ("others", "outcome"), [((), "generated kernels"), (("attention_kernels",), "32 queries")]
)
def test_without_the_vendors_operator(name, others, outcome, remarks, disable):
    disable("flash_attention", *others)
    check(with_gradients(FUSED[name]))
    assert all(f"{outcome}, because JAX_NPU_DISABLE" in x for x in remarks)
    assert remarks


@pytest.mark.parametrize("how", ["auto", "explicit", "shard_map"])
def test_sharding_by_batch_and_heads_gathers_nothing(how, remarks):
    def layers(q, k, v):
        return jax.lax.scan(lambda q, _: (attend(q, k, v, is_causal=True), None), q, length=2)[0]

    def gradients(layers):
        return jax.grad(lambda *xs: jnp.sin(layers(*xs)).sum(), (0, 1, 2))

    arrays = normal(2, 80, 8, 16), *normal(2, 2, 80, 2, 16)
    kinds = (AxisType.Explicit if how == "explicit" else AxisType.Auto,) * 2
    mesh = Mesh(np.reshape(jax.devices("npu")[:4], (2, 2)), ("data", "model"), kinds)
    spec = jax.P("data", None, "model")
    sharded = jax.device_put(arrays, jax.NamedSharding(mesh, spec))
    mapped = jax.shard_map(layers, mesh=mesh, in_specs=spec, out_specs=spec)
    with jax.set_mesh(mesh):
        step = jax.jit(gradients(mapped if how == "shard_map" else layers))
        compiled = step.lower(*sharded).compile()
    assert ["fused as FlashAttentionScore" in remark for remark in remarks] == [True, True]
    assert "all_gather" not in compiled.as_text()
    for got, want in zip(
        compiled(*sharded), run_on("cpu", gradients(layers), *arrays), strict=True
    ):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-4)


def test_flax_attention_is_two_calls_and_nothing_else():
    def function(q, k, v, cotangent):
        out, pullback = jax.vjp(lambda *xs: FUSED["flax"](*xs, None), q, k, v)
        return out, pullback(cotangent)

    found = program_of(function, *normal(4, 2, 197, 4, 64).astype(jnp.bfloat16))
    assert [step.name for step in found.steps] == [
        "FlashAttentionScoreV2",
        "FlashAttentionScoreGradV2",
    ]
