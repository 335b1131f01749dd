"""Attention is fused or run in blocks, and gives what XLA:CPU gives for the program as written."""

import itertools
from dataclasses import replace

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from attention_forms import FUSED, GENERATED, IN_BLOCKS, attend, by_hand, scanned, with_gradients
from compiled_programs import normal, program_of
from cpu_oracle import run_on
from jax.sharding import AxisType, Mesh

from ascend_simulator.profile import profile
from stablehlo_lowering import pipeline
from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.dtypes import F32
from stablehlo_lowering.ir.graph import Type, full, trace
from stablehlo_lowering.kernels import attention
from stablehlo_lowering.kernels.attention.sweeps import lowering
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles import KernelBuilder
from stablehlo_lowering.tiles.arrays import on_demand
from stablehlo_lowering.tiles.elementwise import Lanes

SHAPE = (2, 80, 4, 16)
LENGTHS = np.int32([57, 0])  # Every row of the second sequence is wholly masked.


@pytest.fixture
def remarks(monkeypatch):
    """What the compiler said. It treats these small arrays as it would large ones."""
    monkeypatch.setattr(attention, "FEWEST_SCORES", 0)
    monkeypatch.setattr(attention.blocks, "MOST_SCORE_BYTES", 1 << 16)
    monkeypatch.setattr(attention.blocks, "FEWEST_ROWS", 32)
    said = []

    def record(graph, target, found):
        graph = attention.fuse_attention(graph, target, found)
        said.extend(found)
        return graph

    monkeypatch.setattr(pipeline, "fuse_attention", record)
    return said


def check(function, dtype=np.float32, tolerance=1e-4):
    arrays = [normal(*SHAPE, seed=seed).astype(dtype) for seed in range(3)]
    actual = run_on("npu", lambda *xs: function(*xs), *arrays, LENGTHS)
    expected = run_on("cpu", function, *(x.astype(np.float32) for x in arrays), LENGTHS)
    for got, want in zip(actual, expected, strict=True):
        size = np.nanmax(np.abs(want))
        np.testing.assert_allclose(got.astype(np.float32), want, atol=tolerance * size)


@pytest.mark.parametrize("name", FUSED)
def test_fused(name, remarks):
    check(with_gradients(FUSED[name]))
    assert remarks
    assert all("fused as FlashAttentionScore" in remark for remark in remarks)


@pytest.fixture
def disable(remarks, monkeypatch):
    def without(*features):
        fuse = pipeline.fuse_attention

        def disabled(graph, target, found):
            return fuse(graph, replace(target, disabled=frozenset(features)), found)

        monkeypatch.setattr(pipeline, "fuse_attention", disabled)

    return without


@pytest.mark.parametrize("name", GENERATED)
def test_generated(name, remarks):
    form, reason = GENERATED[name]
    check(with_gradients(form))
    (remark,) = remarks
    assert reason in remark.partition("fused as generated kernels")[2]


@pytest.mark.parametrize("name", sorted(lowering.ON_FLOATS))
def test_generated_kernels_read_no_lanes(name):
    """Whichever operands are constants. The builder refuses that beside channels."""
    for given in itertools.product([True, False], repeat=ELEMENTWISE[name].arity):

        def term(x, given=given):
            return [ops.apply(name, *(x if y else full((), 0.7, F32) for y in given))]

        k, graph = KernelBuilder(Target.of("Ascend910B4", 40)), trace(term, [Type((), F32)])
        lanes = Lanes(k.iota(32).to("f32").broadcast((32, 32), [1]), F32)
        on_demand(k, graph, lambda _, lanes=lanes: lanes, (32, 32))(graph.results[0])
        assert "lane" not in {x.name for x in k.finish("terms").body.walk()}


def test_a_soft_cap_takes_three_sweeps_that_skip_hidden_tiles():
    def cycles(mask):
        form = by_hand(lambda s, n: jnp.where(mask(*np.ogrid[:1024, :1024], n), jnp.tanh(s), -1e9))
        with profile() as report:
            arrays = normal(3, 1, 1024, 1, 16).astype(jnp.bfloat16)
            run_on("npu", with_gradients(form), *arrays, np.int32([100]))
        assert sum(x.cube_cycles > 0 for x in report.values()) == 3
        return report.total.cube_cycles

    everything = cycles(lambda q, k, n: k < 20 * n[0])
    assert cycles(lambda q, k, n: k < n[0]) < 0.3 * everything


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


def test_weights_that_are_returned_too(remarks):
    def function(q, k, v, _):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v), weights, weights.max(2)

    check(function)
    assert "used elsewhere" in remarks[0]


@pytest.mark.parametrize(
    ("disabled", "outcome"), [((), "generated kernels"), (("attention_kernels",), "in blocks")]
)
def test_attentions_whose_gradients_depend_on_each_other(disabled, outcome, remarks, disable):
    disable(*disabled)
    capped, _ = GENERATED["soft_cap"]
    check(with_gradients(lambda q, k, v, n: capped(q, k, v, n) * capped(k, q, v, n)))
    assert [outcome in remark for remark in remarks] == [True, True]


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


def causal_loss(q, k, v):
    return jnp.sin(FUSED["grouped_causal"](q, k, v, None)).sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v, _: jax.jvp(lambda q: jax.grad(causal_loss)(q, k, v), (q,), (v,)),
        lambda q, k, v, _: jax.grad(lambda q: (jax.grad(causal_loss, 1)(q, k, v) ** 2).sum())(q),
    ],
)
def test_second_derivatives(function, remarks):
    check(function)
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


def test_cross_entropy_is_not_attention(remarks):
    def loss(x, w):
        return -jax.nn.log_softmax(x @ w)[jnp.arange(80), jnp.arange(80)].mean()

    program_of(jax.grad(loss, (0, 1)), normal(80, 16), normal(16, 256))
    assert not remarks


def test_flax_attention_is_two_calls_and_nothing_else():
    def function(q, k, v, cotangent):
        out, pullback = jax.vjp(lambda *xs: FUSED["flax"](*xs, None), q, k, v)
        return out, pullback(cotangent)

    found = program_of(function, *normal(4, 2, 197, 4, 64).astype(jnp.bfloat16))
    assert [step.name for step in found.steps] == [
        "FlashAttentionScoreV2",
        "FlashAttentionScoreGradV2",
    ]


def test_blocks_take_memory_linear_in_the_length():
    def scratch(length):
        arrays = np.zeros((3, 1, length, 8, 64), jnp.bfloat16)
        return program_of(with_gradients(IN_BLOCKS["sine"][0]), *arrays, LENGTHS).arena_size

    assert scratch(16384) < 2.2 * scratch(8192)
