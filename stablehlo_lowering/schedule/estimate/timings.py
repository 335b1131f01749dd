"""The time of each step of a finished plan."""

import math
from collections.abc import Mapping

from stablehlo_lowering.cost import machine
from stablehlo_lowering.cost.machine import Footprint, Timing
from stablehlo_lowering.cost.walk import code_timing
from stablehlo_lowering.ir.kernel import KernelCode
from stablehlo_lowering.schedule.estimate.cache import Cache
from stablehlo_lowering.schedule.estimate.remarks import takes_float64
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
    """A step in a loop has the time of its average trip."""
    return _Run(codes, target).follow(plan)


class _Run:
    """Follows the launches in order, since each finds what earlier ones left in the L2 cache."""

    def __init__(self, codes: Mapping[Work, KernelCode], target: Target) -> None:
        self._codes, self._target = codes, target
        self._cache = Cache(target.chip.cache_bytes)
        self._gap = 0.0  # None comes before the first launch.

    def follow(self, *plans: Plan) -> dict[Work, Timing]:
        timings: dict[Work, Timing] = {}
        for work in (x for plan in plans for x in plan.work):
            if isinstance(work, Control):
                timings |= self._branches(work) if work.op.name == "case" else self._loop(work)
            elif not isinstance(work, Done):
                timings[work] = self._step(work)
        return timings

    def _step(self, work: Work) -> Timing:
        timing = _timing(work, self._codes, self._target)
        if not timing.start_seconds:  # It is no launch, but a transfer.
            return timing
        if cached := self._cache.held(work, timing):
            timing = _timing(work, self._codes, self._target, cached)
        self._cache.admit(work, timing)
        gap, self._gap = self._gap, self._target.chip.gap_seconds
        return timing._replace(seconds=timing.seconds + gap)

    def _branches(self, case: Control) -> dict[Work, Timing]:
        timings, before, gap = dict[Work, Timing](), self._cache, self._gap
        for plan in case.plans:
            self._cache, self._gap = before.copy(), gap
            timings |= self.follow(plan)
        return timings

    def _loop(self, loop: Control) -> dict[Work, Timing]:
        """All trips but the first are alike. A `while` loop is taken to have many."""
        start, count = self._cache.moved_so_far, loop.op.attrs.get("count", math.inf)
        first = self.follow(*loop.plans)
        if count <= 1:
            return first
        self._cache.skip_trips(loop, start, 0 if math.isinf(count) else count - 2)
        later = self.follow(*loop.plans)
        self._cache.end_loop(loop, start)
        return {
            work: x._replace(seconds=x.seconds + (first[work].seconds - x.seconds) / count)
            for work, x in later.items()
        }


def _timing(
    work: Work, codes: Mapping[Work, KernelCode], target: Target, cached: float = 0
) -> Timing:
    if isinstance(work, Start):
        return _timing(work.work, codes, target, cached)
    if isinstance(work, Move) and (work.reads[0].on_host or work.writes[0].on_host):
        return machine.host_copy_timing(target, work.size)
    if isinstance(work, Move):
        return machine.copy_timing(target, work.size, cached)
    if work in codes:
        timing = code_timing(codes[work], target, cached)
        is_float64 = timing.bound in ("scalar", "few cores") and takes_float64(work)
        return timing._replace(bound="float64") if is_float64 else timing
    if isinstance(work, Compute):
        return task_timing(work.task, target, cached)
    assert isinstance(work, Batch)
    parts = [_timing(x, codes, target, cached / len(work.parts)) for x in work.parts]
    return _batched(parts, target)


def _batched(parts: list[Timing], target: Target) -> Timing:
    """The parts share the cores and the memory, so one that uses few cores hides among them."""
    longest, lone = max(parts), target.chip.lone_launch_seconds
    start = min(lone + sum(x.start_seconds - lone for x in parts), target.chip.launch_seconds)
    busy = sum((x.seconds - x.start_seconds) * x.share_of_chip for x in parts)
    seconds = max(busy, longest.seconds - longest.start_seconds)
    moved, flops = sum(x.bytes for x in parts), sum(x.flops for x in parts)
    footprint = Footprint(*map(sum, zip(*(x.footprint for x in parts), strict=True)))
    return machine.launched(start, seconds, moved, longest.bound, flops, footprint)
