"""Every public function with explicit sharding, against the same call on one CPU device.

python -m tests.jax_npu.explicit_sharding [cpu|npu] [PART_OF_A_NAME]

That tries every axis of every operand, alone and in pairs. The suite runs a sample.
"""

import itertools
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import tests.conftest  # noqa: F401  The devices must be set before JAX starts.

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

import jax_npu
from jax_npu import losses

rng = np.random.default_rng(0)


def normal(*shape):
    return rng.standard_normal(shape, np.float32)


def uniform(*shape):
    return np.float32(rng.uniform(0.1, 0.9, shape))


def integers(low, high, *shape):
    return rng.integers(low, high, shape, np.int32)


class Case(NamedTuple):
    function: Callable
    args: tuple


def loss(name, *args, **options):
    """Array options are operands too."""
    arrays = {key: x for key, x in options.items() if isinstance(x, np.ndarray)}

    def function(*xs):
        given = options | dict(zip(arrays, xs[len(args) :], strict=True))
        call = partial(getattr(losses, name), *xs[: len(args)], **given)
        return call(reduction="none"), call(reduction="mean")

    return Case(function, (*args, *arrays.values()))


def batch_norm(*args, **options):
    def function(x, mean, var, weight, bias, mask=None):
        return jax_npu.sync_batch_norm(x, mean, var, weight, bias, mask=mask, **options)

    return Case(function, args)


def gather(x, total, squares, mean, var, counts):
    return jax_npu.batch_norm_gather_stats_update(x, total, squares, mean, var, 0.1, 1e-3, counts)


X, Y, Z = normal(3, 4, 6)
SHARES, SIGNS, WEIGHTS = uniform(4, 6), np.sign(Z), uniform(6)
LABELS, IMAGES, CHANNELS = integers(0, 6, 4), normal(4, 6, 2, 8), uniform(4, 6)
FRAMES = normal(8, 4, 6), integers(1, 6, 4, 2), integers(6, 9, 4), np.int32([2, 1, 2, 1])
CASES = {
    **{x: loss(x, X, Y, weight=SHARES) for x in ("l1_loss", "mse_loss", "huber_loss")},
    "smooth_l1_loss": loss("smooth_l1_loss", X, Y[0]),
    "poisson_nll_loss": loss("poisson_nll_loss", X, 3 * SHARES, full=True),
    "gaussian_nll_loss": loss("gaussian_nll_loss", X, Y, SHARES[:, 0]),
    "nll_loss": loss("nll_loss", IMAGES, integers(0, 6, 4, 2, 8), weight=WEIGHTS, ignore_index=2),
    "cross_entropy": loss("cross_entropy", X, LABELS, weight=WEIGHTS, label_smoothing=0.1),
    "cross_entropy of one": loss("cross_entropy", X[0], LABELS[0, ...]),
    "cross_entropy of probabilities": loss("cross_entropy", X, SHARES, weight=WEIGHTS),
    "kl_div": loss("kl_div", X, SHARES),
    "binary_cross_entropy": loss("binary_cross_entropy", SHARES, SHARES[::-1], weight=WEIGHTS),
    "with_logits": loss("binary_cross_entropy_with_logits", X, SHARES, pos_weight=WEIGHTS),
    "multilabel_soft_margin_loss": loss("multilabel_soft_margin_loss", X, SHARES, weight=WEIGHTS),
    "soft_margin_loss": loss("soft_margin_loss", X, SIGNS),
    "margin_ranking_loss": loss("margin_ranking_loss", X, Y, SIGNS),
    "hinge_embedding_loss": loss("hinge_embedding_loss", X, SIGNS),
    "cosine_embedding_loss": loss("cosine_embedding_loss", X, Y, SIGNS[:, 0]),
    "multi_margin_loss": loss("multi_margin_loss", X, LABELS, weight=WEIGHTS),
    "multilabel_margin_loss": loss("multilabel_margin_loss", X, integers(-1, 6, 4, 6)),
    "triplet_margin_loss": loss("triplet_margin_loss", X, Y, Z, swap=True),
    "triplet_margin_with_distance_loss": loss("triplet_margin_with_distance_loss", X, Y, Z),
    "ctc_loss": loss("ctc_loss", *FRAMES),
    "ctc_loss concatenated": loss("ctc_loss", FRAMES[0], integers(1, 6, 6), *FRAMES[2:]),
    "cdist": Case(jax_npu.cdist, (normal(2, 4, 6), normal(2, 8, 6))),
    "cdist broadcast": Case(partial(jax_npu.cdist, p=3), (normal(2, 4, 6), normal(8, 6))),
    "cdist mapped": Case(jax.vmap(lambda x: jax_npu.cdist(x, Y)), (normal(2, 4, 6),)),
    "batch norm": batch_norm(IMAGES, *CHANNELS),
    "batch norm in inference": batch_norm(IMAGES, *CHANNELS, training=False),
    "batch norm of rows": batch_norm(normal(4, 8, 6), *CHANNELS, uniform(4, 8, 1) < 0.7, axis=-1),
    "batch norm of values": batch_norm(normal(8, 6, 4), *CHANNELS, uniform(8, 6, 4) < 0.7),
    "batch norm mapped": Case(
        jax.vmap(lambda x: jax_npu.sync_batch_norm(x, None, None, axis_name="i")[0], axis_name="i"),
        (normal(2, 4, 6),),
    ),
    "batch_norm_stats": Case(jax_npu.batch_norm_stats, (IMAGES,)),
    "gather_stats": Case(gather, (X, Y, 9 + SHARES, *CHANNELS[:2], integers(2, 5, 4))),
}


