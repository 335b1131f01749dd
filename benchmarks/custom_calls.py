"""cdist and CTC, forward plus backward, on "npu" beside torch on the CPU; and how they scale.

Without a card, the times on "npu" are the simulator's.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
import torch

import jax_npu
from jax_npu import losses

RNG = np.random.default_rng(0)


class Job(NamedTuple):
    ours: Callable
    theirs: Callable
    inputs: list[np.ndarray]  # Differentiated.
    fixed: list[np.ndarray]


def cdist(p: float, rows: int = 1024) -> Job:
    return Job(
        functools.partial(jax_npu.cdist, p=p),
        functools.partial(torch.cdist, p=p, compute_mode="donot_use_mm_for_euclid_dist"),
        [RNG.standard_normal((n, 256), np.float32) for n in (rows, 1024)],
        [],
    )


def ctc(frames: int = 500, samples: int = 32, classes: int = 1000, labels: int = 100) -> Job:
    log_probs = RNG.standard_normal((frames, samples, classes), np.float32)
    log_probs -= np.log(np.exp(log_probs).sum(-1, keepdims=True))
    targets = RNG.integers(1, classes, (samples, labels))
    lengths = [np.full(samples, n) for n in (frames, labels)]
    return Job(losses.ctc_loss, torch.nn.functional.ctc_loss, [log_probs], [targets, *lengths])


def best_times(step: Callable[[], object], repeats: int) -> np.ndarray:
    """The least wall time and the least CPU time over all threads, after one warm-up."""
    times = []
    for _ in range(repeats + 1):
        wall, cpu = time.perf_counter(), time.process_time()
        step()
        times.append((time.perf_counter() - wall, time.process_time() - cpu))
    return np.min(times[1:], axis=0)


def on_npu(job: Job, repeats: int) -> tuple[np.ndarray, int]:
    """Returns the times, and the bytes of arguments, results and scratch memory together."""
    args = jax.device_put((job.inputs, job.fixed), jax.devices("npu")[0])
    step = jax.value_and_grad(lambda inputs, fixed: job.ours(*inputs, *fixed).sum())
    program = jax.jit(step).lower(*args).compile()
    memory = program.memory_analysis()
    size = memory.argument_size_in_bytes + memory.output_size_in_bytes + memory.temp_size_in_bytes
    return best_times(lambda: jax.block_until_ready(program(*args)), repeats), size


def in_torch(job: Job, repeats: int) -> np.ndarray:
    inputs = [torch.tensor(x, requires_grad=True) for x in job.inputs]
    fixed = [torch.tensor(x) for x in job.fixed]
    return best_times(
        lambda: torch.autograd.grad(job.theirs(*inputs, *fixed).sum(), inputs), repeats
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    repeats = parser.parse_args().repeats
    print(f"{jax.devices('npu')[0].device_kind}; torch {torch.__version__}\n")

    print(f"{'':24}{'npu ms':>9}{'torch ms':>10}{'ratio':>7}{'ratio of CPU time':>19}")
    jobs = {f"cdist p={p}": functools.partial(cdist, p) for p in (1, 2, 3)} | {"ctc_loss": ctc}
    for name, make in jobs.items():
        job = make()
        ours, theirs = on_npu(job, repeats)[0], in_torch(job, repeats)
        wall, cpu = ours / theirs
        print(f"{name:24}{1e3 * ours[0]:9.0f}{1e3 * theirs[0]:10.0f}{wall:7.2f}{cpu:19.2f}")

    print(f"\n{'Ten times the':24}{'wall time':>11}{'CPU time':>10}{'memory':>8}")
    for name, make in (
        ("rows of x1 (cdist p=2)", lambda scale: cdist(2, 1024 * scale)),
        ("frames (ctc_loss)", lambda scale: ctc(500 * scale, samples=8)),
    ):
        (times, size), (more_times, more_size) = (on_npu(make(n), repeats) for n in (1, 10))
        wall, cpu = more_times / times
        print(f"{name:24}{wall:10.1f}x{cpu:9.1f}x{more_size / size:7.1f}x")


if __name__ == "__main__":
    main()
