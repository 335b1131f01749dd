"""Full-size models on a 910B2: their memory, and the modelled share of the chip's peak.

Each is compiled and given to `jax_npu.estimate`. Nothing runs.
"""

import argparse
import os
from collections.abc import Mapping
from pathlib import Path

import jax
import numpy as np
from charts import draw_bars
from jax.sharding import Mesh
from large_models import MODELS

import jax_npu

PEAK_FLOPS, PEAK_BYTES_PER_SECOND = 354e12, 1.8e12
# Modelled over measured time, one standard deviation either side of the mean of the measurements
# in docs/performance.md. Vector-bound kernels are ours and have none, so theirs is assumed.
RATIOS = {
    "products": (0.93, 1.14),
    "attention": (0.96, 1.15),
    "memory": (0.94, 1.09),
    "vector": (0.8, 1.25),
    "collectives": (0.92, 1.08),
    "host": (1, 1),
}
DECODING_RATIOS = RATIOS | {"attention": (0.66, 1.14)}


def likely_seconds(
    by_kind: Mapping[str, float], ratios: Mapping[str, tuple[float, float]]
) -> list[float]:
    """The longest and the shortest, with all kinds of work wrong in the same direction."""
    parts = by_kind.items()
    return [sum(seconds / ratios[kind][end] for kind, seconds in parts) for end in (0, 1)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--chart", type=Path, help="draw the shares into this file")
    parser.add_argument("--only", default="", help="the models with this in their name")
    parser.add_argument("--explain", action="store_true", help="print each estimate's table")
    options = parser.parse_args()
    os.environ.update(
        JAX_NPU_RUNTIME="simulator", JAX_NPU_SOC="Ascend910B2", JAX_NPU_DEVICE_COUNT="8"
    )

    print("| Step | Devices | Memory, GiB | Modelled ms | Share of peak | Range |")
    print("|---|--:|--:|--:|--:|--:|")
    shares = {}
    for name in (name for name in MODELS if options.only in name):
        devices, make = MODELS[name]
        job = make(Mesh(np.array(jax.devices("npu")[:devices]), ("data",)))
        cost = jax_npu.estimate(jax.jit(job.step, donate_argnums=0).lower(*job.arguments).compile())
        least = max(job.flops / PEAK_FLOPS, job.least_bytes / PEAK_BYTES_PER_SECOND)
        shares[name] = 100 * least / cost.seconds
        figures = f"{cost.peak_bytes / 2**30:.1f} | {1e3 * cost.seconds:,.0f} | {shares[name]:.0f}%"
        ratios = DECODING_RATIOS if "decoding" in name else RATIOS
        ends = (f"{least / x:.0%}" for x in likely_seconds(cost.seconds_by_kind, ratios))
        print(f"| {name} | {devices} | {figures} | {' to '.join(ends)} |", flush=True)
        if options.explain:
            print(cost)
    if options.chart:
        draw_bars(shares, "%.0f%%", "Modelled share of a 910B2's peak, in percent", options.chart)


if __name__ == "__main__":
    main()
