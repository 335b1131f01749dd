"""cdist against torch."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from torch_oracle import Samples, assert_close, assert_like_torch, run_on, to_torch, torch

from jax_npu import cdist

ORDERS = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, np.inf]
platforms = pytest.mark.parametrize("platform", ["cpu", "npu"])


def exact(x1, x2, p=2.0):
    return torch.cdist(x1, x2, p, "donot_use_mm_for_euclid_dist")


def check(x1, x2, p, **how):
    ours, theirs = (functools.partial(f, p=p) for f in (cdist, exact))
    assert_like_torch(ours, theirs, (x1, x2), (0, 1), **how)


@platforms
@pytest.mark.parametrize("p", ORDERS)
def test_orders_with_ties_and_zero_distances(platform, p):
    x1, x2 = Samples().normal(2, 2, 7, 3)
    x1[0, :2], x2[0, :3] = [[1, -1, 0], [2, 2, 2]], [[0, 0, 0], [2, 2, 2], [1, 3, 4]]
    check(x1, x2, p, platform=platform)


@pytest.mark.parametrize(
    ("rows1", "rows2", "columns", "p"),
    [(131, 1031, 5, 2.0), (9, 21, 1100, 1.0), (70, 1, 67, 2.5), (1, 70, 1, np.inf)],
)
def test_sizes_off_the_tiles(rows1, rows2, columns, p):
    s = Samples()
    check(s.normal(rows1, columns), s.normal(rows2, columns), p, platform="npu")


@platforms
@pytest.mark.parametrize(("batch1", "batch2"), [((2, 1, 3), (4, 3)), ((), (2,))])
def test_broadcasting(platform, batch1, batch2):
    s = Samples()
    check(s.normal(*batch1, 5, 3), s.normal(*batch2, 4, 3), 2.0, platform=platform)


@pytest.mark.parametrize(("dtype", "p"), [(np.float16, np.inf), (jnp.bfloat16, 2.0)])
def test_half_precision(dtype, p):
    check(*Samples().normal(2, 2, 7, 3).astype(dtype), p, platform="npu")


@platforms
def test_large_orders_and_far_points(platform):
    x1, x2 = 100 + 10 * Samples().normal(2, 2, 7, 3)
    check(x1, x2, 50.0, platform=platform)
    assert not np.diagonal(run_on(platform, cdist, x1, x1), axis1=1, axis2=2).any()


@platforms
@pytest.mark.parametrize("p", [2.0, 3.0])
def test_infinities_and_nans_stay_in_their_rows(platform, p):
    x1, x2 = Samples().normal(2, 2, 7, 3)
    x1[0, 0, 0], x1[0, 1, 1] = np.inf, np.nan
    got = run_on(platform, functools.partial(cdist, p=p), x1, x2)
    assert_close(got, exact(to_torch(x1), to_torch(x2), p))


@platforms
@pytest.mark.parametrize(("shape1", "shape2"), [((0, 3), (4, 3)), ((2, 0), (4, 0))])
def test_empty(platform, shape1, shape2):
    s = Samples()
    check(s.normal(*shape1), s.normal(*shape2), 2.0, platform=platform)


@pytest.mark.parametrize("p", [2.0, 3.0])
def test_second_derivatives(p):
    def theirs(x1, x2):
        return (x1[:, None] - x2).abs().pow(p).sum(-1).pow(1 / p)

    ours = functools.partial(cdist, p=p)
    assert_like_torch(ours, theirs, tuple(Samples().normal(2, 4, 3)), (0, 1), order=2)


def test_jacobians_in_both_modes():
    x1, x2 = Samples().normal(2, 4, 3)
    want = torch.autograd.functional.jacobian(exact, (to_torch(x1), to_torch(x2)))[1]
    for jacobian in (jax.jacfwd, jax.jacrev):
        assert_close(run_on("cpu", jacobian(cdist, 1), x1, x2), want)


@platforms
def test_vmap(platform):
    s = Samples()
    ours = jax.vmap(cdist, (1, None))
    args = s.normal(5, 2, 3), s.normal(4, 3)
    assert_like_torch(
        ours, lambda a, b: exact(a.transpose(0, 1), b), args, (0, 1), platform=platform
    )


@platforms
@pytest.mark.parametrize("mapped", [False, True])
def test_memory_does_not_grow_with_the_columns(platform, mapped):
    function = jax.vmap(lambda a, b: cdist(a[None], b), (0, None)) if mapped else cdist
    sharding = jax.sharding.SingleDeviceSharding(jax.devices(platform)[0])
    points = jax.ShapeDtypeStruct((512, 256), jnp.float32, sharding=sharding)
    step = jax.jit(jax.grad(lambda a, b: function(a, b).sum(), (0, 1)))
    scratch = step.lower(points, points).compile().memory_analysis().temp_size_in_bytes
    assert scratch < 16 * 512 * 512 * 4


@pytest.mark.parametrize(
    ("error", "named", "shapes", "options"),
    [
        (ValueError, "x1", [(3,), (2, 3)], {}),
        (ValueError, "columns", [(2, 3), (2, 4)], {}),
        (ValueError, "x2's batch", [(2, 2, 3), (3, 2, 3)], {}),
        (ValueError, "p ", [(2, 3), (2, 3)], {"p": -1}),
        (ValueError, "p ", [(2, 3), (2, 3)], {"p": np.nan}),
        (TypeError, "p .*static", [(2, 3), (2, 3)], {"p": np.array(2.0)}),
        (ValueError, "compute_mode", [(2, 3), (2, 3)], {"compute_mode": "fast"}),
    ],
)
def test_bad_arguments_are_named(error, named, shapes, options):
    with pytest.raises(error, match=named):
        cdist(*(np.zeros(shape, np.float32) for shape in shapes), **options)


def test_a_subnormal_difference_has_a_whole_slope():
    x1, x2 = np.float32([[1.5e-38, 0]]), np.float32([[1.4e-38, 0]])
    slope = run_on("npu", jax.grad(lambda a, b: cdist(a, b, p=1.0).sum()), x1, x2)
    np.testing.assert_array_equal(slope, [[1, 0]])
