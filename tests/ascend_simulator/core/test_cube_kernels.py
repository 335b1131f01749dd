"""Cube and mixed kernels, from their text through Huawei's compiler, against float64 NumPy."""

import functools
import re
from pathlib import Path

import ml_dtypes
import msgspec
import numpy as np
import pytest
from kernel_launcher import CannError, launch_compiled

from ascend_simulator import assemble
from stablehlo_lowering.toolchain import Assembler, KernelCompiler, bishengir

BF16, HEAD = ml_dtypes.bfloat16, 128
SCALE = np.float32(HEAD**-0.5)


@functools.cache
def lowered(name):
    """The kernel, with its final IR for a binary."""
    text = (Path(__file__).parent / "cube_kernels" / f"{name}.mlir").read_text()
    with pytest.MonkeyPatch.context() as patch:
        if name.endswith("wide"):  # Its tiles fit only in pieces.
            flags = [x for x in bishengir.FLAGS if not x.startswith("--tile-mix")]
            pieces = "--tile-mix-vector-loop=4", "--tile-mix-cube-loop=2"
            patch.setattr(bishengir, "FLAGS", (*flags, *pieces))
        return KernelCompiler("Ascend910B2", Assembler(str.encode, 0), None).submit(text).result()


def run(name, *arguments, blocks=3, checking=True, damage=lambda final_ir: final_ir):
    kernel = lowered(name)
    kernel = msgspec.structs.replace(kernel, binary=assemble(damage(kernel.binary.decode())))
    arguments = [np.int64(x) if isinstance(x, int) else x for x in arguments]
    launch_compiled(kernel, *arguments, blocks=blocks, checking=checking)


def normal(*shape, dtype=BF16, seed=0):
    return np.random.default_rng((*shape, seed)).normal(size=shape).astype(dtype)


def blank(*shape, dtype=BF16):
    return np.full(shape, np.nan, dtype)


def exact(*arrays):
    return [x.astype(np.float64) for x in arrays]


def assert_close(actual, expected, share=8e-3):
    tolerance = share * np.abs(expected).max()
    np.testing.assert_allclose(actual.astype(np.float64), expected, rtol=0, atol=tolerance)


def softmax(scores):
    """The weights, and the logarithm of what they were divided by."""
    total = np.logaddexp.reduce(scores, axis=-1, keepdims=True)
    return np.exp(scores - total), total[..., 0]


def weights_of(q, k, causal=True):
    scores = q @ k.mT * SCALE
    return softmax(np.where(np.tri(q.shape[1], dtype=bool) | (not causal), scores, -np.inf))


@pytest.mark.parametrize("checking", [True, False])
@pytest.mark.parametrize(("m", "n", "k"), [(1, 1, 1), (130, 300, 530)])
def test_matmul_of_any_size(m, n, k, checking):
    a, b, out = normal(m, k), normal(k, n, seed=1), blank(m, n)
    run("matmul_any_size", a, b, out, m, n, k, checking=checking)
    assert_close(out, np.matmul(*exact(a, b)))


def test_matmul_transposed():
    a, b = normal(300, 141, dtype=np.float16), normal(270, 300, dtype=np.float16)
    run("matmul_transposed", a, b, out := blank(141, 270, dtype=np.float32), 141, 270, 300)
    assert_close(out, np.matmul(*exact(a.T, b.T)), 1e-5)


# Edge tiles step back and store values a second time. Between blocks, TSan would call that a race.
EDGES_OR_BLOCKS = pytest.mark.parametrize(("m", "n", "blocks"), [(150, 300, 1), (256, 512, 3)])


@EDGES_OR_BLOCKS
def test_matmul_with_swiglu(m, n, blocks):
    a, b, c, out = normal(m, 300), normal(300, n), normal(300, n, seed=1), blank(m, n)
    run("matmul_swiglu", a, b, out, c, m, n, 300, blocks=blocks)
    gate, up = np.matmul(*exact(a, b)), np.matmul(*exact(a, c))
    assert_close(out, gate / (1 + np.exp(-gate)) * up)


@EDGES_OR_BLOCKS
def test_matmul_of_bytes(m, n, blocks):
    random = np.random.default_rng(0)
    a, b = (random.integers(-128, 128, shape, np.int8) for shape in [(m, 333), (333, n)])
    columns, rows = normal(n, dtype=np.float32), normal(m, dtype=np.float32)
    run("matmul_int8_dequant", a, b, out := blank(m, n), columns, rows, m, n, 333, blocks=blocks)
    assert_close(out, np.matmul(*exact(a, b)) * columns * rows[:, None])


STARTS = np.int32([0, 150, 150, 151, 430])


def test_ragged_dot():
    a, b, out = normal(430, 280), normal(4, 280, 270), blank(430, 270)
    run("ragged_dot", a, b, out, STARTS, 4, 270, 280)
    parts = np.split(*exact(a), STARTS[1:-1])
    assert_close(out, np.concatenate([x @ y for x, y in zip(parts, exact(*b), strict=True)]))


