"""Everything that this package adds can be exported, stored, and called again."""

from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_programs import normal
from cpu_oracle import run_on
from jax import export, lax

import jax_npu
from jax_npu import losses
from jax_npu._jax_internals import custom_calls

STORED = Path(__file__).with_name("exported")
X = np.sin(np.arange(24, dtype=np.float32)).reshape(6, 4)


def ctc(x):
    batch = x.shape[0]
    log_probs = jax.nn.log_softmax(x.T[:, :, None] * jnp.arange(3.0))
    targets = jnp.broadcast_to(jnp.int32([1, 2]), (batch, 2))
    return losses.ctc_loss(log_probs, targets, jnp.full(batch, 4), jnp.arange(batch) % 3)


def batch_norm(x):
    out, _, variance = jax_npu.sync_batch_norm(x, jnp.zeros(4), jnp.ones(4), mask=x[:, 0] < 0.9)
    return jnp.tanh(out) * variance


def every_custom_call(x):
    return jax.value_and_grad(lambda x: sum(f(x).sum() for f in OURS.values()))(x)


OURS = {
    "exp2": jnp.exp2,
    "cdist": lambda x: jax_npu.cdist(x, x[:, ::-1] + 1, p=3),
    "ctc": ctc,
    "batch_norm": batch_norm,
}


def stored_and_loaded(function, shape, platforms=("npu",), vjp_order=0):
    jax.devices("npu")
    shape = jax.ShapeDtypeStruct(export.symbolic_shape(shape), np.float32)
    exported = export.export(jax.jit(function), platforms=platforms)(shape)
    return export.deserialize(exported.serialize(vjp_order))


def assert_same(actual, expected):
    for got, want in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("shape", ["6, 4", "batch, 4"])
@pytest.mark.parametrize("name", OURS)
def test_value_and_gradient_on_both_platforms(name, shape):
    def differentiated(function):
        return jax.value_and_grad(lambda x: function(x).sum())

    loaded = stored_and_loaded(OURS[name], shape, ("cpu", "npu"), vjp_order=1)
    assert "npu" in loaded.mlir_module()
    expected = run_on("cpu", differentiated(OURS[name]), X)
    for platform in "npu", "cpu":
        assert_same(run_on(platform, differentiated(loaded.call), X), expected)


def test_other_axes_may_be_symbolic():
    def function(x):
        log_probs = jax.nn.log_softmax(x)
        loss = losses.ctc_loss(log_probs, jnp.int32([1, 2]), x.shape[0], 2)
        return (
            loss + jax_npu.cdist(x, x + 1).sum() + jax_npu.sync_batch_norm(x, None, None)[0].max()
        )

    function = jax.grad(function)
    loaded = stored_and_loaded(function, "frames, classes")
    assert_same(run_on("npu", loaded.call, X), run_on("cpu", function, X))


@pytest.mark.parametrize("shape", ["3", "n"])
def test_powers_of_two_stay_exact(shape):
    loaded = stored_and_loaded(jnp.exp2, shape)
    (powers,) = run_on("npu", loaded.call, np.float32([-20, 13, 100]))
    np.testing.assert_array_equal(powers, [2.0**-20, 2.0**13, 2.0**100])


@pytest.mark.skipif(not hasattr(lax, "fma"), reason="this JAX has neither")
@pytest.mark.parametrize("shape", ["6, 4", "batch, 4"])
def test_fma_and_log2(shape):
    loaded = stored_and_loaded(lambda x: jnp.log2(lax.fma(x, x, 2.0)), shape)
    assert_same(run_on("npu", loaded.call, X), [np.log2(np.float64(X) ** 2 + 2)])


def test_attention_with_a_symbolic_batch_and_length():
    def loss(x):
        return jnp.sin(jax.nn.dot_product_attention(x, x, x, is_causal=True)).sum()

    x = normal(1, 64, 2, 16)
    loaded = stored_and_loaded(jax.grad(loss), "batch, length, 2, 16", ("npu", "cpu"))
    assert_same(run_on("npu", loaded.call, x), run_on("cpu", jax.grad(loss), x))


@pytest.mark.parametrize("name", ["unversioned", "version_1"])
def test_stored_files_still_open(name):
    """Each is `every_custom_call` as an earlier release wrote it. Never write them again."""
    loaded = export.deserialize(bytearray((STORED / f"{name}.bin").read_bytes()))
    assert_same(run_on("npu", loaded.call, X), run_on("cpu", every_custom_call, X))


def test_stored_linear_algebra_still_runs():
    """An earlier release wrote XLA's `Eigh` of a padded matrix, unsorted, and its `Qr`."""
    loaded = export.deserialize(bytearray((STORED / "linear_algebra.bin").read_bytes()))
    a = np.pad(X.T @ X - np.eye(4, dtype=np.float32), (0, 2))
    values, r = run_on("npu", loaded.call, a)
    assert_same([np.sort(values[:4]), r], [np.linalg.eigvalsh(a[:4, :4]), np.linalg.qr(a).R])


@pytest.mark.parametrize("lower, is_sorted", [(1, 0), (0, 1)])
def test_xlas_eigh_reads_one_triangle_and_unsorted_keeps_blocks_apart(lower, is_sorted):
    block = np.complex64([[5, 1j], [-1j, 5]])  # Its eigenvalues are 4 and 6.
    a = np.stack([np.pad(sign * block, (0, 1)) for sign in (1, -1)])
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype), jax.ShapeDtypeStruct((2, 3), np.float32)]
    options = f"{lower},{is_sorted},15,1e-5"
    eigh = jax.ffi.ffi_call("Eigh", types, custom_call_api_version=1, legacy_backend_config=options)
    vectors, values = run_on("npu", eigh, np.tril(a) if lower else np.triu(a))
    np.testing.assert_allclose(a @ vectors, vectors * values[:, None], atol=1e-5)
    if is_sorted:
        np.testing.assert_allclose(values, [[0, 4, 6], [-6, -4, 0]], atol=1e-5)
    else:
        np.testing.assert_allclose(np.sort(values[:, :2]), [[4, 6], [-6, -4]], atol=1e-5)


def test_xlas_product_of_reflectors():
    packed, taus = np.linalg.qr(X, mode="raw")
    type_ = jax.ShapeDtypeStruct(X.shape, X.dtype)
    product = jax.ffi.ffi_call("ProductOfElementaryHouseholderReflectors", type_)
    assert_same(run_on("npu", product, packed.T, taus), [np.linalg.qr(X).Q])


def test_linear_algebra_with_symbolic_sizes():
    loaded = stored_and_loaded(jnp.linalg.svdvals, "rows, columns", ("cpu", "npu"))
    assert_same(run_on("npu", loaded.call, X), [np.linalg.svdvals(X)])


@pytest.mark.parametrize("name", OURS)
def test_a_later_version_is_refused(name):
    jax.clear_caches()
    with mock.patch.object(custom_calls, "VERSION", 2):
        loaded = stored_and_loaded(OURS[name], "batch, 4")
    jax.clear_caches()
    with pytest.raises(
        jax.errors.JaxRuntimeError, match=r"version 2 of its format.*upgrade jax-npu"
    ):
        run_on("npu", loaded.call, X)


def test_another_platforms_custom_calls_do_no_harm():
    loaded = stored_and_loaded(jnp.linalg.cholesky, "2, 2", ("cpu", "npu"))
    assert_same(run_on("npu", loaded.call, np.float32([[4, 2], [2, 2]])), [[[2, 0], [1, 1]]])
