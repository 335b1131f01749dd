"""Compares a JAX function with its torch counterpart, which computes in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

torch = pytest.importorskip("torch")
F = torch.nn.functional

TOLERANCES = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1.6e-2}


class Samples:
    """Seeded inputs."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)

    def normal(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def uniform(self, *shape, low=0.05, high=0.95):
        return self.rng.uniform(low, high, shape).astype(np.float32)

    def classes(self, *shape, count, low=0):
        return self.rng.integers(low, count, shape, np.int32)

    def signs(self, *shape):
        return self.rng.choice(np.float32([-1, 1]), shape)

    def log_probs(self, *shape):
        x = self.normal(*shape)
        return x - np.log(np.exp(x).sum(-1, keepdims=True))


def to_torch(x):
    return torch.tensor(np.asarray(x).astype(np.int64 if x.dtype.kind in "iu" else np.float64))


def run_on(platform, function, *args):
    device = jax.devices(platform)[0]
    quick = {"xla_backend_optimization_level": 0} if platform == "cpu" else None
    results = jax.jit(function, compiler_options=quick)(*jax.device_put(args, device))
    assert all(x.devices() == {device} for x in jax.tree.leaves(results))
    return results


def assert_close(got, want, tolerance=None):
    """Within the tolerance of `got`'s type, relative to each value or to a typical one."""
    want = want.detach().numpy() if isinstance(want, torch.Tensor) else np.asarray(want)
    assert got.shape == want.shape
    tolerance = tolerance or TOLERANCES[got.dtype.name]
    sizes = np.abs(want[np.isfinite(want) & (want != 0)])
    typical = max(np.median(sizes) if sizes.size else 0, 1e-3)
    np.testing.assert_allclose(np.asarray(got, np.float64), want, tolerance, tolerance * typical)


def assert_like_torch(ours, theirs, args, wrt=(0,), *, platform="cpu", order=1, tolerance=None):
    """Checks values and gradients, and at `order` 2 Hessian-vector products in both modes."""
    samples = Samples(1)
    tensors = [to_torch(x) for x in args]
    inputs = [tensors[i].requires_grad_() for i in wrt]
    wanted = jax.tree.leaves(theirs(*tensors))
    weights = [np.float32(samples.classes(*x.shape, low=2, count=9) / 4) for x in wanted]
    directions = [samples.normal(*args[i].shape).astype(args[i].dtype) for i in wrt]

    def weighted(arrays, factors):
        return sum((x * factor).sum() for x, factor in zip(arrays, factors, strict=True))

    def torch_gradients(total, **options):
        total = total + 0 * sum(x.nan_to_num(0, 0, 0).square().sum() for x in inputs)
        return torch.autograd.grad(total, inputs, **options)

    if wrt:
        slopes = torch_gradients(weighted(wanted, map(to_torch, weights)), create_graph=order > 1)
        wanted = [*wanted, *slopes]
    if order > 1:
        wanted += 2 * torch_gradients(weighted(slopes, map(to_torch, directions)))

    def evaluate(args, weights, directions):
        def values(inputs):
            chosen = dict(zip(wrt, inputs, strict=True))
            return jax.tree.leaves(ours(*(chosen.get(i, x) for i, x in enumerate(args))))

        def first_order(inputs):
            outputs, pullback = jax.vjp(values, inputs)
            cotangents = [jnp.asarray(w, x.dtype) for w, x in zip(weights, outputs, strict=True)]
            return pullback(cotangents)[0], outputs

        inputs = [args[i] for i in wrt]
        gradients, outputs = first_order(inputs)
        if order == 1:
            return [*outputs, *gradients]
        forward = jax.jvp(lambda xs: first_order(xs)[0], [inputs], [directions])[1]
        reverse = jax.grad(lambda xs: weighted(first_order(xs)[0], directions))(inputs)
        return [*outputs, *gradients, *forward, *reverse]

    results = run_on(platform, evaluate, args, weights, directions)
    assert results[0].dtype == args[0].dtype
    for got, want in zip(results, wanted, strict=True):
        assert_close(got, want, tolerance)
