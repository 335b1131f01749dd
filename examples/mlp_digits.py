"""Trains a small network on scikit-learn's handwritten digits.

JAX_PLATFORMS=npu,cpu python examples/mlp_digits.py
"""

import argparse

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from tqdm import trange

BATCH = 64


class MLP(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.hidden = nnx.Linear(64, 256, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(256, 10, rngs=rngs)

    def __call__(self, pixels: jax.Array) -> jax.Array:
        return self.head(self.dropout(nnx.relu(self.hidden(pixels))))


@nnx.jit
def train_step(
    model: MLP, optimizer: nnx.Optimizer, pixels: jax.Array, labels: jax.Array
) -> jax.Array:
    def loss_of(model: MLP) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(pixels), labels).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def accuracy(model: MLP, pixels: jax.Array, labels: jax.Array) -> jax.Array:
    return (model(pixels).argmax(-1) == labels).mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=30)
    epochs = parser.parse_args().epochs

    pixels, labels = load_digits(return_X_y=True)
    train_pixels, test_pixels, train_labels, test_labels = train_test_split(
        pixels.astype(np.float32) / 16, labels, random_state=0
    )
    model = MLP(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.adam(3e-3), wrt=nnx.Param)

    rng = np.random.default_rng(0)
    for _ in (progress := trange(epochs, unit="epoch")):
        order = rng.permutation(len(train_labels))
        for batch in order[: len(order) // BATCH * BATCH].reshape(-1, BATCH):
            loss = train_step(model, optimizer, train_pixels[batch], train_labels[batch])
        progress.set_postfix(loss=f"{loss:.4f}")

    model.eval()
    score = accuracy(model, test_pixels, test_labels)
    print(f"Test accuracy {score:.1%} on {score.device.platform}: {score.device.device_kind}")


if __name__ == "__main__":
    main()
