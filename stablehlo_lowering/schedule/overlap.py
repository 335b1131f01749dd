"""Runs collectives and host transfers beside other work.

`hide_latency` reorders tasks: each such transfer starts early enough to end when it is needed, and
other work goes ahead of what would wait for it. `mark_overlap` then puts a start where the transfer
stands, and a wait before the first work that touches its memory.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from stablehlo_lowering.schedule.estimate.tasks import task_seconds
from stablehlo_lowering.schedule.liveness import peak_bytes
from stablehlo_lowering.schedule.ordering import Edges, dependencies, overwrites
from stablehlo_lowering.schedule.rematerialise import SPARE_SHARE
from stablehlo_lowering.schedule.task import Block, Stream, Task
from stablehlo_lowering.schedule.work import Done, Plan, Start, Storage, Work, map_plans, stream_of
from stablehlo_lowering.target import Target

_MOST_RUNNING = 64
_MOST_HELD = 2  # Transfers in a stream whose sources are alive only for them.


def hide_latency(block: Block, successors: Mapping[int, int], target: Target, room: int) -> Block:
    """Reorders tasks around transfers, unless temporaries would then need more than `room`."""
    if "overlap" in target.disabled or not any(task.stream for task in block.walk()):
        return block
    reordered = _reordered(block, successors, target)
    most = max(room - target.memory_bytes // SPARE_SHARE, peak_bytes(block))
    return reordered if peak_bytes(reordered) <= most else block


def _reordered(block: Block, successors: Mapping[int, int], target: Target) -> Block:
    def inside(task: Task) -> Task:
        pairs = zip(task.blocks, task.successors, strict=True)
        return replace(task, blocks=tuple(_reordered(x, own, target) for x, own in pairs))

    block = block.map_tasks(lambda task: inside(task) if task.blocks else task)
    if not any(task.stream for task in block.tasks):
        return block
    # Every device runs the same order, so collectives may change places. What overwrites may not.
    on_main = (task for task in block.tasks if not task.stream)
    needs = {task: list(xs) for task, xs in dependencies(block.tasks, on_main).items()}
    positions = {task: position for position, task in enumerate(block.tasks)}
    for writer, readers in overwrites(block, successors).items():
        if not writer.stream:  # A copy of its result costs far less than a late transfer.
            needs[writer] += [x for x in readers if positions[x] < positions[writer]]
    seconds = {task: task_seconds(task, target) for task in block.tasks}
    due = _due_times(block, needs, seconds)
    return replace(block, tasks=_run_out(due, needs, seconds))


def _due_times(block: Block, needs: Edges, seconds: dict[Task, float]) -> dict[Task, float]:
    """Each task's turn. Transfers, and the little work before them, go just in time.

    Other tasks are placed by their ends, so that a transfer which is due during one goes before it.
    """
    busy = (0 if task.stream else seconds[task] for task in block.tasks)
    due = dict(zip(block.tasks, itertools.accumulate(busy), strict=True))
    end = max(due.values())
    needed: dict[Task, float] = defaultdict(lambda: end)
    for task in block.tasks:
        for earlier in needs[task]:
            start = due[task] - (0 if task.stream else seconds[task])
            needed[earlier] = min(needed[earlier], start)

    # A task may go early if all that it waits for is short beside the transfer that it serves.
    lead: dict[Task, float] = {}
    for task in block.tasks:
        lead[task] = seconds[task] + max((lead[x] for x in needs[task]), default=0)
    stream_taken: dict[Stream, float] = defaultdict(lambda: end)
    for task in sorted((x for x in block.tasks if x.stream), key=lambda x: -needed[x]):
        assert task.stream is not None
        if task.op.attrs.get("to_host"):  # The sooner it goes, the sooner its memory is free.
            due[task] = -math.inf
            continue
        start = min(needed[task], stream_taken[task.stream]) - seconds[task]
        stream_taken[task.stream] = start
        if lead[task] <= 2 * seconds[task]:
            _bring_forward(task, start, due, needs, seconds)
            continue
        # Long work keeps its place. Only the kernel that packs its result goes with the transfer.
        due[task] = min(due[task], start)
        for packing in needs[task]:
            if not packing.stream and seconds[packing] <= seconds[task]:
                due[packing] = min(due[packing], start)
    return due


def _bring_forward(
    task: Task, time: float, due: dict[Task, float], needs: Edges, seconds: dict[Task, float]
) -> None:
    pending = [(task, time)]
    while pending:
        task, time = pending.pop()
        if time < due[task]:
            due[task] = time
            pending += [(x, time - seconds[task] * (not task.stream)) for x in needs[task]]


def _run_out(due: dict[Task, float], needs: Edges, seconds: dict[Task, float]) -> tuple[Task, ...]:
    """Follows the clock, always taking the most overdue task that would not have to wait."""
    tasks = list(due)
    numbers = {task: number for number, task in enumerate(tasks)}
    missing = {task: len(set(needs[task])) for task in tasks}
    followers: dict[Task, list[Task]] = defaultdict(list)
    for task in tasks:
        for earlier in dict.fromkeys(needs[task]):
            followers[earlier].append(task)

    clock, streams = 0.0, defaultdict[Stream, float](float)
    last_starts = streams.copy()
    arrives = dict.fromkeys(tasks, 0.0)  # When the last transfer that a task needs has ended.
    waiting = [(0.0, numbers[task]) for task in tasks if not missing[task]]
    ready: list[tuple[float, int]] = []
    order = []
    while waiting or ready:
        if not ready:
            clock = max(clock, waiting[0][0])
        while waiting and waiting[0][0] <= clock:
            number = heapq.heappop(waiting)[1]
            heapq.heappush(ready, (due[tasks[number]], number))
        task = tasks[number := heapq.heappop(ready)[1]]
        if (
            task.stream and last_starts[task.stream] > clock
        ):  # A longer queue would only hold memory.
            heapq.heappush(waiting, (last_starts[task.stream], number))
            continue
        order.append(task)
        if task.stream:
            last_starts[task.stream] = max(clock, streams[task.stream])
            end = streams[task.stream] = last_starts[task.stream] + seconds[task]
        else:
            end = clock = clock + seconds[task]
        for follower in followers[task]:
            arrives[follower] = max(arrives[follower], end)
            missing[follower] -= 1
            if not missing[follower]:
                heapq.heappush(waiting, (arrives[follower], numbers[follower]))
    return tuple(order)


def mark_overlap(plan: Plan, target: Target, first_ticket: int = 0) -> Plan:
    """Adds the starts and the waits. Tickets below `first_ticket` belong to outer plans."""
    if "overlap" in target.disabled:
        return plan
    marked: list[Work] = []
    running: dict[int, Start] = {}

    def finish(ticket: int) -> None:
        start = running.pop(ticket)
        if marked[-1] is start and not running:
            marked[-1] = start.work  # Nothing runs beside it, so it needs no events.
        else:
            marked.append(Done(start.op, start.reads, start.writes, start))

    spans = plan.lifetimes()
    for time, work in enumerate(plan.work):
        touched = {*work.reads, *work.writes}
        for ticket, start in list(running.items()):
            if touched.intersection(start.writes) or set(work.writes).intersection(start.reads):
                finish(ticket)
        if (stream := stream_of(work)) is None:
            above = max(running, default=first_ticket - 1) + 1
            marked.append(map_plans(work, partial(mark_overlap, target=target, first_ticket=above)))
            continue
        holding = [
            x for x in running.values() if x.stream == stream and _holds_memory(x, spans, time)
        ]
        for start in holding[: max(len(holding) - _MOST_HELD, 0)]:
            finish(start.ticket)
        if len(running) == _MOST_RUNNING:
            finish(next(iter(running)))
        ticket = next(n for n in itertools.count(first_ticket) if n not in running)
        running[ticket] = Start(work.op, work.reads, work.writes, work, stream, ticket)
        marked.append(running[ticket])
    for ticket in list(running):
        finish(ticket)
    return Plan(tuple(marked), plan.temporaries)


def _holds_memory(start: Start, spans: Mapping[Storage, tuple[int, int]], time: int) -> bool:
    """Whether, by that time, only the transfer keeps alive more than its result is worth."""
    spent = sum(x.size for x in start.reads if x in spans and spans[x][1] < time)
    return spent >= sum(x.size for x in start.writes if not x.on_host) and spent > 0
