"""Pairwise distances and their gradient.

Both are a matrix product with something else in place of multiplication and addition, and so share
one kernel: a tile of results stays on chip while the contracted axis streams past it.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Type, Value
from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.target import Target, current_target
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile
from stablehlo_lowering.tiles.spans import Span, for_each_tile
from stablehlo_lowering.tiles.tile import Reduction

_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_TILE_SIZE = 4096  # Results in a tile, of which a term keeps a few alive.
_STEPS = 8  # Positions of the contracted axis in one load.
_LEAST_SHARE = 256  # Positions of the contracted axis that are worth another core.


def forward(op: Op) -> Value:
    """[B, P, M] and [B, R, M] to [B, P, R]."""
    target = current_target()
    p = op["mhlo.backend_config"]["p"]
    x1, x2 = map(ops.swap_last_axes, op.operands)
    over_coordinates = partial(_contract, target, "cdist", p, down=[x1], across=[x2])
    if p in (0, 1):
        return over_coordinates("gap" if p else "differs")
    if p == 2:
        return ops.apply("sqrt", over_coordinates("square"))
    largest = over_coordinates("gap", combine="maximum")
    if p == math.inf:
        return largest
    # Relative to the largest difference, no power overflows.
    scale = largest.maximum(_TINY).minimum(_HUGE)
    total = over_coordinates("scaled_power", resident=[scale])
    return scale * ops.apply("exponential", ops.apply("log", total) / p)


def backward(op: Op) -> Value:
    """The gradient in the first points, from both, the distances and their cotangent."""
    target = current_target()
    p = op["mhlo.backend_config"]["p"]
    x1, x2, distances, cotangent = op.operands

    def over_x2(term: str, *per_pair: Value) -> Value:
        down = [ops.swap_last_axes(x) for x in per_pair]
        return _contract(target, "cdist_backward", p, term, down, [x2], [x1])

    if p == 1:
        return over_x2("sign", cotangent)
    if p == math.inf:
        return over_x2("sign_of_largest", cotangent, distances)
    divisor = ops.select(distances.eq(0), 1, distances)  # All the differences are 0 there.
    if p == 2:
        return over_x2("difference", cotangent / divisor)
    return over_x2("slope", cotangent, divisor)


def _contract(
    target: Target,
    kind: str,
    p: float,
    term: str,
    down: Sequence[Value],
    across: Sequence[Value],
    resident: Sequence[Value] = (),
    combine: Reduction = "add",
) -> Value:
    """Element [b, i, j] of the result combines, over c, the `term` of

    `*down[b, c, i], *across[b, c, j], *resident[b, i, j]`.
    """
    (batch, depth, height), width = down[0].shape, across[0].shape[2]
    is_flipped = width < min(height, 64)  # Vector instructions want the last axis long.
    if is_flipped:
        down, across, height, width = across, down, width, height
        resident = [ops.swap_last_axes(x) for x in resident]

    tiles = batch * ceil_divide(height * width, _TILE_SIZE)
    share = target.share_of(depth, tiles, _LEAST_SHARE)
    shape = (batch, ceil_divide(depth, share), height, width)
    (parts,) = ops.call_kernel(
        _Contraction(
            kind,
            term=term,
            p=p,
            is_flipped=is_flipped,
            combine=combine,
            down=len(down),
            across=len(across),
            shape=shape,
            depth=depth,
            share=share,
        ),
        [*down, *across, *resident],
        [Type(shape, dtypes.F32)],
    )
    whole = (batch, height, width)
    total = ops.reshape(parts, whole) if shape[1] == 1 else ops.reduce(parts, combine, [1])
    return ops.swap_last_axes(total) if is_flipped else total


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


@dataclass(frozen=True)
class _Contraction:
    """Writes a result of `shape`, [B, parts, I, J]: one part for each `share` of the `depth`.

    The term takes the operands that vary `down` the result, then those that vary `across` it, or
    these first if `is_flipped`, and then those of the result's own shape.
    """

    name: str
    term: str
    p: float
    is_flipped: bool
    combine: Reduction
    down: int
    across: int
    shape: tuple[int, int, int, int]
    depth: int
    share: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        *operands, result = buffers
        axes = [0] * self.down + [1] * self.across
        streamed, resident = operands[: len(axes)], operands[len(axes) :]
        _, parts, *sizes = self.shape
        capacity = min(_TILE_SIZE, k.target.buffer_bytes // 48)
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
