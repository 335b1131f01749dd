"""Seeded Pallas kernels, against `interpret=True` on the CPU.

Their values are small whole numbers, so every result must be exact.
"""

import argparse
import functools
import random
import sys
from collections import Counter

import tests.conftest  # noqa: F401  It sets up the simulator, before JAX is imported.

# isort: split
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from tests.cpu_oracle import run_on

LENGTHS = (1, 2, 3, 5, 8, 12, 16, 16, 17, 24, 32, 32, 48)
DTYPES = (np.float32, np.float32, jnp.bfloat16, np.float16, np.int32, np.int8)


def small(x, dtype):
    return jnp.clip(x, -5, 5).astype(dtype)


def dot(a, b):
    wide = np.int32 if jnp.issubdtype(a.dtype, jnp.integer) else np.float32
    return small(jnp.dot(a, b, preferred_element_type=wide), a.dtype)


class Maker:
    """Draws operations while the kernel is traced. `table` is an input to take others from."""

    def __init__(self, seed, table, scratch, step):
        self.random, self.table, self.scratch, self.step = random.Random(seed), table, scratch, step
        self.has_products = self.random.random() < 0.5

    def other(self, rows, columns):
        top = self.random.choice([0, 3, self.step])
        if self.random.random() < 0.3:
            return self.table[pl.ds(top, columns), :rows].T
        return self.table[pl.ds(top, rows), pl.ds(self.random.choice([0, 5]), columns)]

    def span(self, length):
        start = self.random.choice([0, self.random.randrange(length)])
        return slice(start, self.random.randint(start + 1, length), self.random.choice([1, 1, 2]))

    def reshaping(self, x):
        """A matrix of any shape."""
        (rows, columns), draw = x.shape, self.random
        axis, factor = draw.randrange(2), draw.choice([n for n in (1, 2, 3, 4) if x.size % n == 0])
        forms = [
            lambda: x.T,
            lambda: x[self.span(rows), self.span(columns)],
            lambda: x.reshape(factor, -1)[:, :48],
            lambda: jnp.concatenate([x[:24, :24], -x[:24, :24]], axis),
            lambda: jnp.pad(x[:40, :40], [(draw.randrange(3), draw.randrange(4))] * 2),
            lambda: small(x.sum(axis, np.float32, keepdims=True), x.dtype),
            lambda: jnp.stack([x[:12], x[:12] + 1, -x[:12]], draw.randrange(3)).max(
                draw.randrange(3)
            ),
            lambda: self.keeping(x),
        ]
        products = [lambda: dot(x, self.other(columns, draw.choice(LENGTHS)))] * 3
        return draw.choice(forms + products * self.has_products)()

    def keeping(self, x, depth=0):
        """A matrix of the same shape."""
        (rows, columns), draw = x.shape, self.random

        def inner(y):
            return self.keeping(self.keeping(y, depth + 1), depth + 1)

        def looped():
            start = draw.choice([0, 1, self.step % 2])
            stop = draw.choice([2, 3, self.step % 4])
            return lax.fori_loop(start, stop, lambda i, y: small(inner(y) + i, y.dtype), x)

        def through_scratch():
            self.scratch[...] = jnp.zeros_like(self.scratch)
            self.scratch[1 : rows + 1, :columns] = x
            return self.scratch[:rows, :columns]

        def line(y, axis):
            """A row or a column, at a place that only the kernel knows."""
            return lax.dynamic_index_in_dim(y, self.step % y.shape[axis], axis)

        def with_line():
            axis = draw.randrange(2)
            return lax.dynamic_update_index_in_dim(x, -line(x, axis), self.step + 1, axis)

        def with_outer_product():
            side = min(rows, columns)
            down = line(x[:side, :side], 0).T if rows == side else line(x, 1)
            return small(x + jnp.where(down > 0, line(x, 0), down), x.dtype)

        forms = [
            with_line,
            with_outer_product,
            lambda: line(jnp.stack([x, -x, x + 1], 1), 1)[:, 0].clip(-5, 5),
            lambda: small(x + self.other(rows, columns), x.dtype),
            lambda: small(x - x.max(draw.randrange(2), keepdims=True), x.dtype),
            lambda: jnp.where(jnp.arange(rows)[:, None] + self.step > jnp.arange(columns), x, 1),
            lambda: jnp.where((x > 2).any(0), x, self.other(1, columns)),
            lambda: jnp.roll(x, 3, draw.randrange(2)),
            through_scratch,
        ]
        products = [lambda: dot(x, self.other(columns, columns))] * 2
        products += [lambda: dot(self.other(rows, rows), x)]
        control = [looped, looped, lambda: lax.cond(self.step % 3 > 0, inner, lambda y: y, x)]
        return draw.choice(forms + products * self.has_products + control * (depth < 2))()


