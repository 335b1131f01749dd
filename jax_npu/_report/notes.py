"""What an estimate says in words: the host's part in it, and what it had to assume."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from stablehlo_lowering.program.cost import Row
from stablehlo_lowering.program.timeline import Run, Timed

_LAUNCHING = "launching steps, while the device is idle"
_LEAST_IDLE_SECONDS = 1e-12  # Less is a rounding error.
_BOUNDING_SHARE = 0.1
_LAYER_NUMBER = re.compile(r"(?<=[\w/])(?<!\d)\d+(?=\)*/)")


def host_rows(run: Run) -> list[Row]:
    """The time for which the device waits for the host."""
    waits: dict[tuple[str, bool], float] = defaultdict(float)
    for x in run.charges:
        if x.cost.wait_seconds:
            waits[x.cost.label, x.is_counted_once] += x.cost.wait_seconds * x.times
    rows = [
        Row(label, "host", seconds, bound="waiting", is_counted_once=is_counted_once)
        for (label, is_counted_once), seconds in waits.items()
    ]
    if (idle := run.pace.idle_in_each_repeat) > _LEAST_IDLE_SECONDS:
        rows.append(Row(_LAUNCHING, "host", idle, bound="launching"))
    return rows


def host_verdict(run: Run) -> str:
    """Says why the host bounds the step, if it does."""
    idle = run.seconds - run.device_seconds
    if idle <= _BOUNDING_SHARE * run.seconds:
        return ""
    verdict = f"The host bounds this step: the device is idle for {idle / run.seconds:.0%} of it."
    if waits := sum(x.times for x in run.charges if x.cost.wait_seconds):
        often = "once" if waits == 1 else f"{waits:,} times"
        return (
            f"{verdict} The host waits for the device {often}, and cannot launch ahead past a wait."
            " A scan, a fori_loop with constant bounds and jnp.where need none."
        )
    launches = sum(x.times for x in run.charges if x.cost.seconds and not x.is_replayed)
    return f"{verdict} {launches:,} launches are in no graph. Fewer and larger ones would help."


def assumptions_of(run: Run, loops: Sequence[Timed], trips: Mapping[Timed, int]) -> Iterator[str]:
    for number, loop in enumerate(loops, 1):
        name = f"While loop {number}, {loop.cost.label},"
        if loop in trips:
            yield f"{name} takes {trips[loop]:,} trip{'s' * (trips[loop] != 1)}, as given."
        else:
            yield f"{name} takes one trip. Give its own as trips={{{number}: ...}}."
    seconds: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for x in run.charges:
        if x.cost.assumption:
            seconds[x.cost.assumption][x.cost.label] += x.seconds
    for assumption, labels in seconds.items():
        others = f" and {len(labels) - 1:,} more" * (len(labels) > 1)
        yield f"{assumption}: {max(labels, key=labels.__getitem__)}{others}."
    if replayed := sum(x.times for x in run.charges if x.is_replayed):
        yield f"Arrays keep their addresses, so that graphs replay {replayed:,} launches."
    if wait := max((x.cost.wait_seconds for x in run.charges), default=0):
        yield f"Each wait for the device takes the host {1e6 * wait:g} us."
    yield "Calls follow each other with no pause, and Python takes no time."


def counted(remarks: Sequence[str]) -> Iterator[str]:
    """Layers repeat each other's remarks, but for the numbers in their scopes."""
    alike: dict[str, list[str]] = defaultdict(list)
    for remark in remarks:
        alike[_LAYER_NUMBER.sub("*", remark)].append(remark)
    for pattern, group in alike.items():
        text = pattern if len(set(group)) > 1 else group[0]
        yield text + f" [{len(group)} times]" * (len(group) > 1)
