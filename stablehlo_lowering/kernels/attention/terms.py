"""Reads the arithmetic on a region's scores as *terms*: what a kernel computes for each score.

A term is a scalar `Value` of the graph that is being traced, made from *leaves*. Floats are f32
throughout, as in the vendor's operator, except where a later pass must see the very same logit.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.dtypes import BOOL, F32, I32, DType
from stablehlo_lowering.ir.graph import Type, Value, emit, full
from stablehlo_lowering.kernels.attention.approximations import bears_absolute_error
from stablehlo_lowering.kernels.attention.axes import (
    DOT,
    OTHER,
    Label,
    Labelled,
    operands_of,
    source,
)
from stablehlo_lowering.kernels.attention.logits import FLOATS, UnknownFormError
from stablehlo_lowering.kernels.attention.masks import Mask, MaskReader, as_choice, as_number
from stablehlo_lowering.kernels.attention.regions import Region

# The operations that never need the scalar unit, which a kernel with channels cannot use on tiles.
_ON_NUMBERS = {
    "add",
    "subtract",
    "multiply",
    "negate",
    "abs",
    "sign",
    "maximum",
    "minimum",
    "clamp",
}
_ON_NUMBERS |= {"compare", "select", "convert", "and", "or", "xor", "not"}
_ON_FLOATS = {"divide", "power", "sqrt", "rsqrt", "floor", "ceil", "is_finite", "tanh", "erf"}
_ON_FLOATS |= {"exponential", "exponential_minus_one", "log", "log_plus_one", "logistic"}
_ON_FLOATS |= {"exp2", "log2", "round_nearest_even", "round_nearest_afz"}
_MOST_INLINED = 24  # Operations of a mask or a bias. A longer one is computed once, and stored.


class Array(NamedTuple):
    """A leaf that is read from memory: it varies along the queries, the keys, or both."""

    array: Labelled
    is_inverted: bool = False


class Position(NamedTuple):
    label: Label
    dtype: DType


class ProductLeaf(NamedTuple):
    """A leaf that the cube computes, from a matrix along the queries and one along the keys."""

    queries: Labelled
    keys: Labelled

    @property
    def dtype(self) -> DType:
        """In which the cube multiplies."""
        return self.keys.value.dtype if self.keys.value.dtype == self.queries.value.dtype else F32


Leaf = Array | Position | ProductLeaf


class Scaled(NamedTuple):
    """`scale * value`. Constant factors wait here, so that several cost one multiplication."""

    value: Value
    scale: float = 1.0

    def emit(self) -> Value:
        return self.value if self.scale == 1 else self.value * self.scale


def number_of(term: Value) -> float | None:
    return None if (known := ops.splat_value(term)) is None else float(known)


def matrix(x: Labelled, region: Region) -> Labelled:
    """A factor of a product, as it lies in memory."""
    x = source(x, widenings=True)
    outer = {label for label in x.labels if label.axis != OTHER}
    if len(x.labels) != len(outer) + 1 or not outer <= set(region.scores.labels):
        raise UnknownFormError("its heads are not vectors")
    if (region.query in outer) == (region.key in outer) or x.value.dtype not in FLOATS:
        raise UnknownFormError("it multiplies other than floats along the queries or the keys")
    return x


class TermReader:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._masks = MaskReader(region.query, region.key)
        self._read: dict[Labelled, Scaled] = {}
        self._values: dict[Leaf, Value] = {}
        self.labels = region.scores.labels
        self.leaves: dict[Value, Leaf] = {}
        self.masks: dict[Value, Mask] = {}  # The parts of masks, each as a term.
        self.gates: dict[Value, Mask] = {}  # Whole masks that the scores have no part in.
        self._is_narrow = all(
            matrix(x, region).value.dtype != F32 for x in region.operands[region.scores.op]
        )

    def spans_scores(self, x: Labelled) -> bool:
        return {self._region.query, self._region.key} <= set(x.labels)

    def read(self, x: Labelled) -> Scaled:
        x = source(x)
        if x not in self._read:
            if not _is_simple(x.value.dtype):
                raise UnknownFormError(f"its scores meet {x.value.dtype}")
            if not set(x.labels) <= set(self._region.scores.labels):
                raise UnknownFormError("its scores are split or repeated along other axes")
            self._read[x] = self._derived(x)
        return self._read[x]

    def exact(self, x: Labelled) -> Value:
        """Rounded to its type. A row's maximum is stored so, and must equal one of its logits."""
        term, dtype = self.read(x).emit(), source(x, widenings=True).value.dtype
        if (
            term.dtype != F32
            or term.made_by("constant")
            or isinstance(self.leaves.get(term), Array)
        ):
            return term
        return ops.convert(ops.convert(term, dtype), F32)

    def _leaf(self, leaf: Leaf, dtype: DType) -> Value:
        if leaf not in self._values:
            self._values[leaf] = Value(Type((), dtype))
            self.leaves[self._values[leaf]] = leaf
        return self._values[leaf]

    def _derived(self, x: Labelled) -> Scaled:
        dtype, choice = _computed_type(x), as_choice(x)
        if choice is not None and choice.flag is None:
            return Scaled(full((), choice.values[0], dtype))
        if x.name == "iota" and x.labels in ([self._region.query], [self._region.key]):
            return Scaled(ops.convert(self._leaf(Position(x.labels[0], I32), I32), dtype))
        if not self.spans_scores(x):
            lanes = self._leaf(Array(x), dtype if dtype.itemsize == 4 else F32)
            return Scaled(lanes.ne(0) if dtype == BOOL else ops.convert(lanes, dtype))
        if choice is not None and choice.flag not in (None, x):
            off, on = (full((), value, dtype) for value in choice.values)
            is_negated = bool(choice.values[0] > choice.values[1])
            shown = self._mask(choice.flag, is_negated)
            return Scaled(ops.select(shown, off, on) if is_negated else ops.select(shown, on, off))
        if x.name == DOT and (product := self._product(x)):
            return Scaled(ops.convert(self._leaf(product, x.value.dtype), F32))
        if x.value in self._region.members or _is_worth_inlining(x, self):
            return self._operation(x)
        return Scaled(ops.convert(self._leaf(Array(x), x.value.dtype), dtype))

    def _product(self, x: Labelled) -> ProductLeaf | None:
        factors = operands_of(x) or []
        if any(map(self.spans_scores, factors)):
            return None
        factors.sort(key=lambda y: self._region.key in y.labels)
        return ProductLeaf(*(matrix(y, self._region) for y in factors))

    def _operation(self, x: Labelled) -> Scaled:
        operands = operands_of(x) or []
        if not _is_elementwise(x):
            raise UnknownFormError(f"its scores go through `{x.name}`")
        if x.name == "select":
            return self._select(*operands)
        if all(y.value.dtype in FLOATS for y in (x, *operands)):
            if (result := self._arithmetic(x, operands)) is not None:
                return result
        read = self.exact if x.name == "compare" else lambda y: self.read(y).emit()
        terms, dtype = [*map(read, operands)], _computed_type(x)
        if x.name == "convert":
            return Scaled(ops.convert(terms[0], dtype))
        return Scaled(emit(x.name, terms, Type((), dtype), **x.op.attrs))

    def _arithmetic(self, x: Labelled, operands: list[Labelled]) -> Scaled | None:
        a, *rest = map(self.read, operands)
        match x.name:
            case "convert":
                return a
            case "negate":
                return a._replace(scale=-a.scale)
            case "multiply":
                return _times(a, rest[0])
            case "divide":
                return self._quotient(a, rest[0])
            case "add":
                return _plus(a, rest[0])
            case "subtract" if is_shift(operands[1], self._region):
                return Scaled(self.exact(operands[0]) - rest[0].emit())
            case "subtract":
                return _plus(a, rest[0]._replace(scale=-rest[0].scale))
            case "tanh" if self._is_narrow and bears_absolute_error(x.value, self._region):
                power = ops.apply("exponential", Scaled(a.value, 2 * a.scale).emit())
                return Scaled(2 / (power + 1) + -1, -1)
        return None

    def _quotient(self, a: Scaled, b: Scaled) -> Scaled:
        if number := number_of(b.value):
            return _times(a, Scaled(full((), 1 / number, F32), 1 / b.scale))
        leaf = self.leaves.get(b.value)
        if isinstance(leaf, Array) and not self.spans_scores(leaf.array):
            inverse = self._leaf(leaf._replace(is_inverted=not leaf.is_inverted), F32)
            return _times(a, Scaled(inverse, 1 / b.scale))
        return Scaled(a.value / b.value, a.scale / b.scale)

    def _select(self, flag: Labelled, on_true: Labelled, on_false: Labelled) -> Scaled:
        is_negated = as_number(on_true) is not None
        kept, other = map(self.read, (on_false, on_true) if is_negated else (on_true, on_false))
        shown = self._mask(flag, is_negated)
        if number_of(other.value) == 0:
            return kept._replace(value=ops.select(shown, kept.value, other.value))
        return Scaled(ops.select(shown, kept.emit(), other.emit()))

    def _mask(self, flag: Labelled, is_negated: bool) -> Value:
        mask, parts = self._masks.read(flag, is_negated), {}
        query, key = (
            self._leaf(Position(x, F32), F32) for x in (self._masks.query, self._masks.key)
        )
        if math.isfinite(mask.lowest):
            parts[key - query >= mask.lowest] = Mask(lowest=mask.lowest)
        if math.isfinite(mask.highest):
            parts[key - query <= mask.highest] = Mask(highest=mask.highest)
        for condition in mask.conditions:
            holds = self.read(condition.array).emit()
            holds = holds if holds.dtype == BOOL else holds.ne(0)
            parts[~holds if condition.negated else holds] = Mask(conditions=(condition,))
        self.masks |= parts
        shown = functools.reduce(operator.and_, parts) if parts else full((), True, BOOL)
        if not any(x.array.value in self._region.members for x in mask.conditions):
            self.gates[shown] = mask
        return shown


