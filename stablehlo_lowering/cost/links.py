"""The time of collectives."""

import numpy as np

from stablehlo_lowering import program
from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.machine import Timing
from stablehlo_lowering.target import Target


def collective_timing(step: program.Collective, target: Target) -> Timing:
    """Every pair of devices has a link of its own."""
    part, ranks = step.count * np.dtype(step.dtype).itemsize, len(step.groups[0])
    moved, over_one_link = {
        "all_reduce": (2 * part, 2 * part / ranks),
        "all_gather": (part + ranks * part, part),
        "reduce_scatter": (part + ranks * part, part),
        "all_to_all": (2 * ranks * part, part),
        "permute": (2 * part, part),
    }[step.kind]
    return _over_links(target, moved, over_one_link)


def ragged_all_to_all_timing(step: program.RaggedAllToAll, target: Target) -> Timing:
    """A call for each slice. The runs that arrive may then need a copy each, to their places."""
    size, ranks = step.send_rows * step.row_bytes, len(step.groups[0])
    timing = _over_links(target, 4 * size, size / ranks)
    placing = ranks * step.slices * target.chip.launch_seconds
    placing += machine.memory_seconds(target, size, size)
    more_calls = (step.slices - 1) * target.chip.link_seconds
    return timing._replace(seconds=timing.seconds + more_calls + placing)


def _over_links(target: Target, moved: int, over_one_link: float) -> Timing:
    return Timing(target.chip.link_seconds + over_one_link / target.chip.link_rate, moved, "links")
