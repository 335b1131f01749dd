"""A small ResNet and GPT under each kind of sharding on four devices, against one CPU device."""

import functools

import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

assert_close = functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5)


class ResNet(nn.Module):
    @nn.compact
    def __call__(self, images):
        def layer(x, stride):
            x = nn.Conv(8, (3, 3), stride, use_bias=False)(x)
            return nn.BatchNorm(use_running_average=False)(x)

        x = nn.relu(layer(images, 2))
        return nn.Dense(16)(nn.relu(x + layer(x, 1)).mean((1, 2)))


class GPT(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(16, 16)
        x = embed(tokens)
        x += nn.MultiHeadAttention(4)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        return embed.attend(x + nn.Dense(16)(nn.gelu(nn.Dense(32)(x))))


def problem(name):
    """The model, its variables and a batch, in host memory."""
    random = np.random.default_rng(0)
    text = random.integers(0, 16, (8, 9), np.int32)
    model, batch = {
        "resnet": (ResNet(), (random.standard_normal((8, 8, 8, 4), np.float32), text[:, 0])),
        "gpt": (GPT(), (text[:, :-1], text[:, 1:])),
    }[name]
    shapes = jax.eval_shape(model.init, jax.random.key(0), batch[0])
    variables = jax.tree.map(lambda x: random.standard_normal(x.shape, np.float32) / 4, shapes)
    return model, variables, batch


def split_axis(axis):
    def spec(x):
        return P(*["data" if a == axis % x.ndim else None for a in range(x.ndim)])

    return lambda x: spec(x) if x.shape[axis] % 4 == 0 else P()


# How the variables are sharded, and how the batch is.
SHARDINGS = {
    "data-parallel": (lambda x: P(), P("data")),
    "fully-sharded": (split_axis(0), P("data")),
    "tensor-parallel": (split_axis(-1), P()),
}


@functools.cache
def trained(name, platform, count, sharding):
    """Three steps of gradient descent. Returns the losses, the variables and the compiled step."""
    model, variables, batch = problem(name)
    mesh = Mesh(jax.devices(platform)[:count], "data")
    spec_of, batch_spec = SHARDINGS[sharding]
    shardings = jax.tree.map(lambda x: NamedSharding(mesh, spec_of(x)), variables)

    def step(variables, inputs, labels):
        def loss_of(params):
            logits, state = model.apply(variables | {"params": params}, inputs, mutable=True)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), state

        (loss, state), grads = jax.value_and_grad(loss_of, has_aux=True)(variables["params"])
        return state | {
            "params": jax.tree.map(lambda p, g: p - g / 4, state["params"], grads)
        }, loss

    variables = jax.device_put(variables, shardings)
    batch = jax.device_put(batch, NamedSharding(mesh, batch_spec))
    jitted = jax.jit(step, donate_argnums=0, out_shardings=(shardings, NamedSharding(mesh, P())))
    compiled = jitted.lower(variables, *batch).compile()
    losses = []
    for _ in range(3):
        variables, loss = compiled(variables, *batch)
        losses.append(float(loss))
    return losses, variables, compiled


@pytest.mark.parametrize("sharding", SHARDINGS)
@pytest.mark.parametrize("name", ["resnet", "gpt"])
def test_matches_one_device(name, sharding):
    actual, expected = trained(name, "npu", 4, sharding), trained(name, "cpu", 1, "data-parallel")
    jax.tree.map(assert_close, actual[:2], expected[:2])


def test_gradients_share_their_all_reduces():
    *_, compiled = trained("gpt", "npu", 4, "data-parallel")
    assert compiled.as_text().count("all-reduce(") == 1