def is_shift(x: Labelled, region: Region) -> bool:
    """Whether it is one number for each row of scores, as their maximum is."""
    labels = source(x, widenings=True).labels
    return region.query in labels and region.key not in labels


def _computed_type(x: Labelled) -> DType:
    return F32 if x.value.dtype in FLOATS else x.value.dtype


def _is_elementwise(x: Labelled) -> bool:
    """Whether the kernel can compute it."""
    if x.name not in _ON_NUMBERS and x.name not in _ON_FLOATS:
        return False
    dtype = x.op.operands[-1].dtype
    is_simple = all(_is_simple(y.dtype) for y in (x.value, *x.op.operands))
    is_allowed = x.name in _ON_NUMBERS or dtype in FLOATS
    return is_simple and is_allowed and ELEMENTWISE[x.name].supports(dtype)


def _is_simple(dtype: DType) -> bool:
    return dtype in FLOATS or dtype == BOOL or (dtypes.is_integer(dtype) and dtype.itemsize <= 4)


def _is_worth_inlining(x: Labelled, reader: TermReader) -> bool:
    """Whether a mask or a bias is short, or a mere step from a narrower array that is stored."""
    if not _is_elementwise(x):
        return False
    steps = [x]
    for step in steps:
        operands = [y for y in map(source, operands_of(step) or []) if reader.spans_scores(y)]
        if step is x and len(operands) == 1 and operands[0].value.bytes <= x.value.bytes:
            return True
        if any(y.name == DOT for y in operands):
            return True
        steps += (y for y in operands if y.name in ELEMENTWISE and y not in steps)
        if len(steps) > _MOST_INLINED or not _is_elementwise(step):
            return False
    return True


