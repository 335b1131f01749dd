"""Ordinary Flax training steps and single kernels, on seeded synthetic data."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.typing import DTypeLike

Tree = Any
RNG = np.random.default_rng(0)


class Workload(NamedTuple):
    """`step(state, batch)` returns `(state, output)`, and is jitted with `state` donated."""

    step: Callable[[Tree, Tree], tuple[Tree, Tree]]
    state: Tree
    batch: Tree


def normal(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def integers(high: int, *shape: int) -> np.ndarray:
    return RNG.integers(1, high, shape, np.int32)


def cross_entropy(logits: Array, labels: Array) -> Array:
    return optax.softmax_cross_entropy_with_integer_labels(logits.astype("float32"), labels)


def training(
    model: nn.Module,
    optimiser: optax.GradientTransformation,
    batch: tuple[np.ndarray, np.ndarray],
    loss: Callable[[Array, Array], Array] = cross_entropy,
) -> Workload:
    def step(state: Tree, batch: Tree) -> tuple[Tree, Array]:
        params, statistics, moments, key = state
        key, dropout = jax.random.split(key)

        def loss_of(params: Tree) -> tuple[Array, Tree]:
            variables = {"params": params, **statistics}
            out, updated = model.apply(variables, batch[0], rngs=dropout, mutable=list(statistics))
            return loss(out, batch[1]).mean(), updated

        (value, statistics), gradients = jax.value_and_grad(loss_of, has_aux=True)(params)
        changes, moments = optimiser.update(gradients, moments, params)
        return (optax.apply_updates(params, changes), statistics, moments, key), value

    shapes = jax.eval_shape(model.init, jax.random.key(0), batch[0])
    statistics = jax.tree.map(lambda x: 0.05 * normal(*x.shape), shapes)
    params = statistics.pop("params")
    return Workload(
        step, (params, statistics, optimiser.init(params), jax.random.PRNGKey(0)), batch
    )


def dropout(x: Array) -> Array:
    return nn.Dropout(0.1, deterministic=False)(x)


class MLP(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        for width in 1024, 512:
            x = dropout(nn.relu(nn.Dense(width)(x)))
        return nn.Dense(10)(x)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        def layer(x: Array, features: int, size: int, stride: int) -> Array:
            x = nn.Conv(features, (size, size), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False, momentum=0.9)(x)

        x = nn.max_pool(nn.relu(layer(x, 32, 7, 2)), (3, 3), (2, 2), "SAME")
        for features, stride in (32, 1), (64, 2), (128, 2):
            y = layer(nn.relu(layer(x, features, 3, stride)), features, 3, 1)
            x = nn.relu(y + (x if stride == 1 else layer(x, features, 1, stride)))
        return nn.Dense(10)(x.mean((1, 2)))


class GPT(nn.Module):
    layers: int
    dtype: DTypeLike

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        norm, dense = partial(nn.LayerNorm, dtype=self.dtype), partial(nn.Dense, dtype=self.dtype)
        words, positions = (nn.Embed(n, 128, dtype=self.dtype) for n in (1003, tokens.shape[1]))
        x = words(tokens) + positions(jnp.arange(tokens.shape[1]))
        for _ in range(self.layers):
            attention = nn.MultiHeadAttention(4, dtype=self.dtype)
            x += dropout(attention(norm()(x), mask=nn.make_causal_mask(tokens)))
            x += dropout(dense(128)(nn.gelu(dense(512)(norm()(x)))))
        return words.attend(norm()(x))


class Speech(nn.Module):
    @nn.compact
    def __call__(self, frames: Array) -> Array:
        forward, backward = (nn.RNN(nn.OptimizedLSTMCell(128)) for _ in range(2))
        return nn.Dense(29)(dropout(nn.Bidirectional(forward, backward)(frames)))


def gpt(dtype: DTypeLike = jnp.float32, layers: int = 2) -> Workload:
    optimiser = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-3))
    return training(GPT(layers, dtype), optimiser, (integers(1003, 4, 128), integers(1003, 4, 128)))


def lstm() -> Workload:
    def ctc(logits: Array, labels: Array) -> Array:
        return optax.ctc_loss(logits, jnp.zeros(logits.shape[:2]), labels, jnp.zeros(labels.shape))

    return training(Speech(), optax.adam(1e-3), (normal(16, 75, 40), integers(29, 16, 15)), ctc)


def kernel(function: Callable[..., Tree], *arguments: Tree) -> Workload:
    return Workload(lambda state, batch: (state, function(*batch)), (), arguments)


def layer_norm() -> Workload:
    def forward_and_backward(variables: Tree, x: Array, cotangent: Array) -> Tree:
        y, pullback = jax.vjp(nn.LayerNorm().apply, variables, x)
        return y, pullback(cotangent)

    variables = {"params": {"scale": normal(768), "bias": normal(768)}}
    return kernel(forward_and_backward, variables, normal(2048, 768), normal(2048, 768))


def adamw() -> Workload:
    def step(state: Tree, gradients: Array) -> tuple[Tree, Tree]:
        changes, moments = optimiser.update(gradients, state[1], state[0])
        return (state[0] + changes, moments), ()

    optimiser, weights = optax.adamw(1e-3), normal(4096, 2048)
    return Workload(step, (weights, optimiser.init(weights)), normal(4096, 2048))


def embedding_gradient() -> Workload:
    tokens = (RNG.zipf(1.2, (16, 512)) % 8000).astype(np.int32)
    gradient = jax.grad(lambda table, tokens, weights: jnp.vdot(table[tokens], weights))
    return kernel(gradient, normal(8000, 256), tokens, normal(16, 512, 256))


TRAINING: dict[str, Callable[[], Workload]] = {
    "mlp": lambda: training(MLP(), optax.adam(1e-3), (normal(512, 784), integers(10, 512))),
    "resnet": lambda: training(
        ResNet(), optax.sgd(0.05, 0.9), (normal(16, 64, 64, 3), integers(10, 16))
    ),
    "gpt": gpt,
    "gpt_bf16": partial(gpt, jnp.bfloat16),
    "lstm": lstm,
}
KERNELS: dict[str, Callable[[], Workload]] = {
    "softmax": lambda: kernel(jax.nn.softmax, 4 * normal(4096, 1000)),
    "layer_norm": layer_norm,
    "adamw": adamw,
    "transpose": lambda: kernel(
        lambda x, y: (x.swapaxes(1, 2), y.T), normal(8, 512, 12, 64), normal(2048, 1500)
    ),
    "embedding_grad": embedding_gradient,
    "random_normal": lambda: kernel(
        lambda key: jax.random.normal(key, (2048, 1024)), jax.random.PRNGKey(0)
    ),
}
