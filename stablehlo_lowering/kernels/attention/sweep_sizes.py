"""Chooses a sweep's tile, and tells the cost model how many steps it takes."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.ir.sizes import ceil_divide, floor_power, round_up
from stablehlo_lowering.kernels.attention.sweep import SHORTEST_STEP
from stablehlo_lowering.target.chips import CubeCore

_SCORES = 64 * 256  # In a tile. Its halves leave the vector cores room for six of their size.
_ONLINE_SUMS = 64 * 128  # What the vector cores hold.
_FACTOR_SHARE = 7 / 8  # Of the cube's buffer for factors. The vendor compiler needs the rest.
_MOST_ROWS, _FEWEST_ROWS, _LONGEST_STEP = 128, 32, 256


def choose_tile(
    kept: int,
    swept: int,
    product_bytes: Sequence[int],
    matrices: Sequence[tuple[int, int]],
    cube: CubeCore,
    *,
    is_online: bool,
) -> tuple[int, int]:
    """Its rows and its longest step, given a factor's row for each product, in bytes, and each
    matrix's width and element size. Rows share the swept tiles, and long steps the work on rows.
    """
    widths = sum(width for width, _ in matrices)
    most = _MOST_ROWS if matrices and not is_online else _MOST_ROWS // 2
    sums = _ONLINE_SUMS if is_online else cube.sum_bytes // 4 - _SCORES  # Beside a tile, in f32.
    room = sums // max(widths, 1)
    rows = floor_power(min(most, max(room, _FEWEST_ROWS), kept, swept))

    free = int(cube.factor_bytes * _FACTOR_SHARE) - rows * sum(product_bytes)
    streamed = sum(product_bytes) + sum((width + rows) * size for width, size in matrices)
    longest = min(_SCORES // rows, _LONGEST_STEP, free // streamed)
    steps = max(ceil_divide(swept, max(longest // SHORTEST_STEP, 1) * SHORTEST_STEP), 2)
    return rows, round_up(ceil_divide(swept, steps), SHORTEST_STEP)


def likely_steps(kept: int, swept: int, tile: tuple[int, int], reach: tuple[float, float]) -> float:
    """The average task's steps. Only a band's `reach` hides tiles before the launch."""
    (rows, step), counts = tile, []
    for row in range(0, kept, rows):
        first, stop = max(row + reach[0], 0), min(row + rows + reach[1], swept)
        counts.append(max(ceil_divide(int(max(stop, 0)), step) - int(min(first, stop) // step), 1))
    return sum(counts) / len(counts)
