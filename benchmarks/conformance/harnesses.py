"""Compares the primitive harnesses that ship in the jax package with XLA:CPU."""

import argparse
import collections
import multiprocessing
import random
import re
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import jax
import numpy as np

SECONDS = 120  # For one harness.
TOLERANCES = {"bfloat16": 5e-2, "float16": 1e-2, "float32": 1e-4, "complex64": 1e-4}
LINEAR_ALGEBRA = (
    "cholesky",
    "custom_linear_solve",
    "eigh",
    "lu",
    "qr",
    "svd",
    "triangular_solve",
    "tridiagonal_solve",
)
# The order of eigenvalues is open, and each back end chooses its default generator.
LEFT_OUT = ("eig", "rng_bit_generator")


def run(options: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    """Each harness's name, outcome and reason. A crash or a hang fails only its own harness."""
    context, done = multiprocessing.get_context("spawn"), 0
    while True:
        reader, writer = context.Pipe(duplex=False)
        worker = context.Process(target=work, args=(options, done, writer), daemon=True)
        worker.start()
        writer.close()
        try:
            for name in reader.recv():
                done += 1
                if (verdict := await_verdict(reader)) is None:
                    yield name, "failed", "the process ended or timed out"
                    break
                yield name, *verdict
            else:
                return
        finally:
            worker.kill()


def await_verdict(reader: Connection) -> tuple[str, str] | None:
    try:
        return reader.recv() if reader.poll(SECONDS) else None
    except EOFError:
        return None


def work(options: argparse.Namespace, first: int, pipe: Connection) -> None:
    """Sends the names of the harnesses from `first` on, and then a verdict on each."""
    harnesses = chosen(options)[first:]
    pipe.send([x.fullname for x in harnesses])
    for number, harness in enumerate(harnesses, 1):
        pipe.send(judge(harness))
        if number % 200 == 0:
            jax.clear_caches()


def chosen(options: argparse.Namespace) -> list[Any]:
    from jax._src.internal_test_util.test_harnesses import all_harnesses

    harnesses = [
        x
        for x in all_harnesses
        if x.filter("cpu") and x.group_name not in LEFT_OUT and re.search(options.only, x.fullname)
    ]
    if not options.sample:
        return harnesses
    # The groups take turns, since scatter alone has more than half of the harnesses.
    random.Random(options.seed).shuffle(harnesses)
    turns, seen = {}, collections.Counter()
    for harness in harnesses:
        turns[harness] = seen[harness.group_name]
        seen[harness.group_name] += 1
    return sorted(harnesses, key=turns.get)[: options.sample]


def judge(harness: Any) -> tuple[str, str]:
    try:
        arguments = harness.dyn_args_maker(np.random.RandomState(0))
        expected = results_on("cpu", harness, arguments)
    except Exception:
        return "skipped", "the CPU cannot run it"
    try:
        for pair in zip(results_on("npu", harness, arguments), expected, strict=True):
            assert_close(*pair, slack=20 if harness.group_name in LINEAR_ALGEBRA else 1)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {error}"
    return "passed", ""


def results_on(platform: str, harness: Any, arguments: list[Any]) -> list[np.ndarray]:
    """The results, without what a factorisation leaves open: signs, and a null space's basis."""
    device, group = jax.devices(platform)[0], harness.group_name
    with jax.default_device(device):
        results = jax.tree.leaves(jax.jit(harness.dyn_fun)(*jax.device_put(arguments, device)))
    if group != "device_put":
        assert all(x.devices() == {device} for x in results), f"a result is not on the {platform}"
    arrays = list(map(to_numpy, results))
    if group in ("svd", "eigh"):
        return [min(arrays, key=np.ndim)]
    return [np.abs(arrays[1])] if group == "qr" else arrays


def to_numpy(x: jax.Array) -> np.ndarray:
    is_key = jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(x) if is_key else x)


def assert_close(actual: np.ndarray, expected: np.ndarray, slack: float) -> None:
    """The tolerance is relative to each element, plus the median magnitude."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), "the types differ"
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = slack * TOLERANCES.get(expected.dtype.name, 1e-9)
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    actual, expected = actual.astype(wide), expected.astype(wide)
    magnitudes = np.abs(expected[np.isfinite(expected) & (expected != 0)])
    typical = np.median(magnitudes) if magnitudes.size else 0
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * typical + 1e-37)
