"""The forecast for a packed tile."""

from __future__ import annotations

import math

from stablehlo_lowering.cost.arithmetic import COPY, ONE_CALL, SHUFFLE
from stablehlo_lowering.cost.lanes import CAST, LaneCost
from stablehlo_lowering.cost.machine import Timing
from stablehlo_lowering.ir.addressing.domain import kept
from stablehlo_lowering.ir.addressing.packed import Move, Window
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.kernel import Array
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.kernels.fused.arithmetic import rounded_cost
from stablehlo_lowering.kernels.fused.body import Store
from stablehlo_lowering.kernels.fused.forecast import Pipes, Tally
from stablehlo_lowering.kernels.fused.packing import Packing, array_of
from stablehlo_lowering.target import Target

_DECODE_AXIS = LaneCost(calls=9, cycles=13, scalar_operations=0)  # In working out a pattern.


def packed_timing(plan: Packing, target: Target) -> Timing:
    body, tile = plan.body, plan.tile
    tasks = math.prod(ceil_divide(x.size, tile.get(x, 1)) for x in kept(body.domain))
    tally, ahead, each = Tally(target), Pipes(), Pipes()

    def rearrange(pipes: Pipes, move: Move) -> None:
        if move.copies != 1:
            tally.compute(pipes, COPY if move.copies else SHUFFLE, move.target.lanes)

    for _, layout in {move.pattern for _, move in plan.shuffles()}:
        for _ in layout.axes:
            tally.compute(ahead, _DECODE_AXIS, layout.lanes)
    for x in body.expressions:
        pipes = ahead if plan.is_invariant(x) else each
        if x.reduces:
            tally.compute(pipes, ONE_CALL, plan.layout(frozenset(tile)).lanes)
        elif x.kind == "iota" or (x.kind != "load" and x.op.role is Role.ELEMENTWISE):
            cost, span = rounded_cost(x), plan.spans[x]
            tally.compute(pipes, cost, plan.layout(span).lanes if span else 1)
    for (x, _), move in plan.broadcasts.items():
        rearrange(ahead if plan.is_invariant(x) else each, move)

    moved: set[tuple[Value, Window, bool]] = set()
    for access, window in plan.windows.items():
        array, is_store = array_of(access), isinstance(access, Store)
        is_invariant = plan.is_invariant(access)
        pipes = ahead if is_invariant else each
        rearrange(pipes, plan.moves[access])
        if (array, window, is_store) in moved:
            continue
        moved.add((array, window, is_store))
        if array.dtype.itemsize < 4:
            tally.compute(pipes, CAST, window.lanes)
        bursts = math.prod(tile[x] for x in window.rows)
        size = bursts * window.length * array.dtype.itemsize * _filled(plan, window)
        tally.dma(pipes, size, 1, bursts, is_store=is_store)
        count = min(tasks, target.vector_cores) if is_invariant else tasks
        tally.traffic.add(
            Array(array, array.bytes), count * size, count * bursts, is_store=is_store
        )

    tally.overlap(ahead, 1, 1)
    tally.overlap(each, ceil_divide(tasks, target.vector_cores), 1)
    return tally.timing()


def _filled(plan: Packing, window: Window) -> float:
    """The share of the window that an average tile moves, as the last one may be ragged."""
    lengths = ((x.size, n) for x, n in plan.tile.items() if x in window.corner.terms)
    return math.prod(size / (ceil_divide(size, n) * n) for size, n in lengths)
