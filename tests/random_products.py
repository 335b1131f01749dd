"""Random kernels around the builder's `dot`, against NumPy. Small whole numbers keep them exact.

python -m tests.random_products 2000
"""

import argparse
import dataclasses
import functools
import os
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import ascend_simulator
from stablehlo_lowering.codegen.writer import write_kernel
from stablehlo_lowering.program import Scalar
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles import KernelBuilder
from stablehlo_lowering.toolchain import Assembler, KernelCompiler

sys.path += [str(Path(__file__).parent / "ascend_simulator" / x) for x in ("", "core")]
from kernel_launcher import launch_compiled

TARGET = Target.of("Ascend910B4", 40)
DTYPES = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
DTYPES |= {f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32)}
FACTORS = ["load"] * 4 + ["padded", "padded with 1", "computed", "converted", "strided", "reshaped"]
LOOPS = ["none", "sum", "sum", "sum at least once", "carried", "conditional"]
ENDINGS = ["store", "store", "narrow", "wrap", "bias", "strided", "transposed", "again"]


@functools.cache
def compiler():
    last_step = Assembler(ascend_simulator.assemble, ascend_simulator.ASSEMBLER_VERSION)
    return KernelCompiler(TARGET.soc, last_step, os.environ.get("JAX_NPU_CACHE_DIR"))


def run(k, arrays):
    """Runs a finished builder on `arrays`, a mapping from its buffers' keys."""
    code = k.finish("example")
    kernel = compiler().submit(write_kernel(code).text).result()
    arguments = [
        np.dtype(f"u{x.size}").type(x.bits) if isinstance(x, Scalar) else arrays[x.key]
        for x in code.arguments
    ]
    launch_compiled(kernel, *arguments, blocks=k.block_count)
    return kernel


@dataclasses.dataclass
class Factor:
    """A stack of matrices in device memory, each of which fills `extent` of a tile."""

    name: str
    form: str
    is_transposed: bool
    shape: tuple[int, int]
    data: np.ndarray

    @property
    def pad(self):
        return {"load": None, "padded with 1": 1}.get(self.form, 0)

    def stored(self):
        data = self.data.mT if self.is_transposed else self.data
        return np.repeat(data, 2, -1) if self.form == "strided" else data.copy()

    def padded(self):
        extra = [(0, a - b) for a, b in zip(self.shape, self.data.shape[1:], strict=True)]
        return np.pad(self.data.astype(np.int64), [(0, 0), *extra], constant_values=self.pad or 0)

    def tile(self, k, element, extent, index):
        order = slice(None, None, -1 if self.is_transposed else 1)
        _, rows, columns = self.stored().shape
        shape, extent = self.shape[order], extent[order]
        strides = (k.size(columns), 2 if self.form == "strided" else 1)
        if self.form == "reshaped":
            shape, extent, strides = (1, *shape), (1, *extent), (rows * columns, *strides)
        offset = index * k.size(rows * columns)
        tile = k.buffer(self.name, element).load(offset, shape, strides, extent, self.pad)
        tile = tile.reshape(self.shape[order])
        if self.form in ("computed", "converted"):
            tile = tile.to("i32" if element == "i8" else "f32")
            tile = (tile.maximum(-100) if self.form == "computed" else tile).to(element)
        return tile.transpose((1, 0)) if self.is_transposed else tile


def added(tiles):
    return sum(tiles[1:], tiles[0])


