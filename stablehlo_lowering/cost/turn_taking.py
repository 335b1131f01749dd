"""The time of a kernel whose cube core and vector cores take turns, as in a Pallas kernel."""

from __future__ import annotations

from stablehlo_lowering.cost import library, machine
from stablehlo_lowering.cost.machine import Timing
from stablehlo_lowering.ir.definitions import Effort, Products
from stablehlo_lowering.ir.graph import Op
from stablehlo_lowering.target import Target

_LOAD_BYTES_PER_SECOND, _STORE_BYTES_PER_SECOND = 135 * 2**30, 70 * 2**30  # For one cube core.
_SUM_BYTES = 4


def turn_taking_timing(op: Op, arithmetic: float, vector_cores: float, target: Target) -> Timing:
    """`arithmetic` is the time of each of the `vector_cores` that share the work."""
    effort: Effort = op["effort"]
    cube = sum(_cube_seconds(x, target) for x in effort.products) / (vector_cores / 2)
    # Results reach the vector cores through device memory, and as much may go back.
    exchanged = sum(2 * x.results * x.m * x.n * _SUM_BYTES for x in effort.products)
    vector = arithmetic + exchanged / vector_cores / machine.LOAD_BYTES_PER_SECOND

    written = sum(x.bytes for x in op.results)
    read = max((effort.bytes or 0) - written, 0)
    uncached = machine.uncached_bytes(target, sum(x.bytes for x in op.operands) or 1, read)
    return machine.launched(
        read + written,
        round(sum(2 * x.times * x.m * x.n * x.k for x in effort.products)),
        **{"cube" if cube > vector else "vector": cube + vector},
        memory=machine.memory_seconds(target, read, written, uncached),
    )


def _cube_seconds(x: Products, target: Target) -> float:
    """On one core."""
    loading = (x.m + x.n) * x.k * x.itemsize / _LOAD_BYTES_PER_SECOND
    multiplying = library.cube_seconds(target, 1, x.m, x.n, x.k, x.itemsize) * target.cube_cores
    storing = x.m * x.n * _SUM_BYTES / _STORE_BYTES_PER_SECOND
    return x.times * (loading + multiplying) + x.results * storing
