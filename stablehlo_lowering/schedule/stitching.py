"""Puts the tasks of a program's parts together, once for each copy. See `passes/repeats/`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace

from stablehlo_lowering.ir.graph import Graph, Value
from stablehlo_lowering.ir.location import Location
from stablehlo_lowering.passes.repeats import Part
from stablehlo_lowering.passes.repeats.copies import Copy
from stablehlo_lowering.schedule.ordering import runnable
from stablehlo_lowering.schedule.task import Block, Task

Locations = Mapping[Location, Location]


def stitch(graph: Graph, parts: Iterable[Part], blocks: Iterable[Block]) -> Block:
    """The block of the whole `graph`, from that of each of its parts."""
    stitcher = _Stitcher()
    for part, block in zip(parts, blocks, strict=True):
        for copy in part.copies:
            stitcher.add(block, copy, part.locations_in(copy))
    positions = {op.location: position for position, op in enumerate(graph.ops)}

    def position(task: Task) -> int:
        """Where the program has the last of the operations that give the task's results."""
        makers = (task.op, *(x.op for x in task.writes if x.op))
        return max(positions.get(op.location, 0) for op in makers)

    copies = list(stitcher.tasks_by_copy())
    # The program's own effects are all in one part. Every device runs the same order, so
    # collectives may go back to their places.
    on_main = ([task for task in tasks if not task.stream] for tasks in copies)
    tasks = runnable({task: position(task) for tasks in copies for task in tasks}, *on_main)
    return Block(graph.parameters, tasks, tuple(map(stitcher.array, graph.results)))


class _Stitcher:
    """Until all copies are in, what one receives is known only as a value of the whole graph."""

    def __init__(self) -> None:
        self._given: dict[Value, Value] = {}
        self._copies: list[tuple[list[Task], dict[Value, Value], Locations]] = []
        self._done: dict[Hashable, dict[Value, Value]] = {}

    def add(self, block: Block, copy: Copy, locations: Locations) -> None:
        arrays = dict(zip(block.parameters, copy.parameters, strict=True))
        tasks: list[Task] = []
        self._copies.append((tasks, arrays, locations))
        writers = Counter(x for task in block.tasks for x in task.writes)
        # What has several writers, or is overwritten or returned, is better made for each copy.
        writers.update([*block.results, *(start for task in block.tasks for _, start in task.ties)])
        for task in block.tasks:
            if task.body is None and task.op.name == "receive":
                arrays[task.writes[0]] = copy.channels[task.op["channel"]]
            elif task.body is None and task.op.name == "send":
                (sent,) = task.reads
                self._given[copy.channels[task.op["channel"]]] = arrays.get(sent, sent)
            else:
                # A task that has the same inputs in all copies, such as a mask's, runs only once.
                may_share = all(writers[x] == 1 for x in task.writes)
                inputs = (task, *(arrays.get(x, x) for x in task.inputs))
                if may_share and (twin := self._done.setdefault(inputs, arrays)) is not arrays:
                    arrays.update((x, twin[x]) for x in task.writes)
                    continue
                for x in task.writes:
                    if x not in arrays:
                        arrays[x] = Value(x.type, x.op and x.op.relocated(locations))
                tasks.append(task)
        self._given.update(
            (whole, arrays.get(x, x)) for whole, x in zip(copy.results, block.results, strict=True)
        )

    def array(self, value: Value) -> Value:
        while value in self._given:
            value = self._given[value]
        return value

    def tasks_by_copy(self) -> Iterable[list[Task]]:
        for tasks, arrays, locations in self._copies:
            own = {x: self.array(array) for x, array in arrays.items()}
            yield [_relocated(task.renamed(own), locations) for task in tasks]


def _relocated(task: Task, locations: Locations) -> Task:
    blocks = (x.map_tasks(lambda inner: _relocated(inner, locations)) for x in task.blocks)
    return replace(task, op=task.op.relocated(locations), blocks=tuple(blocks))
