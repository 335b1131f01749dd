"""Adds up what a whole plan costs, by the source that each step comes from."""

from __future__ import annotations

import heapq
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from stablehlo_lowering.cost.machine import Timing
from stablehlo_lowering.ir.graph import Value, base
from stablehlo_lowering.ir.kernel import KernelCode
from stablehlo_lowering.program.cost import Array, Cost, Row
from stablehlo_lowering.schedule.estimate.remarks import (
    float64_remarks,
    long_row_remarks,
)
from stablehlo_lowering.schedule.estimate.timings import timings_of
from stablehlo_lowering.schedule.liveness import sum_over_time
from stablehlo_lowering.schedule.memory import Interface
from stablehlo_lowering.schedule.task import Stream
from stablehlo_lowering.schedule.work import (
    Control,
    Done,
    Plan,
    Start,
    Storage,
    Work,
    label_of,
    plans_of,
    stream_of,
)
from stablehlo_lowering.target import Target

_MOST_ARRAYS = 10


class _Charge(NamedTuple):
    """A step that runs so many `times`, or in a `while` loop so many times in each trip."""

    label: str
    timing: Timing
    times: int = 1
    is_in_while: bool = False
    hidden: float = 0.0  # The part of its time during which other work runs.

    @property
    def seconds(self) -> float:
        return (self.timing.seconds - self.hidden) * self.times


def cost_of(
    plan: Plan,
    codes: Mapping[Work, KernelCode],
    interface: Interface,
    remarks: Sequence[str],
    target: Target,
) -> Cost:
    """`codes` has our kernels as they were finally written."""
    timings = timings_of(plan, codes, target)
    rows = _rows(_charges(plan, timings))
    return Cost(
        flops=sum(x.flops for x in timings.values()),
        bytes_accessed=sum(x.bytes for x in timings.values()),
        launches=len(timings),
        rows=rows,
        largest=_largest_at_peak(plan, interface),
        remarks=(*remarks, *float64_remarks(plan, rows), *long_row_remarks(plan)),
    )


def _charges(plan: Plan, timings: dict[Work, Timing]) -> list[_Charge]:
    """Follows the main stream's clock. A transfer is charged for as long as it is waited for."""
    charges: list[_Charge] = []
    clock, streams = 0.0, defaultdict[Stream, float](float)
    pending: dict[Stream, list[tuple[Start, float]]] = defaultdict(list)  # Each with its end.

    def wait(stream: Stream, until: float) -> None:
        nonlocal clock
        while pending[stream] and pending[stream][0][1] <= until:
            start, end = pending[stream].pop(0)
            exposed = min(max(end - clock, 0), timings[start].seconds)
            charges.append(
                _Charge(label_of(start), timings[start], hidden=timings[start].seconds - exposed)
            )
            clock = max(clock, end)

    for work in plan.work:
        if isinstance(work, Start):
            streams[work.stream] = max(clock, streams[work.stream]) + timings[work].seconds
            pending[work.stream].append((work, streams[work.stream]))
        elif isinstance(work, Done):
            ends = (end for start, end in pending[work.start.stream] if start is work.start)
            wait(work.start.stream, next(ends, 0))
        else:
            inside = [work, *(x for inner in plans_of(work) for x in inner.walk())]
            for stream in filter(None, dict.fromkeys(map(stream_of, inside))):
                wait(stream, math.inf)  # Its own transfers queue behind those that are running.
            own = (
                _control_charges(work, timings)
                if isinstance(work, Control)
                else [_Charge(label_of(work), timings[work])]
            )
            charges += own
            clock += sum(x.seconds for x in own)
    return charges


def _control_charges(work: Control, timings: dict[Work, Timing]) -> list[_Charge]:
    """A branch counts as its slowest case."""
    inner = [_charges(x, timings) for x in work.plans]
    if work.op.name == "case":
        return max(inner, key=lambda charges: sum(x.seconds for x in charges))
    if work.op.name == "while":
        return [x._replace(is_in_while=True) for charges in inner for x in charges]
    return [x._replace(times=x.times * work.op["count"]) for x in inner[0]]


def _rows(charges: list[_Charge]) -> tuple[Row, ...]:
    groups: dict[tuple[str, bool], list[_Charge]] = defaultdict(list)
    for charge in charges:
        groups[charge.label, charge.is_in_while].append(charge)
    rows = (
        Row(
            label,
            seconds=sum(x.seconds for x in group),
            bytes=sum(x.timing.bytes * x.times for x in group),
            launches=sum(x.times for x in group),
            bound=max(group, key=lambda x: x.timing.seconds * x.times).timing.bound,
            is_in_while=is_in_while,
            hidden_seconds=sum(x.hidden * x.times for x in group),
        )
        for (label, is_in_while), group in groups.items()
    )
    return tuple(sorted(rows, key=lambda row: -row.seconds))


def _largest_at_peak(plan: Plan, interface: Interface) -> tuple[Array, ...]:
    return tuple(heapq.nlargest(_MOST_ARRAYS, _arrays(plan, interface), key=lambda x: x.bytes))


def _arrays(plan: Plan, interface: Interface) -> Iterator[Array]:
    for storage in heapq.nlargest(_MOST_ARRAYS, _alive_at_peak(plan), key=lambda x: x.size):
        if (value := storage.value) is not None and value.op is not None:
            yield Array(value.bytes, str(value.type), source_of(value))
    for name, kind in interface.device_arrays().items():
        yield Array(kind.bytes, str(kind), name)


def source_of(value: Value) -> str:
    """For a loop's result, that of the value which its body gives."""
    while value.op is not None and value.op.name in ("scan", "while") and value in value.op.results:
        given = base(value.op.regions[-1].results[value.op.results.index(value)])
        if given.op is None:
            break
        value = given
    return value.op.location.label() if value.op else "an argument"


def _alive_at_peak(plan: Plan) -> list[Storage]:
    spans = plan.lifetimes()
    own = sum_over_time(((x.size, *span) for x, span in spans.items()), len(plan.work))
    nested = [max(map(_alive_at_peak, plans_of(x)), key=_total, default=[]) for x in plan.work]
    peak = max(range(len(plan.work)), key=lambda t: own[t] + _total(nested[t]), default=None)
    if peak is None:
        return []
    return [x for x, (first, last) in spans.items() if first <= peak <= last] + nested[peak]


def _total(storages: list[Storage]) -> int:
    return sum(x.size for x in storages)
