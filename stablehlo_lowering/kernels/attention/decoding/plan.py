"""Decides how the decoding kernel takes an attention: its tasks, their rows and their tiles.

A cache of [positions, heads, width] is read as one matrix, with a row for each position and head,
because one head's rows are too short for the memory. Every query then meets the keys of all heads,
and the kernel hides the others. The cube has the time for that. But a weight of 0 does not hide a
NaN or an infinity, so a second launch takes each head whose result is not finite on its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from stablehlo_lowering.ir.addressing.domain import row_major_strides
from stablehlo_lowering.ir.sizes import ceil_divide, floor_power, round_up
from stablehlo_lowering.kernels.attention.axes import OTHER, Label, Labels, size_of
from stablehlo_lowering.kernels.attention.decoding.caches import Cache, refined
from stablehlo_lowering.kernels.attention.logits import Fill
from stablehlo_lowering.kernels.attention.regions import Region, UnknownFormError
from stablehlo_lowering.kernels.attention.softmax import Attention, Role
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import CUBE_SIDE

_WIDEST_HEAD, _FEWEST_POSITIONS = 256, 128
_MOST_ROWS, _MOST_MIXED_ROWS = 128, 64  # Queries in a task; and if it has several heads of keys.
_MOST_SCORES, _MOST_SUMS = 16384, 8192  # What the vector cores hold at a time.
# A tile's share of the cube's buffer for factors, which holds two of keys and two of values.
_TILE_SHARE = 3 / 16
# With more, a product takes both halves of the cube's input buffer, and races with the next one.
_MOST_KEYS = 512
_KEY_UNIT = 32  # Of a tile. Otherwise the vendor compiler misaligns the second of two masks.
_STEPS_TO_JOIN = 3  # Joining the parts of sequences takes as long as so many tiles.


@dataclass(frozen=True)
class DecodingPlan:
    """A task takes a part of one of the `batch`. Its queries run along `heads` and `group`."""

    attention: Attention
    caches: tuple[Cache, Cache]
    query: Label
    key: Label
    batch: Labels
    group: Labels
    tile_bytes: int  # The most that a tile of keys or of values may take.
    heads: Labels = ()  # Those that alternate in the cache.
    parts: int = 1

    @property
    def rows(self) -> Labels:
        return self.heads + self.group

    @property
    def padded_rows(self) -> int:
        return round_up(size_of(self.rows), CUBE_SIDE)

    @property
    def widths(self) -> tuple[int, int]:
        return self.attention.width, self.attention.outputs[0].width

    @property
    def pitches(self) -> tuple[int, ...]:
        return tuple(x.strides[self.key] // size_of(self.heads) for x in self.caches)

    @property
    def most_rows(self) -> int:
        return min(_MOST_ROWS, _MOST_SUMS // self.widths[1] // CUBE_SIDE * CUBE_SIDE)

    @property
    def positions(self) -> int:
        """How many positions a tile has, or 0 if no tile will do."""
        dtype = self.attention.dtype
        is_widened = any(x.array.dtype != dtype for x in self.caches)  # By the vector cores.
        row_bytes = max(self.widths) * dtype.itemsize * (2 if is_widened else 1)
        keys = min(_MOST_SCORES // self.padded_rows, self.tile_bytes // row_bytes, _MOST_KEYS)
        heads = size_of(self.heads)
        positions = floor_power(max(min(self.key.size, keys // heads), 1))
        return 0 if positions * heads % _KEY_UNIT or heads > keys else positions

    @property
    def tiles(self) -> int:
        return ceil_divide(self.key.size, self.positions)

    @property
    def fill(self) -> Fill | None:
        """What a wholly masked row holds, if there can be one."""
        logits = self.attention.logits
        is_possible = not logits.mask.leaves_no_row_empty(self.query, self.key)
        return next(iter(logits.fills)) if is_possible else None

    @property
    def unmixed(self) -> DecodingPlan:
        """The plan with a task for each head. Its rows come in the same order."""
        return replace(self, batch=self.batch + self.heads, heads=(), parts=1)

    def masked(self, labels: Labels) -> Labels:
        """The labels among these along which the mask varies."""
        varying = refined(self.attention.logits.mask.labels(self.query, self.key), labels)
        return tuple(x for x in labels if x in varying)


def plan_decoding(region: Region, attention: Attention, target: Target) -> DecodingPlan:
    """Raises `UnknownFormError` if the kernel cannot take this attention, or should not."""
    logits, output = attention.logits, attention.outputs[0]
    if len(region.ends) != 1 or output.role is not Role.OUTPUT or output.value is None:
        raise UnknownFormError("it has few queries, and more is wanted than its output")
    if region.key.size < _FEWEST_POSITIONS:
        raise UnknownFormError("it is too small to gain from fusing")
    if logits.bias is not None:
        raise UnknownFormError("it has few queries, and a bias")
    if len(logits.fills) > 1 or not logits.fills_hide:
        raise UnknownFormError("its masks fill in different numbers, or one above -1e9")
    wants_maximum = any(x.role is Role.ROW_MAX for x in attention.outputs)
    if wants_maximum and any(fill.keeps_scores for fill in logits.fills):  # We add another number.
        raise UnknownFormError("it has few queries, adds its mask, and keeps its maximum")
    if any(x % CUBE_SIDE or x > _WIDEST_HEAD for x in (attention.width, output.width)):
        raise UnknownFormError(f"its heads are wider than {_WIDEST_HEAD}, or no multiple of 16")
    caches = Cache.of(attention.key), Cache.of(output.value)
    if not region.has_own_queries and any(x.array.made_by("multiply") for x in caches):
        raise UnknownFormError("its cache is scaled as it is read")  # Vector code fuses with that.

    batch, group = _batch_and_group(region, attention, caches)
    tile_bytes = int(target.chip.cube.factor_bytes * _TILE_SHARE)
    plan = DecodingPlan(attention, caches, region.query, region.key, batch, group, tile_bytes)
    plan = _with_heads_mixed(_with_fewer_rows(plan))
    return replace(plan, parts=_parts(plan, target.cube_cores))


def _batch_and_group(
    region: Region, attention: Attention, caches: Sequence[Cache]
) -> tuple[Labels, Labels]:
    """The axes of the queries that the cache has too, and the others, in the queries' order."""
    widths = Label(OTHER, attention.width), Label(OTHER, attention.outputs[0].width)
    stored = [x for x in caches[0].strides if x not in (widths[0], region.key)]
    ordered = dict.fromkeys(attention.query.labels + region.scores.labels)
    whole = [x for x in ordered if x.axis not in (OTHER, region.key.axis)]
    labels = refined(whole, stored)
    is_plain = size_of(labels) == size_of(whole) and set(stored) <= set(labels)
    for cache, width in zip(caches, widths, strict=True):
        is_plain &= set(cache.strides) == {*stored, region.key, width} and cache.strides[width] == 1
    if not is_plain:
        raise UnknownFormError("it has few queries, and its keys and values do not lie in rows")
    return tuple(x for x in labels if x in stored), tuple(x for x in labels if x not in stored)