def specs(args, **axes):
    """Each mesh axis is given the places, (operand, axis), that it splits."""
    names = {place: name for name, places in axes.items() for place in places}
    return [P(*(names.get((i, axis)) for axis in range(x.ndim))) for i, x in enumerate(args)]


def all_specs(args):
    places = [
        (i, axis) for i, x in enumerate(args) for axis, size in enumerate(x.shape) if size > 1
    ]
    for place in places:
        yield specs(args, a=[place])
    for first, second in itertools.combinations(places, 2):
        if first[0] == second[0]:
            yield specs(args, a=[first], b=[second])
        elif first[0] == 0:  # Two operands that want the same devices.
            yield specs(args, a=[first, second])


def values_and_gradients(function, *args):
    def total(*xs):
        results = jax.tree.leaves(function(*xs))
        return sum(jnp.sin(x).sum() for x in results), results

    floats = [i for i, x in enumerate(args) if x.dtype == np.float32]
    gradients, results = jax.grad(total, floats, has_aux=True)(*args)
    for i, gradient in zip(floats, gradients, strict=True):
        assert jax.typeof(gradient).sharding.spec == jax.typeof(args[i]).sharding.spec
    return [*results, *gradients]


def check(name, platform, all_specs):
    function, args = CASES[name]
    quick = {"xla_backend_optimization_level": 0}
    step = jax.jit(partial(values_and_gradients, function), compiler_options=quick)
    wanted = step(*args)
    mesh = jax.make_mesh((2, 2), ("a", "b"), devices=jax.devices(platform)[:4])
    for chosen in all_specs:
        with jax.set_mesh(mesh):
            actual = step(*jax.device_put(args, tuple(NamedSharding(mesh, x) for x in chosen)))
        for got, want in zip(actual, wanted, strict=True):
            np.testing.assert_allclose(got, want, 1e-3, 1e-4, err_msg=f"{name} with {chosen}")


def main(platform="npu", part=""):
    for name, case in CASES.items():
        if part in name:
            check(name, platform, chosen := list(all_specs(case.args)))
            print(f"{name}: right with {len(chosen)} shardings", flush=True)
            jax.clear_caches()


if __name__ == "__main__":
    main(*sys.argv[1:])
