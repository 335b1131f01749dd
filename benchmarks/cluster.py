"""A training step of Llama 70B on a cluster that is not here, and what estimating it takes.

Weights are sharded over up to 256 devices, and larger clusters hold several copies. Nothing runs.
"""

import argparse
import math
import os
import resource
import time

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh
from large_models import LLAMA_70B, language_training

import jax_npu

TOKENS, MOST_SHARDS = 8192, 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("topology", nargs="?", default="Ascend910B2:32x8")
    parser.add_argument("--explain", action="store_true", help="print the estimate's table")
    options = parser.parse_args()
    start = time.perf_counter()

    devices = topologies.get_topology_desc(options.topology, platform="npu").devices
    shards = math.gcd(len(devices), MOST_SHARDS)
    mesh = Mesh(np.reshape(devices, (-1, shards)), ("copies", "data"))
    job = language_training(LLAMA_70B, 1, TOKENS, True, mesh)
    cost = jax_npu.estimate(jax.jit(job.step, donate_argnums=0).lower(*job.arguments).compile())
    if options.explain:
        print(cost)

    print(
        f"Modelled for each of {len(devices):,} devices: {cost.seconds:.2f} s a step,"
        f" {job.flops / cost.seconds / 1e12:.0f} TFLOP/s, {cost.peak_bytes / 2**30:.1f} GiB;"
        f" collectives take {cost.exposed_seconds:.2f} s, and {cost.hidden_seconds:.2f} s more"
        " behind other work"
    )
    peak_kib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(
        f"Estimating took {time.perf_counter() - start:.0f} s, {sum(os.times()[:4]):.0f} s of CPU"
        f" time with imports and Huawei's compiler, and {peak_kib * 1024 / 1e9:.2f} GB"
    )


if __name__ == "__main__":
    main()