def check(seed):
    random = np.random.default_rng(seed)

    def pick(options):
        return options[random.integers(len(options))]

    element, loop, ending = pick(["f16", "bf16", "f32", "i8"]), pick(LOOPS), pick(ENDINGS)
    forms = [pick(FACTORS), pick(FACTORS)]
    sides = [32] if "strided" in (*forms, ending) else [32, 64, 96 if element == "i8" else 48]
    m, depth, n = shape = [pick(sides) for _ in range(3)]
    lengths = [pick([x, x, int(random.integers(1, x + 1))]) for x in shape]
    if forms != ["load", "load"] and lengths[1] < depth:
        forms = ["padded" if x == "load" else x for x in forms]
    tasks, steps = pick([1, 3, 45]), 1 if loop == "none" else int(random.integers(4))
    left, right = (
        Factor(name, form, pick([False, True]), tuple(shape[i : i + 2]), data)
        for i, (name, form) in enumerate(zip("ab", forms, strict=True))
        for data in [
            random.integers(-3, 4, (tasks + 3, *lengths[i : i + 2])).astype(DTYPES[element])
        ]
    )
    copies = 2 if seed % 4 == 2 else 1  # How many products share the left factor.
    total_type = "i32" if element == "i8" else "f32"
    out_type = {"narrow": ("bf16", "i16"), "wrap": ("f16", "i8")}.get(ending, ("f32", "i32"))
    out_type = out_type[element == "i8"]
    # Padding is part of a tile, so it must reach the result.
    kept = [m if left.pad is not None else lengths[0], n if right.pad is not None else lengths[2]]
    description = f"{seed}: {element} {shape} {lengths} {forms} {loop} x{steps} {ending}"
    description += f" {left.is_transposed} {right.is_transposed} {tasks} tasks, {copies} copies"

    k = KernelBuilder(TARGET)
    at_launch = pick([True, False])
    extent = [k.size(x) if at_launch and x < full else x for x, full in zip(lengths, shape)]  # noqa: B905
    count = k.size(steps)

    def task(t):
        def factors(i):
            a = left.tile(k, element, extent[:2], t + i)
            return [(a, right.tile(k, element, extent[1:], t + i)) for _ in range(copies)]

        def product(i):
            return added([k.dot(*pair) for pair in factors(i)])

        def finish(total):
            if ending == "bias":
                total += k.iota(n).to(total_type).broadcast((m, n), [1])
            if ending == "again" and element != "i8":
                identity = k.buffer("identity", "f32").load(0, (m, m), (m, 1))
                rows = k.iota(m).to("f32").broadcast((m, n), [0])
                total = k.dot(identity, (rows < kept[0]).select(total, 0) if kept[0] < m else total)
            out, tile = k.buffer("out", out_type), total.to(out_type)
            if ending == "transposed":
                out.store(tile.transpose((1, 0)), t * (m * n), (m, 1), kept[::-1])
            elif ending == "strided":
                out.store(tile, t * (m * n), (1, m), kept)
            else:
                out.store(tile, t * (m * n), (n, 1), kept)

        if loop == "none":
            finish(product(0))
        elif loop == "carried":
            zeros = k.constant(0, total_type).splat((m, n))
            finish(*k.loop(0, count, lambda i, x: [x + product(i)], [zeros]))
        elif loop == "conditional":

            def step(i):
                with k.when(i.eq(1)):
                    finish(product(i))

            k.loop(0, count, step)
        else:
            finish(added(k.sum_of_dots(0, count, factors, at_least_once=loop != "sum")))

    pick([k.spread, k.deal])(tasks, task)

    taken = {"conditional": range(1, min(steps, 2)), "sum at least once": range(max(steps, 1))}
    products = copies * left.padded() @ right.padded()
    expected = sum(
        (products[i : i + tasks] for i in taken.get(loop, range(steps))), 0 * products[3:]
    )
    is_written = loop != "conditional" or steps > 1
    expected += np.arange(n) * (ending == "bias" and is_written)
    is_flipped = ending in ("transposed", "strided")
    out = np.zeros((tasks, n, m) if is_flipped else (tasks, m, n), DTYPES[out_type])
    arrays = {"a": left.stored(), "b": right.stored(), "identity": np.eye(m, dtype=np.float32)}
    try:
        run(k, {**arrays, "out": out})
        expected[:, kept[0] :], expected[:, :, kept[1] :] = 0, 0
        actual, expected = out.mT if is_flipped else out, expected.astype(out.dtype)
        np.testing.assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))
    except Exception as error:
        raise AssertionError(f"{description}: {str(error)[:300]}") from error


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    options, failures = parser.parse_args(), 0
    for seed in range(options.first, options.first + options.count):
        try:
            check(seed)
        except AssertionError as error:
            failures += 1
            print(" ".join(str(error).split()), flush=True)
    print(f"{failures} of {options.count} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
