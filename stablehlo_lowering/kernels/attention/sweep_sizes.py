"""Chooses a sweep's tile, and tells the cost model what the sweep will do."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stablehlo_lowering.cost.lanes import elementwise_cost
from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.cube_effort import CubeEffort
from stablehlo_lowering.ir.graph import Graph, Type, Value
from stablehlo_lowering.ir.sizes import ceil_divide, floor_power, round_up
from stablehlo_lowering.kernels.attention.sweep import SHORTEST_STEP, Sweep, SweptProduct

_SCORES = 64 * 256  # In a tile. Its halves leave the vector cores room for six of their size.
_SUMS = 128 * 128  # What the cube's accumulator holds beside such a tile.
_ONLINE_SUMS = 64 * 128  # What the vector cores hold.
_FACTOR_BYTES = 448 << 10  # Of the cube's operand buffer.
_MOST_ROWS, _FEWEST_ROWS, _LONGEST_STEP = 128, 32, 256

_CYCLES_IN_AN_OPERATION = 2
# A call takes 32 cycles to start, in which the 64 lanes of both vector cores stand idle.
_START_CYCLES = 32 * 64 * 2
_ROW_CALLS = 4  # That go with each reduction, on one number for each row.
_ROW_REDUCTION_LANES = 7 * 64 // 2


def choose_tile(
    kept: int,
    swept: int,
    product_bytes: Sequence[int],
    matrices: Sequence[tuple[int, int]],
    *,
    is_online: bool,
) -> tuple[int, int]:
    """Its rows and its longest step, given a factor's row for each product, in bytes, and each
    matrix's width and element size. Rows share the swept tiles, and long steps the work on rows.
    """
    widths = sum(width for width, _ in matrices)
    most = _MOST_ROWS if matrices and not is_online else _MOST_ROWS // 2
    room = (_ONLINE_SUMS if is_online else _SUMS) // max(widths, 1)
    rows = floor_power(min(most, max(room, _FEWEST_ROWS), kept, swept))

    resident = rows * sum(product_bytes)
    streamed = sum(product_bytes) + sum((width + rows) * size for width, size in matrices)
    longest = min(_SCORES // rows, _LONGEST_STEP, (_FACTOR_BYTES - resident) // streamed)
    steps = max(ceil_divide(swept, max(longest // SHORTEST_STEP, 1) * SHORTEST_STEP), 2)
    return rows, round_up(ceil_divide(swept, steps), SHORTEST_STEP)


def effort_of(
    sweep: Sweep, operands: Sequence[Value], types: Sequence[Type], reach: tuple[float, float]
) -> CubeEffort:
    """Only a band's `reach` counts as hiding tiles, as other masks are not known until launch."""
    rows, step, outer = sweep.rows, sweep.longest_step, math.prod(sweep.outer)
    steps = 0
    for row in range(0, sweep.kept, rows):
        first, stop = max(row + reach[0], 0), min(row + rows + reach[1], sweep.swept)
        steps += max(ceil_divide(int(max(stop, 0)), step) - int(min(first, stop) // step), 1)

    sizes = iter(x.dtype.itemsize for x in operands[1:])
    factors, planes = [], 0  # The width and the element size of each swept factor.
    for x in sweep.inputs:
        size = next(sizes)
        if isinstance(x, SweptProduct):
            factors.append((x.swept.width, next(sizes)))
        elif x.kept and x.swept:
            planes += rows * step * size
    factors += ((x.width, size) for x, size in zip(sweep.matrices, sizes, strict=True))

    count = len(sweep.reductions)
    products = len(sweep.products)
    tiles = [rows * x.shape[-1] * x.dtype.itemsize for x in types[count:]]
    terms = sum(tiles[products : products + len(sweep.matrices)])
    return CubeEffort(
        tasks=outer * sweep.tiles,
        steps=outer * steps,
        read=sum(x.bytes for x in dict.fromkeys(operands)),
        written=sum(x.bytes for x in types[:count]),
        bursts=outer * steps * rows * bool(planes),
        products=sum(tiles) - terms,
        factors=terms,
        multiply_adds=sum(rows * step * width * (size // 2) ** 2 for width, size in factors),
        lane_operations=_lane_operations(sweep),
        reloaded=sum(step * width * size for width, size in factors),
        overlapped_loads=len(factors) + len(sweep.matrices),
    )


def _lane_operations(sweep: Sweep) -> int:
    """In one step, with the cycles that start each call counted as so many more."""
    calls, cycles = _cost(sweep.unmasked_terms)
    row_reductions = len(sweep.reductions) - len(sweep.matrices)
    calls += len(sweep.reductions) + row_reductions * _ROW_CALLS
    cycles += len(sweep.reductions) * _CYCLES_IN_AN_OPERATION
    lanes = sweep.rows * sweep.longest_step * cycles + calls * _START_CYCLES
    sums = sum(3 * x.width for x in sweep.matrices if sweep.is_online)
    by_rows = sweep.rows * (sums + row_reductions * _ROW_REDUCTION_LANES)
    return lanes // _CYCLES_IN_AN_OPERATION + by_rows


def _cost(terms: Graph) -> tuple[int, int]:
    """Vector calls, and their cycles for every 64 lanes."""
    calls = cycles = 0
    for op in terms.ops:
        if op.operands:
            last = op.operands[-1]
            known = ops.splat_value(last)
            cost = elementwise_cost(op.name, last.dtype, op.result.dtype, known, True)
            calls, cycles = calls + cost.calls, cycles + cost.cycles
    return calls, cycles
