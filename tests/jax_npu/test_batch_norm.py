"""Batch-norm statistics and the layers built on them, against torch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch_oracle import F, Samples, assert_close, assert_like_torch, run_on, to_torch, torch

import jax_npu

platforms = pytest.mark.parametrize("platform", ["cpu", "npu"])


def formula(total, squares, running_mean, running_var, counts):
    """torch has no such operator on the CPU."""
    mean = total.sum(0) / counts.sum()
    var = (squares.sum(0) / counts.sum() - mean * mean).clamp(min=0)
    updated = torch.lerp(running_mean, mean, 0.25), torch.lerp(running_var, var, 0.25)
    return mean, (var + 1e-3).rsqrt(), *updated


def gather(total, squares, running_mean, running_var, counts):
    input = jnp.zeros((2, total.shape[1], 3))
    return jax_npu.batch_norm_gather_stats_update(
        input, total, squares, running_mean, running_var, 0.25, 1e-3, counts
    )


def statistics(channels, devices=4):
    s = Samples()
    total, squares = s.uniform(2, devices, channels)
    squares[:, 0] /= 100  # A negative variance.
    return total, squares, *s.uniform(2, channels), s.classes(devices, low=2, count=6)


@platforms
@pytest.mark.parametrize(("channels", "devices"), [(3, 4), (1031, 37)])
def test_gather_stats(platform, channels, devices):
    assert_like_torch(gather, formula, statistics(channels, devices), (0, 1), platform=platform)


def test_gather_stats_second_derivatives_in_every_operand():
    *args, counts = statistics(3)
    for wrt in ((0, 1), range(5)):
        assert_like_torch(
            gather, formula, (*args, np.float32(counts)), wrt, order=2, tolerance=1e-3
        )


def test_gather_stats_under_vmap():
    total, *rest = statistics(3)
    in_axes = (0, None, None, None, None)
    args = np.stack([total, total / 2]), *rest
    assert_like_torch(
        jax.vmap(gather, in_axes), torch.vmap(formula, in_axes), args, (0, 1), platform="npu"
    )


def test_totals_beyond_float16():
    ones = np.ones((4, 3), np.float16)
    args = 2e4 * ones, 5e4 * ones, ones[0], ones[0], 3e4 * ones[:, 0]
    assert_like_torch(gather, formula, args, (), platform="npu")


@platforms
def test_an_empty_batch_keeps_the_running_statistics(platform):
    total, squares, running_mean, running_var, counts = statistics(3)
    mean, invstd, *running = run_on(
        platform, gather, 0 * total, 0 * squares, running_mean, running_var, 0 * counts
    )
    np.testing.assert_array_equal(running, [running_mean, running_var])
    assert np.isfinite([mean, invstd]).all()


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [
        ((5, 3, 7, 3), 1, np.float32),
        ((3, 11, 9001), 1, np.float16),
        ((2, 4099, 3), -1, np.float32),
        ((9, 2100), 1, jnp.bfloat16),
    ],
)
def test_per_device_statistics(shape, axis, dtype, masked):
    s = Samples()
    x = (1 + s.normal(*shape)).astype(dtype)
    mask = (s.uniform(*shape).take([0], axis) < 0.7) | (not masked)
    x[~np.broadcast_to(mask, shape)] = np.nan
    stats = run_on(
        "npu",
        lambda x, mask: jax_npu.batch_norm_stats(x, axis=axis, mask=mask),
        x,
        mask if masked else None,
    )
    rows = np.moveaxis(np.nan_to_num(np.float64(x)), axis, 0).reshape(shape[axis], -1)
    for got, want in zip(stats, (rows.sum(1), (rows**2).sum(1), mask.sum()), strict=True):
        assert_close(got, want)


def batch_norm_in_torch(x, weight, bias, mean, var, training=True):
    mean, var = mean.clone(), var.clone()
    return F.batch_norm(x, mean, var, weight, bias, training), mean, var


@pytest.mark.parametrize(
    ("platform", "training", "order"), [("cpu", True, 2), ("cpu", False, 1), ("npu", True, 1)]
)
def test_one_device_matches_batch_norm(platform, training, order):
    def ours(x, weight, bias, mean, var):
        return jax_npu.sync_batch_norm(x, mean, var, weight, bias, training)

    s = Samples()
    args = s.normal(6, 3, 5), *s.uniform(4, 3)
    theirs = lambda *args: batch_norm_in_torch(*args, training)  # noqa: E731
    assert_like_torch(ours, theirs, args, (0, 1, 2), platform=platform, order=order)


def test_a_large_mean_does_not_drown_the_variance():
    x = 1000 + Samples().normal(4, 16, 3)
    normalize = jax.vmap(
        lambda x: jax_npu.sync_batch_norm(x, None, None, axis_name="i")[0], axis_name="i"
    )
    want = F.batch_norm(to_torch(x.reshape(-1, 3)), None, None, training=True)
    assert_close(run_on("cpu", normalize, x).reshape(-1, 3), want, 1e-3)


X, C = np.ones((4, 3), np.float32), np.ones(3, np.float32)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("input", X.T),
        ("sum", C),
        ("square_sum", X[:2]),
        ("running_var", C[:2]),
        ("counts", C),
        ("eps", -1.0),
        ("momentum", C),
    ],
)
def test_gather_stats_names_bad_arguments(name, value):
    good = {"input": X, "sum": X, "square_sum": X, "running_mean": C, "running_var": C}
    good |= {"momentum": 0.1, "eps": 1e-5, "counts": X[:, 0]}
    with pytest.raises(ValueError, match=f"^{name} "):
        jax_npu.batch_norm_gather_stats_update(**good | {name: value})


@pytest.mark.parametrize(
    ("name", "value"), [("input", C), ("axis", 2), ("mask", X.T), ("bias", X), ("training", False)]
)
def test_sync_batch_norm_names_bad_arguments(name, value):
    with pytest.raises(ValueError, match=name):
        jax_npu.sync_batch_norm(
            **{"input": X, "running_mean": None, "running_var": None, name: value}
        )


def test_axis_names_may_be_a_list():
    x = np.float32([[[1], [3]], [[5], [7]]])

    def normalize(x):
        return jax_npu.sync_batch_norm(x, None, None, eps=0, axis_name=["i"])[0]

    np.testing.assert_allclose(jax.vmap(normalize, axis_name="i")(x), (x - 4) / 5**0.5, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"axis_index_groups": [[0]]}, ValueError, "axis_index_groups needs the axis_name"),
        ({"axis_name": "i", "axis_index_groups": [0, 1]}, TypeError, "lists of integers"),
        ({"axis_name": {"i"}}, TypeError, "axis_name must be a name or a tuple"),
    ],
)
def test_bad_peers(options, error, message):
    with pytest.raises(error, match=message):
        jax_npu.sync_batch_norm(np.ones((2, 3), np.float32), None, None, **options)


@pytest.mark.parametrize(
    ("shape", "axis", "platform"),
    [
        ((4, 5, 3), -1, "npu"),
        ((4, 5, 3), 1, "cpu"),
        ((4, 1, 3), -1, "cpu"),
        ((5, 3), -1, "cpu"),
        ((5, 1), -1, "cpu"),
        ((3,), 1, "cpu"),
        ((), -1, "cpu"),
    ],
)
def test_the_layers_take_the_masks_that_flax_takes(shape, axis, platform):
    from flax import nnx

    s = Samples()
    x, flags = 3 + s.normal(4, 5, 3), np.arange(np.prod(shape, dtype=int)).reshape(shape) % 4 != 1
    is_real = np.broadcast_to(flags, x.shape)

    def with_nnx(kind, x):
        layer = kind(x.shape[axis], axis=axis, momentum=0.0, rngs=nnx.Rngs(0))
        return layer(x, False, mask=flags), layer.mean[...], layer.var[...]

    def with_linen(kind, x):
        layer = kind(False, axis, momentum=0.0)
        variables = layer.init(jax.random.key(0), x, mask=flags)
        y, state = layer.apply(variables, x, mask=flags, mutable="batch_stats")
        return y, state["batch_stats"]["mean"], state["batch_stats"]["var"]

    def step(apply, kind, x):
        def total(x):
            y, *running = apply(kind, x)
            y = jnp.where(is_real, y, 0)
            return jnp.sin(y).sum(), (y, *running)

        gradient, results = jax.grad(total, has_aux=True)(x)
        return gradient, *results

    counts = np.moveaxis(is_real, axis, 0).sum((1, 2))
    *wanted, variance = run_on("cpu", partial(step, with_nnx, nnx.BatchNorm), x)
    wanted.append(variance * counts / (counts - 1))
    for apply, module in (with_nnx, jax_npu.nnx), (with_linen, jax_npu.linen):
        padded = np.where(is_real, x, np.nan)
        results = run_on(platform, partial(step, apply, module.SyncBatchNorm), padded)
        for got, want in zip(results, wanted, strict=True):
            assert_close(got, want, 1e-3)


def test_each_channel_counts_its_own_values_over_all_devices():
    x = np.float32([[[1, 2, 9], [3, 9, 9]], [[5, 9, 9], [7, 6, 9]]])

    def normalize(x):
        running = jnp.full(3, 8.0)
        options = {"momentum": 1.0, "axis_name": "i", "mask": x != 9}
        return jax_npu.sync_batch_norm(x, running, running, **options)

    output, mean, variance = jax.vmap(normalize, axis_name="i")(x)
    assert_close(output, np.where(x == 9, 0, (x - 4) / np.sqrt([5, 4, 1])))
    assert_close(mean[0], [4, 4, 8])
    assert_close(variance[1], [20 / 3, 8, 8])
    with pytest.raises(ValueError, match="mask must have size 1 along axis 1"):
        jax_npu.batch_norm_stats(x[0], mask=x[0] != 9)
