"""Orders tasks: as the program does, unless another order works in place or needs less memory."""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.schedule.liveness import Holders, lifetimes, peak_bytes, renames
from stablehlo_lowering.schedule.task import Block, Task

Edges = Mapping[Task, Iterable[Task]]  # From each task to those that it waits for.


def order(block: Block, successors: Mapping[int, int]) -> Block:
    """Result r would like the memory of parameter `successors[r]`, once that has been read."""

    def with_ordered_blocks(task: Task) -> Task:
        return replace(task, blocks=tuple(map(order, task.blocks, task.successors)))

    block = block.map_tasks(lambda task: with_ordered_blocks(task) if task.blocks else task)
    must, would = dependencies(block.tasks, block.tasks), overwrites(block, successors)
    positions = {task: float(position) for position, task in enumerate(block.tasks)}
    plain = replace(block, tasks=_list_schedule(positions, must, would))
    frugal = _list_schedule(_put_off(plain, must), must, would, _Frugality(plain).finish)
    return min(plain, replace(block, tasks=frugal), key=peak_bytes)


def runnable(positions: Mapping[Task, float], *sequences: Iterable[Task]) -> tuple[Task, ...]:
    """The order nearest to the positions that keeps to the tasks' `dependencies`."""
    return _list_schedule(positions, dependencies(list(positions), *sequences), {})


def dependencies(tasks: Sequence[Task], *sequences: Iterable[Task]) -> Edges:
    """Tasks wait for their inputs. Those with effects also keep their order in each sequence."""
    writers = _tasks_by_value(tasks, lambda task: task.writes)
    edges = {task: [y for x in task.inputs for y in writers[x] if y is not task] for task in tasks}
    for sequence in sequences:
        effects = (task for task in sequence if task.body is None and task.op.effect)
        for earlier, later in itertools.pairwise(effects):
            edges[later].append(earlier)
    return edges


def overwrites(block: Block, successors: Mapping[int, int]) -> Edges:
    """A task can overwrite an array only if it waits for the others that read it."""
    readers = _tasks_by_value(block.tasks, lambda task: task.reads)
    writers = _tasks_by_value(block.tasks, lambda task: task.writes)
    pairs = [(block.results[new], block.parameters[old]) for new, old in successors.items()]
    pairs += [tie for task in block.tasks for tie in task.ties]
    edges: dict[Task, list[Task]] = defaultdict(list)
    for new, old in pairs:
        for writer in writers[new]:
            edges[writer] += [reader for reader in readers[old] if reader is not writer]
    return edges


def _tasks_by_value(
    tasks: Iterable[Task], values_of: Callable[[Task], Iterable[Value]]
) -> dict[Value, list[Task]]:
    found: dict[Value, list[Task]] = defaultdict(list)
    for task in tasks:
        for value in dict.fromkeys(values_of(task)):
            found[value].append(task)
    return found


def _list_schedule(
    priorities: Mapping[Task, float],
    must: Edges,
    would: Edges,
    finish: Callable[[Task], Iterable[Task]] = lambda _: (),
) -> tuple[Task, ...]:
    """Takes the ready task of lowest priority, last of all those that `would` rather wait.

    `finish` hears of each task taken, and gives any that should now go ahead of their turn.
    """
    tasks = list(priorities)
    numbers = {task: number for number, task in enumerate(tasks)}
    needs, wishes = ({task: set(edges.get(task, ())) for task in tasks} for edges in (must, would))
    followers: dict[Task, list[Task]] = defaultdict(list)
    for task in tasks:
        for earlier in needs[task] | wishes[task]:
            followers[earlier].append(task)
    ready: list[tuple[bool, bool, float, int]] = []
    urgent: set[Task] = set()
    done: dict[Task, None] = {}

    def offer(task: Task) -> None:
        if not needs[task] and task not in done:
            key = bool(wishes[task]), task not in urgent, priorities[task], numbers[task]
            heapq.heappush(ready, key)

    for task in tasks:
        offer(task)
    while ready:
        if (task := tasks[heapq.heappop(ready)[-1]]) in done:
            continue
        done[task] = None
        hurried = list(finish(task))
        urgent.update(hurried)
        for follower in followers[task]:
            needs[follower].discard(task)
            wishes[follower].discard(task)
        for waiting in (*followers[task], *hurried):
            offer(waiting)
    assert len(done) == len(tasks), "fusion made a cycle"
    return tuple(done)


def _put_off(block: Block, must: Edges) -> dict[Task, float]:
    """Positions, with each task that only adds to the memory in use moved up to its first user."""
    holder, spans = Holders(block.tasks), lifetimes(block)
    positions = {task: float(position) for position, task in enumerate(block.tasks)}
    first_use: dict[Task, float] = {}
    for task in reversed(block.tasks):
        made = sum(x.bytes for x in task.writes if x in spans)
        if task in first_use and not task.op.effect and not renames(task):
            inputs = {x for x in map(holder, task.inputs) if x in spans}
            kept_longer = sum(x.bytes for x in inputs if spans[x][1] < first_use[task])
            if kept_longer < made:
                positions[task] = first_use[task] - 1 / len(positions)
        for earlier in must[task]:
            first_use[earlier] = min(first_use.get(earlier, positions[task]), positions[task])
    return positions


class _Frugality:
    """Finds the tasks that would free more memory than they take, by being its last readers."""

    def __init__(self, block: Block) -> None:
        holder, spans = Holders(block.tasks), lifetimes(block)
        self._inputs = {
            task: [x for x in dict.fromkeys(map(holder, task.inputs)) if x in spans]
            for task in block.tasks
        }
        readers = _tasks_by_value(block.tasks, self._inputs.__getitem__)
        self._readers = {value: set(tasks) for value, tasks in readers.items()}
        self._growth = {
            task: sum(x.bytes for x in task.writes if x in spans) for task in block.tasks
        }
        self._known = [task for value in self._readers for task in self._credit(value)]

    def finish(self, task: Task) -> list[Task]:
        found, self._known = self._known, []
        for value in self._inputs[task]:
            self._readers[value].discard(task)
            found += self._credit(value)
        return found

    def _credit(self, value: Value) -> list[Task]:
        if len(self._readers[value]) != 1:
            return []
        (last,) = self._readers[value]
        self._growth[last] -= value.bytes
        return [last] if self._growth[last] < 0 else []
