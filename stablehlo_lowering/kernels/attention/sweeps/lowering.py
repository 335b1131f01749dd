"""Turns terms into the arithmetic that a sweep's kernel does for each score.

Floats are f32 throughout, as in the vendor's operator, except where a later pass must see the very
same logit. Constant factors are gathered, masks become comparisons of positions, and a short bias
is computed in place of being read.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.dtypes import BOOL, F32, DType
from stablehlo_lowering.ir.graph import Op, Type, Value, emit, full
from stablehlo_lowering.kernels.attention.algebra import is_moderate, number_of
from stablehlo_lowering.kernels.attention.axes import (
    DOT,
    FLOATS,
    Label,
    Labelled,
    operands_of,
    source,
)
from stablehlo_lowering.kernels.attention.masks import Mask
from stablehlo_lowering.kernels.attention.regions import Region, UnknownFormError
from stablehlo_lowering.kernels.attention.sweeps.approximations import bears_absolute_error
from stablehlo_lowering.kernels.attention.terms import InnerProduct, Terms

# The operations that never need the scalar unit, which a kernel with channels cannot use on tiles.
_ON_NUMBERS = {"add", "subtract", "multiply", "negate", "abs", "sign", "maximum", "minimum"}
_ON_NUMBERS |= {"clamp", "compare", "select", "convert", "and", "or", "xor", "not"}
ON_FLOATS = {"divide", "power", "sqrt", "rsqrt", "floor", "ceil", "is_finite", "tanh", "erf"}
ON_FLOATS |= {"exponential", "exponential_minus_one", "log", "log_plus_one", "logistic"}
ON_FLOATS |= {"exp2", "log2", "round_nearest_even", "round_nearest_afz"}
_MOST_INLINED = 24  # Operations of a mask or a bias. A longer one is computed once, and stored.


class Input(NamedTuple):
    """What a kernel is given: a product, an array or its reciprocal, or the places on an axis."""

    source: InnerProduct | Labelled | Label
    dtype: DType = F32
    is_inverted: bool = False

    @property
    def arrays(self) -> tuple[Labelled, ...]:
        if isinstance(self.source, InnerProduct):
            return self.source.queries, self.source.keys
        return (self.source,) if isinstance(self.source, Labelled) else ()


class Scaled(NamedTuple):
    """`scale * value`. Constant factors wait here, so that several cost one multiplication."""

    value: Value
    scale: float = 1.0

    def emit(self) -> Value:
        return self.value if self.scale == 1 else self.value * self.scale


class Lowering:
    """Adds to `inputs` as it needs them. It leaves out masks that show all that `shown` does."""

    def __init__(self, terms: Terms, inputs: dict[Input, Value], shown: Mask) -> None:
        self._terms, self._region, self._inputs, self._shown = terms, terms.region, inputs, shown
        self._lowered: dict[Value, Scaled] = {}

    def scaled(self, term: Value) -> Scaled:
        if term not in self._lowered:
            self._lowered[term] = self._derived(self._inlined(term))
        return self._lowered[term]

    def exact(self, term: Value) -> Value:
        """Rounded to its type. A row's maximum is stored so, and must equal one of its logits."""
        value, op = self.scaled(term).emit(), self._inlined(term).op
        if op is None or not op.operands or value.dtype != F32:
            return value
        return ops.convert(ops.convert(value, term.dtype), F32)

    def _inlined(self, term: Value) -> Value:
        x = self._terms.leaves.get(term)
        is_short = isinstance(x, Labelled) and _is_worth_inlining(x, self._region)
        return self._terms.opened(term) if is_short else term

    def _input(self, wanted: Input) -> Value:
        return self._inputs.setdefault(wanted, Value(Type((), wanted.dtype)))

    def _derived(self, term: Value) -> Scaled:
        dtype, leaf = F32 if term.dtype in FLOATS else term.dtype, self._terms.leaves.get(term)
        if not _is_simple(dtype):
            raise UnknownFormError(f"its scores meet {dtype}")
        if isinstance(leaf, Mask):
            return Scaled(self._mask(leaf))
        if isinstance(leaf, InnerProduct):
            return Scaled(ops.convert(self._input(Input(leaf, term.dtype)), F32))
        if isinstance(leaf, Labelled):
            return Scaled(self._array(leaf, dtype))
        assert term.op is not None
        if term.op.name == "constant":
            return Scaled(full((), ops.splat_value(term), dtype))
        if not _is_supported(term.op):
            raise UnknownFormError(f"its scores go through `{term.op.name}`")
        if term.op.name == "select":
            return _selected(*map(self.scaled, term.op.operands))
        if all(x.dtype in FLOATS for x in (term, *term.op.operands)):
            if (result := self._arithmetic(term.op)) is not None:
                return result
        lower = self.exact if term.op.name == "compare" else lambda x: self.scaled(x).emit()
        operands = [*map(lower, term.op.operands)]
        if term.op.name == "convert":
            return Scaled(ops.convert(operands[0], dtype))
        if term.op.name == "and" and dtype == BOOL:
            return Scaled(_all_of(operands))
        return Scaled(emit(term.op.name, operands, Type((), dtype), **term.op.attrs))

    def _array(self, x: Labelled, dtype: DType) -> Value:
        if not self._region.has_labels_of(x):
            raise UnknownFormError("its scores are split or repeated along other axes")
        if not self._region.spans(x):  # It is small, so it is widened before the launch.
            lanes = self._input(Input(x, dtype if dtype.itemsize == 4 else F32))
            return lanes.ne(0) if dtype == BOOL else ops.convert(lanes, dtype)
        if x.value in self._region.members:
            raise UnknownFormError(f"its scores go through `{x.name}`")
        return ops.convert(self._input(Input(x, x.value.dtype)), dtype)

    def _arithmetic(self, op: Op) -> Scaled | None:
        a, *rest = map(self.scaled, op.operands)
        match op.name:
            case "convert":
                return a
            case "negate":
                return a._replace(scale=-a.scale)
            case "multiply":
                return _times(a, rest[0])
            case "divide":
                return self._quotient(a, rest[0], op.operands[1])
            case "add":
                return _plus(a, rest[0])
            case "subtract" if self._terms.is_shift(op.operands[1]):
                return Scaled(self.exact(op.operands[0]) - rest[0].emit())
            case "subtract":
                return _plus(a, rest[0]._replace(scale=-rest[0].scale))
            case "tanh" if bears_absolute_error(op.result, self._terms):
                power = ops.apply("exponential", Scaled(a.value, 2 * a.scale).emit())
                return Scaled(2 / (power + 1) + -1, -1)
        return None

    def _quotient(self, a: Scaled, b: Scaled, divisor: Value) -> Scaled:
        if number := number_of(b.value):
            return _times(a, Scaled(full((), 1 / number, F32), 1 / b.scale))
        if isinstance(x := self._terms.leaves.get(divisor), Labelled) and not self._region.spans(x):
            return _times(a, Scaled(self._input(Input(x, is_inverted=True))))
        return Scaled(a.value / b.value, a.scale / b.scale)

    def _mask(self, mask: Mask) -> Value:
        query, key = (self._input(Input(x)) for x in (self._region.query, self._region.key))
        parts = {}
        if math.isfinite(mask.lowest):
            parts[Mask(lowest=mask.lowest)] = key - query >= mask.lowest
        if math.isfinite(mask.highest):
            parts[Mask(highest=mask.highest)] = key - query <= mask.highest
        for condition in mask.conditions:
            elements = self.scaled(self._terms.read(condition.array)).emit()
            parts[Mask(conditions=(condition,))] = condition.holds(elements)
        return _all_of([x for part, x in parts.items() if not self._shown.implies(part)])


