"""Reads what is done to the scores before the softmax: scaling, a bias and masks."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import ml_dtypes
import numpy as np

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.dtypes import BF16, F16, F32, DType
from stablehlo_lowering.kernels.attention.axes import Labelled, operands_of, source
from stablehlo_lowering.kernels.attention.masks import Mask, MaskReader, as_choice, as_number
from stablehlo_lowering.kernels.attention.regions import Region

FLOATS = (F16, BF16, F32)

# A fill this low hides its keys. It is -1e9 as bfloat16 rounds it.
_HIDING = float(BF16.type(-1e9))
# A scale may shrink such a fill to this, which is about half of float16's lowest number.
_STILL_HIDING = -3e4
# The scores' scale must leave float32 most of its range.
_LARGEST_SCALE = 2.0**64


class UnknownFormError(Exception):
    """A way of fusing cannot compute this attention. The message tells the user why."""


class Fill(NamedTuple):
    """The number that a mask puts in place of a score, or adds to it in the type `added_in`.

    If it `hides`, its keys may be left out of every row that shows some other key.
    """

    value: float
    hides: bool
    added_in: DType | None = None

    @staticmethod
    def of(value: float, array: Labelled, added_in: DType | None = None) -> Fill:
        lowest = float(ml_dtypes.finfo(_float_type(array)).min)
        return Fill(value, value <= max(_HIDING, lowest), added_in)

    def changed_to(self, value: float, dtype: DType) -> Fill:
        with np.errstate(over="ignore"):
            value = float(F32.type(value).astype(dtype))
        return self._replace(value=value, hides=value <= (_STILL_HIDING if self.hides else _HIDING))

    @property
    def keeps_scores(self) -> bool:
        """Whether the weights of a wholly masked row depend on its scores."""
        return self.added_in is not None and self.value != -math.inf

    @property
    def float32_addend(self) -> float:
        """A number that absorbs as much of a score in float32 as this does in its own type."""
        missing_bits = 16 if self.added_in == BF16 else 0
        return max(self.value * 2**missing_bits, float(ml_dtypes.finfo(BF16).min))


@dataclass(frozen=True)
class Logits:
    """`scale * scores + bias_scale * bias` where the mask shows a key, and a fill elsewhere.

    With a `cap`, the first term is `cap * tanh(scale * scores)`. They are `rounded` if the program
    has held the scores in 16 bits, and `rounded_with_bias` if it did so after adding the bias.
    """

    scale: float = 1.0
    bias: Labelled | None = None
    bias_scale: float = 0.0
    mask: Mask = Mask()  # noqa: RUF009
    fills: frozenset[Fill] = frozenset()
    cap: float | None = None
    rounded: bool = False
    rounded_with_bias: bool = False

    @property
    def fills_hide(self) -> bool:
        return all(fill.hides for fill in self.fills)

    @property
    def has_finite_fill(self) -> bool:
        return any(fill.value != -math.inf for fill in self.fills)

    def scaled(self, factor: float) -> Logits:
        total = factor * (self.scale if self.cap is None else self.cap)
        if not 1 / _LARGEST_SCALE < total < _LARGEST_SCALE:
            raise UnknownFormError("its scale is negative, huge or tiny")
        fills = frozenset(fill.changed_to(fill.value * factor, F32) for fill in self.fills)
        rest = replace(self, bias_scale=self.bias_scale * factor, fills=fills)
        return replace(rest, scale=total) if self.cap is None else replace(rest, cap=total)

    def masked(self, mask: Mask, fill: Fill) -> Logits:
        return replace(self, mask=self.mask & mask, fills=self.fills | {fill})

    def held_in(self, dtype: DType) -> Logits:
        if dtype == F32:
            return self
        fills = frozenset(fill.changed_to(fill.value, dtype) for fill in self.fills)
        return replace(self, fills=fills, rounded=True, rounded_with_bias=self.bias is not None)


def read_logits(x: Labelled, region: Region, *, any_scores: bool = False) -> Logits:
    """With `any_scores`, whatever else is done to the scores counts as a part of them."""
    x = source(x)
    logits = Logits() if x.value is region.scores.value else _last_step(x, region, any_scores)
    if logits is None:
        if not any_scores or _has_fill(x, region):
            raise UnknownFormError(f"its scores go through `{x.name}` before the softmax")
        logits = Logits()
    return logits.held_in(_float_type(x, widenings=False))


def _last_step(x: Labelled, region: Region, any_scores: bool) -> Logits | None:
    others = operands_of(x) or []
    inside = [i for i, operand in enumerate(others) if operand.value in region.members]
    if len(inside) != 1 or x.value.dtype not in FLOATS:
        return None
    (place,) = inside
    logits = read_logits(others.pop(place), region, any_scores=any_scores)
    reader = MaskReader(region.query, region.key)
    number = as_number(others[-1]) if others else None
    match x.name, place:
        case "convert", _:
            return logits
        case "multiply", _ if number is not None:
            return logits.scaled(number)
        case "divide", 0 if number:
            return logits.scaled(1 / number)
        case "tanh", _ if not any_scores and len(region.outputs) == 1:
            is_plain = logits == Logits(logits.scale, rounded=logits.rounded)
            return replace(logits, cap=1.0) if is_plain else None
        case "select", 1 | 2 if number is not None:
            mask = reader.read(others[0], negated=place == 2)
            return logits.masked(mask, Fill.of(number, others[-1]))
        case ("add", _) | ("subtract", 0):
            return _biased(logits, others[0], 1 if x.name == "add" else -1, reader)
    return None


def _biased(logits: Logits, bias: Labelled, sign: int, reader: MaskReader) -> Logits:
    choice, dtype = as_choice(bias), bias.value.dtype
    if choice is not None and choice.flag is not None:
        off, on = (sign * float(value) for value in choice.values)
        fill, mask = Fill.of(off + on, bias, dtype), reader.read(choice.flag, negated=off == 0)
        # float16's lowest number is too small to stand for a mask in a row that has no other keys.
        is_enough = fill.value <= _HIDING or mask.leaves_no_row_empty(reader.query, reader.key)
        if 0 in (off, on) and fill.hides and is_enough:
            # Fills add up, so after an earlier mask there are several.
            sums = {fill.changed_to(fill.value + x.value, dtype) for x in logits.fills}
            return replace(logits, fills=logits.fills | sums).masked(mask, fill)
    if logits.bias is not None:
        raise UnknownFormError("it has two biases")
    return replace(logits, bias=source(bias, widenings=True), bias_scale=sign)


def _has_fill(x: Labelled, region: Region) -> bool:
    """Whether a mask is among the steps to `x`. It may hide all that a later one shows."""
    steps = [x]
    for step in steps:
        for operand in region.operands[step.op] if step.value is not region.scores.value else ():
            if operand.value in region.members:
                steps += [] if operand in steps else [operand]
            elif (choice := as_choice(operand)) and float(choice.values.min()) <= _STILL_HIDING:
                return True
    return False


def _float_type(x: Labelled, *, widenings: bool = True) -> DType:
    dtype = source(x, widenings=widenings).value.dtype
    return dtype if dtypes.is_float(dtype) else F32
