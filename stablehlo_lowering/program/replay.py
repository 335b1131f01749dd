"""Chooses the steps that the runtime replays as graphs. Estimates follow the same choice."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from msgspec import structs

from stablehlo_lowering import program as p

_FEWEST_LAUNCHES, _MOST_LAUNCHES = 8, 8192
_MARGIN = 2  # A host may be so many times slower than the measured one.


class Replayable(NamedTuple):
    """A stretch of steps that one call submits. It stands among a loaded program's steps."""

    steps: tuple[p.Step, ...]
    launches: int


Submitted = p.Step | Replayable


def with_graphs(program: p.Program) -> tuple[Submitted, ...]:
    """The steps, with graphs if the host may need longer to launch them than the device to run."""
    slack = sum(x.seconds - _MARGIN * x.launch_seconds for x in program.cost.rows)
    return _marked(program.steps, program) if slack <= 0 else program.steps


def _marked(steps: Iterable[p.Step], program: p.Program) -> tuple[Any, ...]:
    marked: list[Submitted] = []
    stretch: list[p.Step] = []
    launches = 0.0
    for step in steps:
        own = _launches(step, program)
        if launches + own > _MOST_LAUNCHES:
            marked += _as_graph(stretch, launches)
            stretch, launches = [], 0
        if own <= _MOST_LAUNCHES:
            stretch.append(step)
            launches += own
        else:
            marked.append(_marked_inside(step, program))
    return (*marked, *_as_graph(stretch, launches))


def _as_graph(stretch: list[p.Step], launches: float) -> Sequence[Submitted]:
    return [Replayable(tuple(stretch), int(launches))] if launches >= _FEWEST_LAUNCHES else stretch


def _marked_inside(step: p.Step, program: p.Program) -> p.Step:
    """A counted loop is captured whole or not at all, since its counter is frozen into a graph."""
    match step:
        case p.While():
            condition, body = _marked(step.condition, program), _marked(step.body, program)
            return structs.replace(step, condition=condition, body=body)
        case p.Branch():
            return structs.replace(step, branches=tuple(_marked(x, program) for x in step.branches))
    return step


def _launches(step: p.Step, program: p.Program) -> float:
    """How many launches a graph would hold for the step. It is infinite if none can hold it."""
    match step:
        case p.Launch() | p.Matmul() | p.Convolution() | p.LibraryCall():
            return 1
        case p.Copy() if not any(_is_on_host(x, program) for x in (step.source, step.destination)):
            return 1
        case p.Repeat():
            each = sum(_launches(x, program) for x in step.body)
            return each if math.isinf(each) else each * step.count
    return math.inf


def _is_on_host(address: p.Address, program: p.Program) -> bool:
    hosted = {"argument": program.host_arguments, "result": program.host_results}
    return address.space == "host_arena" or address.index in hosted.get(address.space, ())