def _all_of(flags: list[Value]) -> Value:
    flags = [x for x in flags if number_of(x) != 1]
    return functools.reduce(operator.and_, flags) if flags else full((), True, BOOL)


def _is_supported(op: Op) -> bool:
    dtype = op.operands[-1].dtype if op.operands else None
    is_listed = op.name in _ON_NUMBERS or (op.name in ON_FLOATS and dtype in FLOATS)
    is_simple = all(_is_simple(x.dtype) for x in (*op.results, *op.operands))
    return is_listed and is_simple and ELEMENTWISE[op.name].supports(op.operands[-1].dtype)


def _is_simple(dtype: DType) -> bool:
    return dtype in FLOATS or dtype == BOOL or (dtypes.is_integer(dtype) and dtype.itemsize <= 4)


def _is_worth_inlining(x: Labelled, region: Region) -> bool:
    """Whether a mask or a bias is short, or a mere step from a narrower array that is stored."""
    if not region.spans(x) or x.value.op is None or not _is_supported(x.op):
        return False
    steps = [x]
    for step in steps:
        operands = [y for y in map(source, operands_of(step) or []) if region.spans(y)]
        if step is x and len(operands) == 1 and operands[0].value.bytes <= x.value.bytes:
            return True
        if any(y.name == DOT for y in operands):
            return True
        steps += (y for y in operands if y.name in ELEMENTWISE and y not in steps)
        if len(steps) > _MOST_INLINED or not _is_supported(step.op):
            return False
    return True


def _selected(flag: Scaled, kept: Scaled, other: Scaled) -> Scaled:
    if number_of(flag.value) == 1:
        return kept
    if number_of(other.value) == 0:
        return kept._replace(value=ops.select(flag.value, kept.value, other.value))
    return Scaled(ops.select(flag.value, kept.emit(), other.emit()))


def _times(a: Scaled, b: Scaled) -> Scaled:
    for x, y in (a, b), (b, a):
        if (number := number_of(y.value)) and is_moderate(scale := x.scale * y.scale * number):
            return Scaled(x.value, scale)
    if is_moderate(scale := a.scale * b.scale):
        return Scaled(a.value * b.value, scale)
    return Scaled(a.emit() * b.emit())


def _plus(a: Scaled, b: Scaled) -> Scaled:
    if number_of(a.value) is not None:
        a, b = b, a
    if (number := number_of(b.value)) is not None:
        if abs(number) in (0, 1):
            return a._replace(value=_shifted(a.value, number * b.scale / a.scale))
        return Scaled(a.emit() + number * b.scale)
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
