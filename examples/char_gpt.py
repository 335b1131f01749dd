"""Trains a character-level GPT on Python's own reference manual, then samples from it.

JAX_PLATFORMS=npu,cpu python examples/char_gpt.py [--text FILE]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from tqdm import trange

BATCH, CONTEXT, WIDTH, HEADS, LAYERS = 16, 64, 96, 4, 2
SAMPLE_LENGTH, TOP_K = 300, 5


class Block(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.attention_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=False, rngs=rngs)
        self.mlp_norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.up = nnx.Linear(WIDTH, 4 * WIDTH, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, rngs=rngs)

    def __call__(self, x: jax.Array, mask: jax.Array) -> jax.Array:
        x += self.attention(self.attention_norm(x), mask=mask)
        return x + self.down(nnx.gelu(self.up(self.mlp_norm(x))))


class GPT(nnx.Module):
    def __init__(self, vocabulary: int, rngs: nnx.Rngs) -> None:
        self.tokens = nnx.Embed(vocabulary, WIDTH, rngs=rngs)
        self.positions = nnx.Embed(CONTEXT, WIDTH, rngs=rngs)
        self.blocks = nnx.List([Block(rngs) for _ in range(LAYERS)])
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        x = self.tokens(tokens) + self.positions(jnp.arange(CONTEXT))
        for block in self.blocks:
            x = block(x, nnx.make_causal_mask(tokens))
        return self.tokens.attend(self.norm(x))


@nnx.jit
def train_step(model: GPT, optimizer: nnx.Optimizer, windows: jax.Array) -> jax.Array:
    def loss_of(model: GPT) -> jax.Array:
        logits = model(windows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, windows[:, 1:]).mean()

    loss, gradients = nnx.value_and_grad(loss_of)(model)
    optimizer.update(model, gradients)
    return loss


@nnx.jit
def sample(model: GPT, prompt: jax.Array, key: jax.Array) -> jax.Array:
    def extend(window: jax.Array, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        logits, candidates = jax.lax.top_k(model(window[None])[0, -1], TOP_K)
        token = candidates[jax.random.categorical(key, logits)]
        return jnp.append(window[1:], token), token

    return jax.lax.scan(extend, prompt, jax.random.split(key, SAMPLE_LENGTH))[1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--text", type=Path, help="a UTF-8 file to learn from instead")
    options = parser.parse_args()

    text = (
        options.text.read_text("utf-8")
        if options.text
        else " ".join(" ".join(topics.values()).split())
    )
    if len(text) <= CONTEXT:
        parser.error(f"the text must be longer than {CONTEXT} characters")
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    windows = np.lib.stride_tricks.sliding_window_view(tokens.astype(np.int32), CONTEXT + 1)
    model = GPT(len(alphabet), nnx.Rngs(0))
    schedule = optax.cosine_decay_schedule(3e-3, options.steps, alpha=0.1)
    optimizer = nnx.Optimizer(model, optax.adamw(schedule), wrt=nnx.Param)

    rng = np.random.default_rng(0)
    for step in (progress := trange(options.steps)):
        loss = train_step(model, optimizer, windows[rng.integers(len(windows), size=BATCH)])
        if step % 20 == 0:
            progress.set_postfix(loss=f"{loss:.3f}")

    print(f"Loss {loss:.3f} on {loss.device.platform}: {loss.device.device_kind}")
    print("".join(alphabet[sample(model, windows[0, :-1], jax.random.key(1))]))


if __name__ == "__main__":
    main()
