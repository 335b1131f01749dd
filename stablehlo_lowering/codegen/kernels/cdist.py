"""Pairwise distances and their gradient.

Both are a matrix product with something else in place of multiplication and addition, and so share
one kernel: a tile of results stays on chip while the contracted axis streams past it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from stablehlo_lowering.codegen.builder import Buffer, KernelBuilder, Tile
from stablehlo_lowering.codegen.builder.tile import Reduction
from stablehlo_lowering.codegen.kernels.registry import kernel
from stablehlo_lowering.codegen.kernels.spans import Span, for_each_tile
from stablehlo_lowering.ir.sizes import bucket

_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_STEPS = 8  # Positions of the contracted axis in one load.


def _sign(x: Tile) -> Tile:
    return (x * _HUGE * _HUGE).minimum(1).maximum(-1)  # A subnormal number needs both factors.


def _power(k: KernelBuilder, x: Tile, exponent: float) -> Tile:
    if exponent in (1, 2, 3, 4):
        return math.prod([x] * (int(exponent) - 1), start=x)
    return (x.log() * k.argument(min(exponent, _HUGE), "f32")).exp()


def _slope(k: KernelBuilder, p: float, g: Tile, d: Tile, b: Tile, a: Tile) -> Tile:
    ratio = (a - b) / d
    if p >= 2:
        return g * ratio * _power(k, abs(ratio), p - 2)
    return g * _sign(ratio) * _power(k, abs(ratio).maximum(_TINY), p - 1)


# In each, a and b are coordinates of the first and second point, d their distance, g its cotangent.
_TERMS: dict[str, Callable[..., Tile]] = {
    "differs": lambda k, p, a, b: abs(a - b).ceil().minimum(1),
    "gap": lambda k, p, a, b: abs(a - b),
    "square": lambda k, p, a, b: _power(k, a - b, 2),
    "scaled_power": lambda k, p, a, b, scale: _power(k, abs(a - b) / scale, p),
    "sign": lambda k, p, g, b, a: g * _sign(a - b),
    "sign_of_largest": lambda k, p, g, d, b, a: abs(a - b).eq(d).select(g * _sign(a - b), 0),
    "difference": lambda k, p, weight, b, a: weight * (a - b),
    "slope": _slope,
}


@kernel("cdist", "cdist_backward")
@dataclass(frozen=True)
class _Contraction:
    """Writes a result of `shape`, [B, parts, I, J]: one part for each `share` of the `depth`.

    The term takes the operands that vary `down` the result, then those that vary `across` it, or
    these first if `is_flipped`, and then those of the result's own shape.
    """

    term: str
    p: float
    is_flipped: bool
    combine: Reduction
    down: int
    across: int
    shape: tuple[int, int, int, int]
    depth: int
    share: int
    tile_size: int

    def __call__(self, k: KernelBuilder, *buffers: Buffer) -> None:
        *operands, result = buffers
        axes = [0] * self.down + [1] * self.across
        streamed, resident = operands[: len(axes)], operands[len(axes) :]
        _, parts, *sizes = self.shape
        capacity = min(self.tile_size, k.target.buffer_bytes // 48)
        lanes = bucket(sizes[1], 32, capacity // 16)
        tile = (bucket(sizes[0], 8, capacity // lanes), lanes)
        height, width = lengths = [k.size(n) for n in sizes]
        depth, share = k.size(self.depth), k.size(self.share)

        def run(b: Span, part: Span, *spans: Span) -> None:
            corner, extent = spans[0].start * width + spans[1].start, [s.length for s in spans]
            offset = b.start * height * width + corner
            fixed = [x.load(offset, tile, (width, 1), extent) for x in resident]
            first = part.start * share
            stop = (first + share).minimum(depth)

            def advance(c: Tile, total: Tile) -> Sequence[Tile]:
                count = (stop - c).minimum(_STEPS)
                loaded = [
                    x.load(
                        (b.start * depth + c) * lengths[axis] + spans[axis].start,
                        (_STEPS, tile[axis]),
                        (lengths[axis], 1),
                        (count, extent[axis]),
                    )
                    for x, axis in zip(streamed, axes, strict=True)
                ]

                def step(i: Tile, total: Tile) -> list[Tile]:
                    rows = [x[i].broadcast(tile, [a]) for x, a in zip(loaded, axes, strict=True)]
                    if self.is_flipped:
                        rows = rows[self.down :] + rows[: self.down]
                    term = _TERMS[self.term](k, self.p, *rows, *fixed)
                    return [total.binary(self.combine, term)]

                return k.loop(0, count, step, [total])

            # 0 starts a maximum as well, since its terms are never negative.
            (total,) = k.loop(first, stop, advance, [k.constant(0, "f32").splat(tile)], _STEPS)
            plane = b.start * k.size(parts) + part.start
            result.store(total, plane * height * width + corner, (width, 1), extent)

        for_each_tile(k, self.shape, (1, 1, *tile), run)
