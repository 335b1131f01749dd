"""Learns to read rows of handwritten digits with CTC, and decodes rows that it has not seen.

Each column of pixels is a frame. The model is told the digits, but not where they are.
"""

import argparse
import itertools

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits
from tqdm import trange

from jax_npu import losses

BLANK, MAX_DIGITS, MAX_FRAMES = 10, 4, 44


class Reader(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.strokes = nnx.Conv(8, 64, kernel_size=(5,), rngs=rngs)
        self.shapes = nnx.Conv(64, 64, kernel_size=(5,), rngs=rngs)
        self.classes = nnx.Linear(64, BLANK + 1, rngs=rngs)

    def __call__(self, frames: jax.Array) -> jax.Array:
        features = nnx.relu(self.shapes(nnx.relu(self.strokes(frames))))
        return nnx.log_softmax(self.classes(features))


def make_rows(
    images: np.ndarray, digits: np.ndarray, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Returns padded rows of one to four digits, their labels, and the true lengths of both."""
    rows = np.zeros((count, MAX_FRAMES, 8), np.float32)
    picks = rng.integers(len(images), size=(count, MAX_DIGITS))
    ends = np.cumsum(8 + rng.integers(4, size=picks.shape), axis=1)
    lengths = rng.integers(1, MAX_DIGITS + 1, size=count)
    for row, length in enumerate(lengths):
        for pick, end in zip(picks[row, :length], ends[row], strict=False):
            rows[row, end - 8 : end] = images[pick].T / 16
    return rows, digits[picks], ends[np.arange(count), lengths - 1], lengths


def decode(best_classes: np.ndarray) -> list[int]:
    """Greedy decoding: merges repeats, then drops the blanks."""
    return [int(c) for c, _ in itertools.groupby(best_classes) if c != BLANK]


@nnx.jit
def train_step(
    model: Reader,
    optimizer: nnx.Optimizer,
    rows: jax.Array,
    labels: jax.Array,
    row_lengths: jax.Array,
    label_lengths: jax.Array,
) -> jax.Array:
    def loss_of(model: Reader) -> jax.Array:
        log_probs = model(rows).swapaxes(0, 1)  # Time comes first, as in torch.
        return losses.ctc_loss(log_probs, labels, row_lengths, label_lengths, blank=BLANK)

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=600)
    steps = parser.parse_args().steps
    device = jax.devices("npu")[0]
    jax.config.update("jax_default_device", device)
    print(f"Training on {device.device_kind}")

    data, rng = load_digits(), np.random.default_rng(0)
    train, test = np.split(rng.permutation(len(data.images)), [1500])
    model = Reader(nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(1e-2, steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    images, digits = data.images[train], data.target[train]
    for _ in (progress := trange(steps)):
        loss = train_step(model, optimizer, *make_rows(images, digits, 32, rng))
        progress.set_postfix(loss=f"{loss:.3f}", refresh=False)

    rows, labels, row_lengths, lengths = make_rows(data.images[test], data.target[test], 200, rng)
    best = np.asarray(nnx.jit(lambda model: model(rows).argmax(-1))(model))
    read = [decode(classes[:n]) for classes, n in zip(best, row_lengths, strict=True)]
    truth = [digits[:n].tolist() for digits, n in zip(labels, lengths, strict=True)]
    for got, want in list(zip(read, truth, strict=True))[:5]:
        print(f"{want} read as {got}")
    print(f"Rows read exactly: {np.mean([a == b for a, b in zip(read, truth, strict=True)]):.1%}")


if __name__ == "__main__":
    main()
