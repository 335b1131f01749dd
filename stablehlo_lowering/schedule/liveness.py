"""When each array of a block is alive, and how much memory that takes."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Value, base
from stablehlo_lowering.passes.placement import is_on_host
from stablehlo_lowering.schedule.task import Block, Task

_PEAKS: WeakKeyDictionary[Block, int] = WeakKeyDictionary()


class Holders:
    """The array whose memory each value names, which a call gives."""

    def __init__(self, tasks: Iterable[Task]) -> None:
        self._renamed: dict[Value, Value] = {}
        for task in tasks:
            if renames(task):
                for result, operand in zip(task.op.results, task.op.operands, strict=True):
                    self._renamed[task.array(result)] = self(task.array(base(operand)))

    def __call__(self, value: Value) -> Value:
        value = base(value)
        return self._renamed.get(value, value)


def renames(task: Task) -> bool:
    return task.body is None and task.op.role is Role.RENAMING


def lifetimes(block: Block) -> dict[Value, tuple[int, int]]:
    """The first and last task that touches each device array made here, but for the results."""
    holder = Holders(block.tasks)
    spans: dict[Value, tuple[int, int]] = {}
    for time, task in enumerate(block.tasks):
        for value in () if renames(task) else task.writes:
            if not is_on_host(value):
                spans.setdefault(value, (time, time))
        for value in map(holder, (*task.inputs, *task.writes)):
            if value in spans:
                spans[value] = spans[value][0], time
    for value in block.results:
        spans.pop(holder(value), None)
    return spans


def bytes_alive(block: Block) -> list[int]:
    """The temporaries' bytes during each task, with those of its own blocks."""
    holder, spans = Holders(block.tasks), lifetimes(block)
    for time, task in enumerate(block.tasks):
        for start in (holder(start) for _, start in task.ties):
            if start in spans and spans[start][1] == time:  # It turns into the result.
                spans[start] = spans[start][0], time - 1
    totals = sum_over_time(((x.bytes, *span) for x, span in spans.items()), len(block.tasks))
    nested = (max(map(peak_bytes, task.blocks), default=0) for task in block.tasks)
    return [own + inner for own, inner in zip(totals, nested, strict=True)]


def peak_bytes(block: Block) -> int:
    """The most that temporaries take. It is kept, since every outer block asks again."""
    if block not in _PEAKS:
        _PEAKS[block] = max(bytes_alive(block), default=0)
    return _PEAKS[block]


def sum_over_time(items: Iterable[tuple[int, int, int]], length: int) -> Sequence[int]:
    """At each time, the sum of the sizes of those (size, first, last) that include it."""
    changes = [0] * (length + 1)
    for size, first, last in items:
        changes[first] += size
        changes[last + 1] -= size
    return list(itertools.accumulate(changes[:-1]))
