"""Trains a convolutional network on all NPUs at once, with synchronised batch norm.

Without cards, simulate four: JAX_NPU_DEVICE_COUNT=4 python examples/data_parallel.py
"""

import argparse
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from sklearn.datasets import load_digits
from tqdm import trange

from jax_npu import losses
from jax_npu.nnx import SyncBatchNorm

ROWS_PER_DEVICE, PADDING = 16, -100  # cross_entropy ignores this label.


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(1, 32, kernel_size=(3, 3), use_bias=False, rngs=rngs)
        self.norm = SyncBatchNorm(32, momentum=0.9, axis_name="data", rngs=rngs)
        self.classes = nnx.Linear(8 * 8 * 32, 10, rngs=rngs)

    def __call__(self, images: jax.Array, mask: jax.Array | None = None) -> jax.Array:
        features = nnx.relu(self.norm(self.conv(images), mask=mask))
        return self.classes(features.reshape(len(images), -1))


def train_step(
    model: Network, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array
) -> jax.Array:
    """Runs on each device's rows. The loss is summed over devices, and so are its gradients."""
    is_real = labels != PADDING

    def loss_of(model: Network) -> jax.Array:
        total = losses.cross_entropy(model(images, is_real), labels, reduction="sum")
        return jax.lax.psum(total, "data") / jax.lax.psum(is_real.sum(), "data")

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def batches(
    images: np.ndarray, labels: np.ndarray, size: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The last batch is padded, so some devices get fewer real rows than others, or none."""
    order = rng.permutation(len(images))
    for start in range(0, len(order), size):
        rows = np.resize(order[start : start + size], size)
        yield images[rows], np.where(start + np.arange(size) < len(order), labels[rows], PADDING)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=5)
    epochs = parser.parse_args().epochs
    mesh = Mesh(np.array(jax.devices("npu")), ("data",))
    jax.set_mesh(mesh)
    print(f"Training on {mesh.size} x {mesh.devices[0].device_kind}")

    data, rng = load_digits(), np.random.default_rng(0)
    images = np.float32(data.images[..., None] / 16)
    train, test = np.split(rng.permutation(len(images)), [1500])
    model = nnx.jit(lambda: Network(nnx.Rngs(0)))()
    optimizer = nnx.Optimizer(model, optax.adam(2e-3), wrt=nnx.Param)
    specs = P(), P(), P("data"), P("data")
    step = nnx.jit(nnx.shard_map(train_step, mesh=mesh, in_specs=specs, out_specs=P()))
    for _ in (progress := trange(epochs)):
        for batch in batches(images[train], data.target[train], ROWS_PER_DEVICE * mesh.size, rng):
            loss = step(model, optimizer, *batch)
        progress.set_postfix(loss=f"{loss:.3f}")

    model.eval()
    predicted = nnx.jit(lambda model, x: jnp.argmax(model(x), -1))(model, images[test])
    print(f"Test accuracy: {np.mean(np.asarray(predicted) == data.target[test]):.1%}")


if __name__ == "__main__":
    main()