def _times(a: Scaled, b: Scaled) -> Scaled:
    for x, y in (a, b), (b, a):
        if (number := number_of(y.value)) and _is_moderate(scale := x.scale * y.scale * number):
            return Scaled(x.value, scale)
    if _is_moderate(scale := a.scale * b.scale):
        return Scaled(a.value * b.value, scale)
    return Scaled(a.emit() * b.emit())


def _is_moderate(scale: float) -> bool:
    return 1e-6 < abs(scale) < 1e6


def _plus(a: Scaled, b: Scaled) -> Scaled:
    if number_of(a.value) is not None:
        a, b = b, a
    if (number := number_of(b.value)) is not None and abs(number) == 1:
        return a._replace(value=_shifted(a.value, number * b.scale / a.scale))
    for x, y in (a, b), (b, a):  # x + x * t, which is in the derivative of tanh.
        if (op := y.value.made_by("multiply")) and op.operands[0] is x.value:
            one = Scaled(full((), 1, F32), x.scale)
            return _times(Scaled(x.value), _plus(Scaled(op.operands[1], y.scale), one))
    if abs(a.scale) == abs(b.scale):
        return a._replace(value=a.value + b.value if a.scale == b.scale else a.value - b.value)
    return Scaled(a.emit() + b.emit())


def _shifted(x: Value, offset: float) -> Value:
    if (op := x.made_by("add")) and (earlier := number_of(op.operands[1])) and abs(earlier) <= 1:
        x, offset = op.operands[0], earlier + offset
    return x + offset if offset else x
