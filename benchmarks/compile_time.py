"""Compile time on "npu", with a cold and a warm kernel cache, beside XLA:CPU's; and its growth.

Each figure comes from a fresh process that has already compiled one tiny program.
"""

import functools
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import jax
from workloads import TRAINING, Workload, gpt

DEPTHS = 2, 20
WARM_RUNS = 3


def compile_once(
    workload: str | Callable[[], Workload], platform: str, cache: str
) -> tuple[float, int]:
    """Seconds, and the kilobytes by which the process's peak memory grew."""
    os.environ["JAX_NPU_CACHE_DIR"] = cache
    step, *arguments = (TRAINING[workload] if isinstance(workload, str) else workload)()
    device = jax.devices(platform)[0]
    jax.jit(lambda x: x + 1)(jax.device_put(0, device))
    lowered = jax.jit(step, donate_argnums=0).lower(*jax.device_put(arguments, device))
    peak, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    lowered.compile()
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - peak


def in_fresh_process(*request: object) -> tuple[float, int]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(compile_once, *request).result()


def main() -> None:
    print("| Training step | Cold, s | Warm, s | XLA:CPU, s | Cold ratio | Warm ratio |")
    print("|---|--:|--:|--:|--:|--:|")
    for name in TRAINING:
        with tempfile.TemporaryDirectory() as cache:
            cold, warm, cpu = (in_fresh_process(name, x, cache)[0] for x in ("npu", "npu", "cpu"))
        cells = (f"{x:.2f}" for x in (cold, warm, cpu, cold / cpu, warm / cpu))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)

    print("\n| GPT layers | Cold, s | Warm, s | Peak memory added, MB |\n|--:|--:|--:|--:|")
    warm_seconds = []
    for layers in DEPTHS:
        with tempfile.TemporaryDirectory() as cache:
            request = functools.partial(gpt, layers=layers), "npu", cache
            cold, memory = in_fresh_process(*request)
            warm = statistics.median(in_fresh_process(*request)[0] for _ in range(WARM_RUNS))
        print(f"| {layers} | {cold:.2f} | {warm:.2f} | {memory / 1024:.0f} |", flush=True)
        warm_seconds.append(warm)
    growth = warm_seconds[1] / warm_seconds[0]
    print(f"\nWarm, {DEPTHS[1]} layers take {growth:.2f} times as long as {DEPTHS[0]}.")


if __name__ == "__main__":
    main()
