"""The time of each step of a finished plan."""

from collections.abc import Mapping

from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.machine import Timing
from stablehlo_lowering.cost.walk import code_timing
from stablehlo_lowering.ir.kernel import KernelCode
from stablehlo_lowering.schedule.estimate.remarks import (
    takes_float64,
)
from stablehlo_lowering.schedule.estimate.tasks import task_timing
from stablehlo_lowering.schedule.work import (
    Batch,
    Compute,
    Control,
    Done,
    Move,
    Plan,
    Start,
    Work,
)
from stablehlo_lowering.target import Target


def timings_of(plan: Plan, codes: Mapping[Work, KernelCode], target: Target) -> dict[Work, Timing]:
    steps = (x for x in plan.walk() if not isinstance(x, Control | Done))
    return {x: _timing(x, codes, target) for x in steps}


def _timing(work: Work, codes: Mapping[Work, KernelCode], target: Target) -> Timing:
    if isinstance(work, Start):
        return _timing(work.work, codes, target)
    if isinstance(work, Move) and (work.reads[0].on_host or work.writes[0].on_host):
        return machine.host_copy_timing(target, work.size)
    if isinstance(work, Move):
        return machine.copy_timing(target, work.size)
    if work in codes:
        timing = code_timing(codes[work], target)
        is_float64 = timing.bound in ("scalar", "few cores") and takes_float64(work)
        return timing._replace(bound="float64") if is_float64 else timing
    if isinstance(work, Compute):
        return task_timing(work.task, target)
    assert isinstance(work, Batch)
    # The parts share the cores and the memory, so one that uses few of the cores hides among them.
    parts, launch = [_timing(x, codes, target) for x in work.parts], target.chip.launch_seconds
    longest = max(parts)
    busy = sum((x.seconds - launch) * x.share_of_chip for x in parts)
    moved, flops = sum(x.bytes for x in parts), sum(x.flops for x in parts)
    return machine.launched(
        target, moved, longest.bound, max(busy, longest.seconds - launch), flops
    )
