"""Trains a convolutional network with batch norm on scikit-learn's handwritten digits.

JAX_PLATFORMS=npu,cpu python examples/cnn_digits.py
"""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training import train_state
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

BATCH = 64


class CNN(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for features in 16, 32:
            x = nn.Conv(features, (3, 3), use_bias=False)(x)
            x = nn.BatchNorm(use_running_average=not training, momentum=0.9)(x)
            x = nn.max_pool(nn.relu(x), (2, 2), (2, 2))
        return nn.Dense(10)(x.reshape(len(x), -1))


class State(train_state.TrainState):
    batch_stats: dict


@jax.jit
def train_step(state: State, images: jax.Array, labels: jax.Array) -> tuple[State, jax.Array]:
    def loss_of(params: dict) -> tuple[jax.Array, dict]:
        variables = {"params": params, "batch_stats": state.batch_stats}
        logits, updated = state.apply_fn(variables, images, True, mutable="batch_stats")
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), updated

    (loss, updated), gradients = jax.value_and_grad(loss_of, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, **updated), loss


@jax.jit
def accuracy(state: State, images: jax.Array, labels: jax.Array) -> jax.Array:
    variables = {"params": state.params, "batch_stats": state.batch_stats}
    return (state.apply_fn(variables, images, False).argmax(-1) == labels).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs

    digits = load_digits()
    images, test_images, labels, test_labels = train_test_split(
        digits.images[..., None].astype(np.float32) / 16, digits.target, random_state=0
    )
    model = CNN()
    variables = model.init(jax.random.key(0), images[:BATCH], False)
    state = State.create(apply_fn=model.apply, tx=optax.adamw(3e-3), **variables)

    rng = np.random.default_rng(0)
    for _ in (progress := trange(epochs, unit="epoch")):
        for batch in rng.choice(len(labels), (len(labels) // BATCH, BATCH), replace=False):
            state, loss = train_step(state, images[batch], labels[batch])
        progress.set_postfix(loss=f"{loss:.4f}")

    score = accuracy(state, test_images, test_labels)
    print(f"Test accuracy {score:.1%} on {score.device.platform}: {score.device.device_kind}")


if __name__ == "__main__":
    main()
