"""Fourier transforms."""

from __future__ import annotations

from stablehlo_lowering.frontend.partition.mending.arrays import Array, Site


def mend_fft(site: Site) -> list[Array] | None:
    """The partitioner gathers the operand of a transform, but for one layout, on which it aborts.

    That is a last axis which is cut among all devices.
    """
    (result,) = site.results
    last = len(result.shape) - 1
    if result.sharding.count(last) < result.sharding.devices:
        return None
    return site.again(site.operands, result.shape, result.sharding.whole_along(last))