def _with_fewer_rows(plan: DecodingPlan) -> DecodingPlan:
    """Several tasks read the same keys, if one cannot hold all their queries."""
    while size_of(plan.group) > plan.most_rows:
        if len(plan.group) == 1:
            raise UnknownFormError(
                "it has too few queries for one kernel, and too many for another"
            )
        least = min(plan.group, key=lambda x: x.size)
        group = tuple(x for x in plan.group if x != least)
        plan = replace(plan, batch=(*plan.batch, least), group=group)
    return plan


def _with_heads_mixed(plan: DecodingPlan) -> DecodingPlan:
    strides = plan.caches[0].strides
    heads = tuple(x for x in strides if x in plan.batch and strides[x] < strides[plan.key])
    sizes = [x.size for x in (plan.key, *heads)]
    is_dense = all(
        [cache.strides[x] for x in (plan.key, *heads)] == [*row_major_strides([*sizes, width])][:-1]
        for cache, width in zip(plan.caches, plan.widths, strict=True)
    )
    mixed = replace(plan, batch=tuple(x for x in plan.batch if x not in heads), heads=heads)
    fits = size_of(mixed.rows) <= min(plan.most_rows, _MOST_MIXED_ROWS) and mixed.positions
    return mixed if is_dense and fits and not plan.masked(mixed.rows) else plan


def _parts(plan: DecodingPlan, cores: int) -> int:
    """How many to cut a sequence into, to give every core work and to even out lengths."""
    sequences = size_of(plan.batch)

    def steps(parts: int) -> int:
        rounds = ceil_divide(sequences * parts, cores)
        return rounds * (ceil_divide(plan.tiles, parts) + 1) + _STEPS_TO_JOIN * (parts > 1)

    most = min(max(plan.tiles // 2, 1), cores)
    fewest = min(ceil_divide(2 * cores, sequences), most) if plan.masked(plan.batch) else 1
    return min(range(fewest, most + 1), key=steps)
