"""Finds what a program repeats, so that an unrolled layer is compiled only once.

`islands` cuts the graph where a value lies in memory anyway. Islands that are equal, operation for
operation, are the copies of one *part*, and all the other operations are one more part. Each part
goes through the passes and through fusion alone. `schedule/stitching.py` then puts the tasks of
all the copies together.

An island may hold both the forward and the backward half of a layer, so parts run as coroutines.
One gives a value to others by a `send`, and they take it by a `receive`. A token passes through
these in the program's own order, so no pass makes a `send` wait for a `receive` that depends on it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from typing import NamedTuple

from stablehlo_lowering.ir.graph import (
    TOKEN,
    Graph,
    Op,
    Rules,
    Type,
    Value,
    emit_many,
    locate,
    replay,
    trace,
)
from stablehlo_lowering.ir.location import Location, Remark
from stablehlo_lowering.passes.repeats.copies import Copy, Unsuitable, outline
from stablehlo_lowering.passes.repeats.islands import Islands

# Operations. A smaller island is better left beside its neighbours, with which it may fuse.
_SMALLEST_ISLAND = 12
# Operations that need not be compiled again. Fewer take less time than one kernel does to compile.
LEAST_SAVING = 1000
_LEAST_SHARE = 1 / 3  # A cut may cost the odd launch, so it must shorten the compilation markedly.


class Part(NamedTuple):
    """A graph that stands for each of the `copies`, with the source locations of the first.

    A program that is not split is one part, which has no need of any.
    """

    graph: Graph
    copies: Sequence[Copy] = ()

    def locations_in(self, copy: Copy) -> dict[Location, Location]:
        """For each source location of the graph, the one that it has in a copy."""
        return {x.location: y.location for x, y in zip(self.copies[0].ops, copy.ops, strict=True)}

    def for_each_copy(self, remarks: list[Remark]) -> Iterator[Remark]:
        if not (remarks and self.copies):
            yield from remarks
            return
        for locations in map(self.locations_in, self.copies):
            yield from (x._replace(location=locations.get(x.location, x.location)) for x in remarks)


def split_into_parts(graph: Graph) -> list[Part]:
    """The repeated parts, and then the rest of the program. Empty if too little is repeated."""
    if len(graph.ops) < LEAST_SAVING:
        return []
    islands = Islands(graph)
    alike: dict[Hashable, list[Copy]] = defaultdict(list)
    for ops in islands.members.values():
        if len(ops) >= _SMALLEST_ISLAND:
            try:
                form, copy = outline(ops, islands)
            except Unsuitable:
                continue
            alike[form].append(copy)
    repeated = [copies for copies in alike.values() if len(copies) > 1]
    saving = sum(len(copy.ops) for copies in repeated for copy in copies[1:])
    if saving < LEAST_SAVING or saving < _LEAST_SHARE * len(graph.ops):
        return []
    rest = _rest(graph, [copy for copies in repeated for copy in copies], islands)
    return [Part(_graph_of(copies[0], islands), copies) for copies in (*repeated, [rest])]


def _rest(graph: Graph, copies: list[Copy], islands: Islands) -> Copy:
    """All that is in none of the copies. Those of its operations that nothing needs are dropped."""
    taken = {op for copy in copies for op in copy.ops if islands.home.get(op)}
    ops = [op for op in graph.ops if op not in taken]
    sent = (x for copy in copies for x in copy.channels if x.op not in taken)
    received = (x for op in ops for x in op.operands if x.op in taken)
    results = [x for x in graph.results if x.op and x.op not in taken]
    return Copy(ops, graph.parameters, islands.in_order({*sent, *received}), results)


def _graph_of(copy: Copy, islands: Islands) -> Graph:
    channels: dict[Op | None, list[tuple[int, Value]]] = defaultdict(list)
    for number, value in enumerate(copy.channels):
        channels[value.op].append((number, value))
    own = set(copy.ops)

    def run(*arguments: Value) -> Iterable[Value]:
        values = dict(zip(copy.parameters, arguments, strict=True))
        token: Sequence[Value] = ()
        for op in sorted(own.union(filter(None, channels)), key=islands.turn.__getitem__):
            locate(op.location)
            if op in own:
                results = replay(op, [values[x] for x in op.operands])
                values.update(zip(op.results, results, strict=True))
            for number, x in channels.get(op, ()):
                if op in own:
                    token = _exchange("send", number, [values[x], *token], [])
                else:
                    values[x], *token = _exchange("receive", number, token, [x.type])
        return [values[x] for x in copy.results]

    return trace(run, [x.type for x in copy.parameters], Rules())


def _exchange(
    name: str, channel: int, operands: Sequence[Value], types: list[Type]
) -> Sequence[Value]:
    return emit_many(name, operands, [*types, TOKEN], effect=True, channel=channel)
