"""Fused attention on NaN, infinity, extreme numbers and near misses, against XLA:CPU in float32."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stablehlo_lowering import program
from tests import random_attention
from tests.attention_forms import attend, chunked_gradients
from tests.compiled_programs import normal, program_of, steps_of
from tests.cpu_oracle import run_on

LENGTH, WIDTH = 160, 16
CAUSAL = np.tri(LENGTH, dtype=bool)
LENGTHS = np.int32([100, 0])
VENDOR, GENERATED, DECODING = "FlashAttentionScore", "generated kernels", "a decoding kernel"


def heads(dtype=np.float32, queries=LENGTH, keys=LENGTH):
    lengths = (queries, keys, keys)
    return [normal(2, n, 2, WIDTH, seed=i).astype(dtype) for i, n in enumerate(lengths)]


def scores(q, k):
    return jnp.einsum("bqhd,bkhd->bhqk", q, k, preferred_element_type=np.float32) / 4


def mixed(weights, v):
    return jnp.einsum("bhqk,bkhd->bqhd", weights.astype(v.dtype), v)


def is_real(lengths, keys=LENGTH):
    return (jnp.arange(keys) < lengths[:, None])[:, None, None]


def check(function, *arguments, fused_as, tolerance=1e-4):
    """NaN and infinity must be just where the CPU has them."""
    with random_attention.fusing_small_arrays():
        placed = jax.device_put(arguments, jax.devices("npu")[0])
        compiled = jax.jit(lambda *xs: function(*xs)).lower(*placed).compile()
    assert f"fused as {fused_as}" in compiled.as_text()
    wide = [x.astype(np.float32) if x.dtype.itemsize == 2 else x for x in arguments]
    results = jax.tree.leaves(compiled(*placed)), run_on("cpu", function, *wide)
    for got, want in zip(*results, strict=True):
        size = np.median(abs(want[np.isfinite(want) & (want != 0)])) * 10
        np.testing.assert_allclose(np.float32(got), want, rtol=tolerance, atol=tolerance * size)


@pytest.mark.parametrize("seed", range(4))
def test_a_random_program(seed):
    assert random_attention.check(seed)


# Masks select.


@pytest.mark.parametrize(
    ("dtype", "awkward", "tolerance"),
    [(np.float32, np.nan, 1e-4), (np.float32, 1e32, 1e-4), (np.float16, 6e4, 5e-3)],
)
@pytest.mark.parametrize(("queries", "fused_as"), [(LENGTH, VENDOR), (1, DECODING)])
def test_padded_keys_are_hidden(dtype, awkward, tolerance, queries, fused_as):
    q, k, v = heads(dtype, queries)
    k[0, 100:] = k[1] = awkward

    def padded(q, k, v, lengths):
        return attend(q, k, v, key_value_seq_lengths=lengths)

    check(padded, q, k, v, LENGTHS, fused_as=fused_as, tolerance=tolerance)


def test_huge_padding_has_no_part_in_the_gradients():
    def gradients(q, k, v, lengths):
        options = {"query_seq_lengths": lengths, "key_value_seq_lengths": lengths}
        return jax.grad(lambda *xs: jnp.sin(attend(*xs, **options)).sum(), (0, 1, 2))(q, k, v)

    q, k, v = heads()
    q[0, 100:] = k[0, 100:] = k[1] = 1e32
    check(gradients, q, k, v, LENGTHS, fused_as=VENDOR)


@pytest.mark.parametrize(
    ("queries", "is_causal", "fused_as"),
    [(LENGTH, False, VENDOR), (LENGTH, True, GENERATED), (1, False, DECODING)],
)
def test_an_added_mask_leaves_large_scores_to_a_row_that_it_hides(queries, is_causal, fused_as):
    def added(q, k, v, lengths):
        shown = is_real(lengths) & CAUSAL if is_causal else is_real(lengths)
        return mixed(jax.nn.softmax(scores(q, k) + jnp.where(shown, 0, -1e9)), v)

    q, k, v = heads(queries=queries)
    q[1, :, :, 0], k[1, 7, :, 0] = 30, 300
    check(added, q, k, v, LENGTHS, fused_as=fused_as)


def test_a_mild_fill_outweighs_lower_scores():
    def filled(q, k, v):
        return mixed(jax.nn.softmax(jnp.where(CAUSAL, scores(q, k), -3e4)), v)

    q, _, v = heads()
    check(filled, q * 0 + 100, q * 0 - 100, v, fused_as=GENERATED)


def test_a_threshold_hides_all_that_a_causal_mask_shows():
    def sparse(q, k, v):
        s = scores(q, k)
        return mixed(jax.nn.softmax(jnp.where(CAUSAL, jnp.where(s > 2, s, -1e9), -1e9)), v)

    check(sparse, *heads(), fused_as=GENERATED)


def test_a_fill_that_is_infinite_in_float16():
    def narrowed(q, k, v, lengths):
        logits = jnp.where(is_real(lengths), scores(q, k), -1e9).astype(np.float16)
        return mixed(jax.nn.softmax(logits.astype(np.float32)), v)

    check(narrowed, *heads(), LENGTHS, fused_as=VENDOR, tolerance=5e-3)


@pytest.mark.parametrize("name", ["multiplied after", "multiplied between", "selected between"])
@pytest.mark.parametrize("fill", [-np.inf, -1e9])
def test_masking_again_leaves_the_nan_of_a_hidden_row(name, fill):
    def twice(q, k, v, lengths):
        shown = is_real(lengths)
        return mixed(
            random_attention.SOFTMAXES[name](jnp.where(shown, scores(q, k), fill), shown), v
        )

    check(twice, *heads(), LENGTHS, fused_as="")


# Biases.


@pytest.mark.parametrize(
    ("dtype", "fused_as", "tolerance"),
    [(jnp.bfloat16, VENDOR, 2e-2), (np.float16, VENDOR, 5e-3), (np.float32, GENERATED, 1e-4)],
)
def test_a_bias_keeps_minus_infinity_and_its_lowest_number_apart(dtype, fused_as, tolerance):
    bias = np.where(CAUSAL, 0, -np.inf).astype(dtype)
    bias[:, :40] = np.where(np.arange(40) < 20, -np.inf, jnp.finfo(dtype).min)
    bias[~CAUSAL] = -np.inf
    check(attend, *heads(dtype), bias[None, None], fused_as=fused_as, tolerance=tolerance)


# Statistics that are handed in.


@pytest.mark.parametrize("how", ["chunks", "chunks without output", "chunks with made-up sums"])
def test_a_backward_pass_over_a_chunk_of_padding(how):
    def backward(q, k, v, lengths):
        q, shown = q[:, :, :, None], is_real(lengths)[:, None]
        return chunked_gradients(q, k, v, jnp.cos(q), shown, -1e30, how)

    check(backward, *heads(), np.int32([60, 0]), fused_as=VENDOR)


def test_causal_attention_that_is_sharded_along_its_length():
    gradients = jax.grad(lambda *xs: (attend(*xs, is_causal=True) ** 2).sum(), (0, 1, 2))
    arrays = heads(queries=256, keys=256)
    by_length = jax.NamedSharding(jax.sharding.Mesh(jax.devices("npu")[:2], "x"), jax.P(None, "x"))
    with random_attention.fusing_small_arrays():
        got = jax.jit(gradients)(*jax.device_put(arrays, by_length))
    np.testing.assert_allclose(got, run_on("cpu", gradients, *arrays), rtol=1e-3, atol=1e-3)


# What the program keeps wide.


@pytest.mark.parametrize("shift", [12, -25])
def test_float16_weights_that_are_normalised_in_float32(shift):
    def shifted(q, k, v):
        return mixed(random_attention.normalised(jnp.exp(scores(q, k) + shift)), v)

    check(shifted, *heads(np.float16), fused_as=GENERATED, tolerance=5e-3)


def test_a_sum_of_large_scores_stays_in_float32():
    def with_energy(q, k, v):
        s = scores(q, k)
        return mixed(jax.nn.softmax(s / 1e5), v), (s * s).sum(-1)

    q, k, v = heads(np.float16)
    check(with_energy, q * 300, k * 300, v, fused_as=GENERATED, tolerance=5e-3)


def test_float32_weights_of_values_that_are_the_keys():
    def retrieved(q, k):
        weights = jax.nn.softmax(jnp.abs(scores(q, k)))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, k.astype(np.float32))

    check(retrieved, *heads(jnp.bfloat16)[:2], fused_as=GENERATED)


@pytest.mark.parametrize(("queries", "fused_as"), [(LENGTH, GENERATED), (1, DECODING)])
def test_a_float32_result_is_not_rounded(queries, fused_as):
    def wide(q, k, v):
        weights = jax.nn.softmax(scores(q, k)).astype(v.dtype)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v, preferred_element_type=np.float32)

    q, k, v = heads(jnp.bfloat16, queries, keys=256)
    check(wide, q * 0, k, v, fused_as=fused_as, tolerance=1e-5)  # Every weight is 1 / 256.


@pytest.mark.parametrize(
    "change", [lambda s: 1e7 * jnp.tanh(s / 1e7), lambda s: jnp.tanh(s / 1e7) * 100 * 1e5]
)
def test_a_magnified_tanh_is_accurate(change):
    def capped(q, k, v):
        return mixed(jax.nn.softmax(change(scores(q, k))), v)

    check(capped, *heads(jnp.bfloat16), fused_as=GENERATED, tolerance=8e-3)


# Nothing leaks.


def test_huge_hidden_values_at_the_start_and_an_infinity_where_tiles_overlap():
    def capped(q, k, v):
        logits = jnp.where(jnp.arange(LENGTH) >= 16, jnp.tanh(scores(q, k)), -1e9)
        return mixed(jax.nn.softmax(logits), v)

    q, k, v = heads()
    v[0, :16], v[1, 80, 0, 0] = 1e32, np.inf
    check(capped, q, k, v, fused_as=GENERATED)


@pytest.mark.parametrize("axes", ["bkhd", "kbhd"])
@pytest.mark.parametrize("awkward", [np.nan, np.inf])
def test_a_cached_value_stays_in_its_head(axes, awkward):
    def decode(q, k, v):
        weights = jax.nn.softmax(jnp.einsum(f"bqhd,{axes}->bhqk", q, k))
        return jnp.einsum(f"bhqk,{axes}->bqhd", weights, v)

    q, k, v = heads(queries=1)
    v[0, 5, 0, 0] = v[1, 100, 1, 3] = awkward  # Two tiles overlap at the second.
    check(decode, q, *(np.einsum(f"bkhd->{axes}", x) for x in (k, v)), fused_as=DECODING)


def test_decoding_takes_scores_of_any_size():
    q, k, v = heads(queries=1)
    check(attend, abs(q) * 2.0**60, -abs(k) * 2.0**60, v, fused_as=DECODING)


# What the vendor's operator misreads.


def calls(function, *shapes):
    arrays = [np.zeros(shape, dtype) for shape, dtype in shapes]
    return steps_of(program_of(function, *arrays), program.LibraryCall)


@pytest.mark.parametrize(("keys", "is_taken"), [(70001, False), (70016, True), (65001, True)])
def test_a_mask_of_long_rows_must_be_aligned(keys, is_taken):
    arrays = [((1, n, 1, WIDTH), jnp.bfloat16) for n in (128, keys, keys)]
    found = calls(lambda q, k, v, mask: attend(q, k, v, mask=mask), *arrays, ((128, keys), bool))
    assert any(VENDOR in x.name for x in found) == is_taken


@pytest.mark.parametrize(("keys", "is_taken"), [(40001, False), (40016, True)])
def test_a_bias_of_long_rows_must_be_aligned(keys, is_taken):
    shapes = [*((1, n, 1, WIDTH) for n in (128, keys, keys)), (1, 1, 128, keys)]
    found = calls(attend, *((shape, jnp.bfloat16) for shape in shapes))
    assert any(VENDOR in x.name for x in found) == is_taken


def test_the_limits_of_an_open_band_add_up_in_32_bits():
    gradient = jax.grad(lambda q: lax.square(attend(q, q, q, is_causal=True)).sum())
    found = calls(gradient, ((1, 512, 1, WIDTH), np.float32))
    numbers = [x for call in found for x in call.arguments if isinstance(x, int)]
    assert max(numbers) == 512