def check(seed):
    draw = random.Random(seed)
    dtype, grid = draw.choice(DTYPES), (draw.randint(1, 3), draw.randint(1, 3))
    block, count = (draw.choice(LENGTHS), draw.choice(LENGTHS)), draw.randint(1, 4)
    accumulates, cut = draw.random() < 0.4, draw.choice([0, 0, draw.randrange(block[0])])
    rows, shapes = grid[0] * block[0] - cut, []

    def kernel(x, table, out, scratch):
        i, j = pl.program_id(0), pl.program_id(1)
        maker, y = Maker(seed, table, scratch, 2 * i + j), x[...]
        if cut:
            y = jnp.where(i * block[0] + jnp.arange(block[0])[:, None] < rows, y, 0)
        for _ in range(count):
            y = maker.reshaping(y)
        shapes.append(y.shape)
        if out.shape != y.shape:
            return
        if accumulates:
            pl.when(j == 0)(lambda: out.set(jnp.zeros_like(out)))
            y += out[...]
        out[...] = y

    def call(shape, interpret):
        return pl.pallas_call(
            lambda *refs: kernel(*refs),
            jax.ShapeDtypeStruct(
                (grid[0] * shape[0], (1 if accumulates else grid[1]) * shape[1]), dtype
            ),
            grid=grid,
            in_specs=[pl.BlockSpec(block, lambda i, j: (i, j)), pl.BlockSpec()],
            out_specs=pl.BlockSpec(shape, lambda i, j: (i, 0 if accumulates else j)),
            scratch_shapes=[pltpu.VMEM((50, 48), dtype)],
            interpret=interpret,
        )

    numbers = np.random.default_rng(seed)
    sizes = (rows, grid[1] * block[1]), (64, 64)
    arguments = [numbers.integers(-2, 3, size).astype(dtype) for size in sizes]
    jax.eval_shape(call((1, 1), True), *arguments)  # This finds the shape of the result.
    (actual,), (expected,) = (
        run_on(x, call(shapes[0], x == "cpu"), *arguments) for x in ("npu", "cpu")
    )
    np.testing.assert_array_equal(np.float32(actual), np.float32(expected))


def check_indexing(seed):
    """Copies between random parts of two arrays, in blocks of any rank and type."""
    draw, numbers = random.Random(seed), np.random.default_rng(seed)
    dtype = draw.choice([*DTYPES, np.bool_, np.uint16])
    block = [draw.choice(LENGTHS[:7]) for _ in range(draw.randint(0, 3))]
    block.append(draw.choice(LENGTHS[1:]))
    steps, cut = draw.randint(1, 3), draw.choice([0, draw.randrange(block[0])])

    def kernel(on_npu, picks, x, _, out):
        draw = random.Random(seed)

        def pair(length):
            """Indices that take equally much of an axis of the input, and of the output."""
            count = draw.randint(1, length)

            def run():
                stride = draw.randint(1, min(3, (length - 1) // max(count - 1, 1)) or 1)
                room = length - (count - 1) * stride
                return pl.ds(draw.choice([0, room - 1, picks[0] % room]), count, stride)

            def single():
                last = length - 1 if on_npu else picks[1] * 0 + length - 1  # For the interpreter.
                return draw.choice([last, picks[1] % length])

            form = draw.choice([run, run, run, single])
            return form(), form()

        for _ in range(2):
            source, target = map(list, zip(*map(pair, block), strict=True))
            axis = draw.randrange(len(block))
            if all(isinstance(x, pl.Slice) for x in source) and draw.random() < 0.5:
                counts = jnp.arange(source[axis].size) + picks[0]
                draw.choice([source, target])[axis] = -counts % block[axis]
            value = x[tuple(source)]
            if value.ndim > 1 and draw.random() < 0.5:
                order = draw.sample(range(value.ndim), value.ndim)
                value = jnp.maximum(value, value.min(0)).transpose(order).reshape(value.shape)
            limit = picks[1] % 5
            positions = [lax.broadcasted_iota(int, value.shape, a) for a in range(value.ndim)]
            masks = [None, *(x < limit for x in positions), *(x % 2 == 0 for x in positions)]
            mask = draw.choice(masks)
            if mask is None:
                out[tuple(target)] = value
            elif on_npu:
                pltpu.store(out.at[tuple(target)], value, mask=mask)
            else:  # The interpreter's own masked stores take only some forms of index.
                out[tuple(target)] = jnp.where(mask, value, out[tuple(target)])

    spec = pl.BlockSpec(block, lambda i: (i, *[0] * (len(block) - 1)))
    shapes = [(steps * block[0] - n, *block[1:]) for n in (0, cut)]
    arguments = [numbers.integers(0, 20, 2, np.int32)]
    arguments += [numbers.integers(0, 4, shape).astype(dtype) for shape in shapes]
    results = []
    for on_npu in True, False:
        call = pl.pallas_call(
            functools.partial(kernel, on_npu),
            arguments[-1],
            grid=(steps,),
            in_specs=[pl.BlockSpec(), spec, spec],
            out_specs=spec,
            input_output_aliases={2: 0},
            interpret=not on_npu,
        )
        results += run_on("npu" if on_npu else "cpu", call, *arguments)
    np.testing.assert_array_equal(*map(np.float32, results))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--indexing", action="store_true", help="vary accesses, not arithmetic")
    options = parser.parse_args()
    outcomes = Counter()
    for seed in range(options.start, options.start + options.count):
        try:
            (check_indexing if options.indexing else check)(seed)
            outcomes["passed"] += 1
        except Exception as error:
            is_too_large = "smaller blocks" in str(error)
            outcomes["too large" if is_too_large else "failed"] += 1
            if not is_too_large:
                print(f"seed {seed}: {' '.join(str(error).split())[:500]}", flush=True)
        jax.clear_caches()
    print(", ".join(f"{count} {outcome}" for outcome, count in outcomes.items()))
    return int(outcomes["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