def test_ragged_dot_weight_gradient():
    a, b, out = normal(430, 140), normal(430, 270), np.zeros((4, 140, 270), BF16)
    run("ragged_dot_weight_gradient", a, b, out, STARTS, 4, 270, 140)
    parts = zip(*(np.split(x, STARTS[1:-1]) for x in exact(a, b)), strict=True)
    assert_close(out, np.stack([x.T @ y for x, y in parts]))


def attend(name="attention_forward", length=384, **options):
    q, k, v = normal(2, length, HEAD), normal(1, length, HEAD), normal(1, length, HEAD, seed=1)
    out, totals = blank(2, length, HEAD), blank(2, length, dtype=np.float32)
    run(name, q, k, v, out, totals, 2, 2, length, SCALE, **options)
    weights, expected_totals = weights_of(*exact(q, k), causal=name == "attention_forward")
    assert_close(out, weights @ exact(v)[0])
    assert_close(totals, expected_totals, 1e-5)


@pytest.mark.parametrize("checking", [True, False])
def test_attention_forward(checking):
    attend(checking=checking)


def test_attention_forward_with_wide_tiles():
    attend("attention_forward_wide", 1536)


def test_attention_backward():
    arrays = [normal(2, 384, HEAD, seed=seed) for seed in range(4)]
    q, k, v, cotangent = exact(*arrays)
    weights, totals = weights_of(q, k)
    delta = (weights @ v * cotangent).sum(-1)
    saved = totals.astype(np.float32), delta.astype(np.float32)
    dq, dk, dv = (blank(*q.shape) for _ in range(3))
    run("attention_backward_dq", *arrays, *saved, dq, 2, 384, SCALE)
    run("attention_backward_dkv", *arrays, *saved, dk, dv, 2, 384, SCALE)
    of_scores = weights * (cotangent @ v.mT - delta[..., None]) * SCALE
    assert_close(dq, of_scores @ k)
    assert_close(dk, of_scores.mT @ q)
    assert_close(dv, weights.mT @ cotangent)


def test_paged_decoding():
    q, k, v = normal(4, 16, HEAD), normal(12, 128, HEAD), normal(12, 128, HEAD, seed=1)
    lengths, out = np.int32([1, 128, 200, 384]), blank(4, 16, HEAD)
    table = np.random.default_rng(0).permutation(12).astype(np.int32).reshape(4, 3)
    run("paged_decode_attention", q, k, v, out, lengths, table, 4, 3, SCALE)
    for row, length in enumerate(lengths):
        keys, values = (x[table[row]].reshape(-1, HEAD)[:length] for x in exact(k, v))
        assert_close(out[row], softmax(exact(q[row])[0] @ keys.T * SCALE)[0] @ values)


def test_a_conditional_product_shows_its_miscompile():
    a, out = normal(64, 64, dtype=np.float16), np.zeros((64, 64), np.float32)
    run("wrong_conditional_accumulate", a, a, out, 4, blocks=1)
    assert np.isnan(out).all()  # The sums started from L0C's poison.


def test_the_kind_and_the_workspace_are_the_compilers():
    found = [lowered(name) for name in ("matmul_any_size", "attention_forward")]
    assert [(x.kind, x.workspace_size) for x in found] == [("cube", 0), ("mixed", 160 << 10)]


def without(pattern):
    return lambda final_ir: re.sub(f"(?m)^.*{pattern}.*\n", "", final_ir)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (without("sync_block_.*static_flag_id = 6 "), "race: PIPE_FIX writes .* vector core 0"),
        (without("sync_block_.*static_flag_id = 7 "), "race: PIPE_MTE3 writes .* of the cube core"),
        (without("sync_block_set.*static_flag_id = 7 "), "cube core would wait forever for flag 7"),
        (without("sync_block_wait.*id = 0 .*CUBE"), "flag 0 .* left set"),
        (without("set_pipe = #hivm.pipe<PIPE_M>.*PIPE_FIX"), "race: PIPE_FIX reads .* PIPE_M "),
        (without("set_pipe = #hivm.pipe<PIPE_FIX>"), "race: PIPE_M writes .* PIPE_FIX"),
        (lambda x: x.replace("value = 163840 : i64", "value = 520000 : i64"), "outside L1"),
        (lambda x: x.replace("value = 32768 : i64", "value = 120000 : i64"), "outside L0C"),
        # A smaller stride could land in another allocation, depending on where those lie.
        (lambda x: x.replace("d0 * 163840", f"d0 * {2**50}"), "device allocation"),
    ],
)
def test_damaged_synchronisation_and_addresses_fault(damage, message):
    with pytest.raises(CannError, match=message):
        attend(damage=damage)
