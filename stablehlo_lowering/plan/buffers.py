"""Gives each array of one graph its storage, sharing wherever that saves a copy."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from stablehlo_lowering.addressing.strided import base
from stablehlo_lowering.fusion.roots import fill_byte
from stablehlo_lowering.fusion.task import Task
from stablehlo_lowering.graph import Graph, Value
from stablehlo_lowering.plan.work import Constants, Storage
from stablehlo_lowering.program import Address

RENAMING = ("barrier", "reinterpret")  # Their results are their operands' memory.


def holder(value: Value) -> Value:
    """The value whose memory this one names."""
    value = base(value)
    while (op := value.made_by(*RENAMING)) is not None:
        value = base(op.operands[op.results.index(value)])
    return value


@dataclass
class _Occupancy:
    """A writable storage is first written, as `first_value`, at `first` and last read at `last`."""

    first: int
    last: float
    first_value: Value | None = None


@dataclass
class Assignment:
    """Calling it gives a value's storage.

    Before a task runs, each of its `seeds` (result, operand) needs a copy, as the result could not
    take over the operand's memory. At the end, so does each (value, destination) of `leftovers`.
    """

    constants: Constants
    storages: dict[Value, Storage] = field(default_factory=dict)
    temporaries: list[Storage] = field(default_factory=list)
    seeds: dict[Task, list[tuple[Value, Value]]] = field(default_factory=dict)
    leftovers: list[tuple[Value, Storage]] = field(default_factory=list)

    def __call__(self, value: Value) -> Storage:
        value = holder(value)
        if value.size == 0:
            return Storage(0, Address("arena"))
        if value not in self.storages:
            if (op := value.made_by("constant")) is not None:
                self.storages[value] = self.constants.add(op["data"])
            elif value.made_by("partition_id"):
                self.storages[value] = Storage(value.bytes, Address("partition_id"))
        return self.storages[value]


def assign(
    graph: Graph,
    tasks: Sequence[Task],
    inputs: Sequence[Storage],
    outputs: Sequence[Storage],
    constants: Constants,
) -> Assignment:
    """An input may be overwritten if, and only if, its storage is also an output's."""
    place = Assignment(constants, dict(zip(graph.parameters, inputs, strict=True)))
    last_use: dict[Value, float] = {}
    for time, task in enumerate(tasks):
        last_use.update(
            (holder(x), time) for x in (*task.reads, *task.writes, *(x for _, x in task.ties))
        )
    last_use.update((holder(x), math.inf) for x in graph.results)

    occupancy = {storage: _Occupancy(-1, -1) for storage in outputs}
    for parameter, storage in place.storages.items():
        if storage in occupancy:
            occupancy[storage].last = last_use.get(parameter, -1)

    for time, task in enumerate(tasks):
        tied = dict(task.ties)
        for value in () if task.op.name in RENAMING else task.writes:
            if value in place.storages:
                continue  # Another piece of the same concatenation came first.
            operand = tied.get(value)
            if operand is not None and _is_spent(
                operand, value, task, time, place, occupancy, last_use
            ):
                place.storages[value] = place(operand)
                occupancy[place(value)].last = last_use[value]
                continue
            storage = place.storages[value] = Storage(value.bytes)
            occupancy[storage] = _Occupancy(time, last_use[value], value)
            if operand is not None:
                place.seeds.setdefault(task, []).append((value, operand))

    # A temporary that ends up as a result lives in the result's storage from the start.
    moved: dict[Storage, Storage] = {}
    for value, output in zip(graph.results, outputs, strict=True):
        storage = place.storages.get(holder(value))
        if value.size == 0 or storage is output:
            continue
        is_temporary = storage in occupancy and occupancy[storage].first_value is not None
        if (
            storage
            and is_temporary
            and storage not in moved
            and _is_vacant(output, occupancy[storage], tasks, place, occupancy)
        ):
            moved[storage] = output
        else:
            place.leftovers.append((base(value), output))
    place.storages = {value: moved.get(x, x) for value, x in place.storages.items()}
    place.temporaries = [x for x, held in occupancy.items() if held.first_value and x not in moved]
    return place


def _is_spent(
    operand: Value,
    result: Value,
    task: Task,
    time: int,
    place: Assignment,
    occupancy: dict[Storage, _Occupancy],
    last_use: dict[Value, float],
) -> bool:
    """Whether the task may turn `operand` into `result` where it lies."""
    storage = place.storages.get(holder(operand))
    if (
        fill_byte(operand) is not None
        or storage not in occupancy
        or last_use[holder(operand)] != time
    ):
        return False
    return _only_overwrites(task, storage, result, place)


def _is_vacant(
    output: Storage,
    newcomer: _Occupancy,
    tasks: Sequence[Task],
    place: Assignment,
    occupancy: dict[Storage, _Occupancy],
) -> bool:
    if occupancy[output].last != newcomer.first:
        return occupancy[output].last < newcomer.first
    task, value = tasks[newcomer.first], newcomer.first_value
    assert value is not None
    return not task.ties and _only_overwrites(task, output, value, place)


def _only_overwrites(task: Task, storage: Storage | None, result: Value, place: Assignment) -> bool:
    """Whether the task has no other use for the storage than to turn each element into `result`'s."""

    def lies_there(value: Value) -> bool:
        return place.storages.get(holder(value)) is storage

    if any(map(lies_there, task.writes)):
        return False
    return all(task.can_overwrite(x, result) for x in task.reads if lies_there(x))
