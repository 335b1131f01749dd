"""Proves that each output of a region is one that FlashAttention gives, or says why it is not.

With E = exp(logits - max), P = E / sum(E) and dP = dO V', the outputs are

    O = P V        dV = P' dO        dQ = dS K        dK = dS' Q

where dS = scale * P * (dP - delta), and delta = sum(P * dP) = sum(dO * O) in each row. Programs and
autodiff spell these in many ways, so each array is brought to a polynomial, and that is compared.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum, auto

from stablehlo_lowering.kernels.attention.axes import (
    DOT,
    OTHER,
    REDUCE,
    Label,
    Labelled,
    operands_of,
    reduction_of,
    source,
)
from stablehlo_lowering.kernels.attention.logits import (
    FLOATS,
    Logits,
    UnknownFormError,
    read_logits,
)
from stablehlo_lowering.kernels.attention.masks import Mask, MaskReader, as_choice, as_number
from stablehlo_lowering.kernels.attention.polynomials import (
    Monomial,
    Polynomial,
    product,
    reciprocal,
)
from stablehlo_lowering.kernels.attention.precision import as_scaling
from stablehlo_lowering.kernels.attention.regions import Region

_MOST_MEMBERS, _MOST_TERMS, _DEPTH = 200, 16, 12
# A constant factor on the weights comes afterwards, so it must not be what keeps them in range.
_LARGEST_COEFFICIENT = 2**10
_ARITHMETIC: dict[str, Callable[..., Polynomial | None]] = {
    "convert": lambda x: x,
    "negate": operator.neg,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": Polynomial.divided_by,
}


class Role(Enum):
    OUTPUT = auto()
    ROW_MAX = auto()
    ROW_SUM = auto()
    QUERY_GRADIENT = auto()
    KEY_GRADIENT = auto()
    VALUE_GRADIENT = auto()


SCORE_GRADIENTS = (Role.QUERY_GRADIENT, Role.KEY_GRADIENT)  # Those that come from dS.


@dataclass(frozen=True)
class Output:
    """`array` is `coefficient` times what `role` names, with the scale left out of dS."""

    array: Labelled
    role: Role
    coefficient: float = 1.0
    skips_empty_rows: bool = False  # Whether wholly masked rows count as 0, not as uniform.
    value: Labelled | None = None
    width: int = 0  # Of a head of the values.
    cotangent: Labelled | None = None
    # What a backward pass was handed by its forward pass, if it does not compute them again.
    saved_sum: Labelled | None = None
    saved_output: Labelled | None = None


@dataclass(frozen=True)
class Attention:
    query: Labelled
    key: Labelled
    width: int  # Of a head of the queries and keys.
    logits: Logits
    saved_max: Labelled | None
    outputs: tuple[Output, ...]

    @property
    def shares_statistics(self) -> bool:
        """Whether the program hands in a row's maximum or sum, or takes one out."""
        is_taken = any(x.role in (Role.ROW_MAX, Role.ROW_SUM) for x in self.outputs)
        return is_taken or any(x.saved_sum is not None for x in self.outputs)


# The unknowns of the polynomials. Beside these, a `Mask` is 1 where it shows a key and 0 elsewhere,
# and a `Labelled` is an array about which nothing is known.


class _Symbol(Enum):
    E = auto()
    MAX = auto()
    ROW_IS_SHOWN = auto()  # 0 in a row that is wholly masked, and otherwise 1.


@dataclass(frozen=True)
class _RowSum:
    of: Monomial


@dataclass(frozen=True)
class _WeightGradient:
    """dP."""

    cotangent: Labelled
    value: Labelled
    width: int


_E = product([(_Symbol.E, 1)])
_SUM = _RowSum(_E)
_SHOWN = product([(_Symbol.ROW_IS_SHOWN, 1)])


def match(region: Region) -> Attention:
    """Raises `UnknownFormError` unless FlashAttention gives every output."""
    labels = set(region.scores.labels)
    is_plain = all(set(Labelled(*x).labels) <= labels for x in region.members.items())
    if not is_plain or len(region.members) > _MOST_MEMBERS:
        raise UnknownFormError("its scores are split or repeated along other axes")
    return _Matcher(region).attention()


class _Matcher:
    def __init__(self, region: Region) -> None:
        self._region = region
        self._masks = MaskReader(region.query, region.key)
        self._known: dict[Labelled, Polynomial] = {}
        self._divides_by_zero = False  # In a row that is wholly masked.
        self._query, self._key = self._by_side(region.operands[region.scores.op])
        self._query_labels, self._key_labels = map(self._outer_labels, (self._query, self._key))
        if self._key_labels - self._query_labels != {region.key}:
            raise UnknownFormError("its keys have an axis that its queries lack")
        members = [Labelled(*x) for x in region.members.items()]
        first = next(x for x in members if x.name == "exponential")
        self._logits, self._saved_max = self._exponent(first)
        for x in members:  # In order, so that no recursion is deep.
            self._polynomial(x)

    def attention(self) -> Attention:
        outputs = (*map(self._end, self._region.ends), *map(self._escape, self._region.escapes))
        query, key = _operand(self._query), _operand(self._key)
        return Attention(query, key, _width(self._query), self._logits, self._saved_max, outputs)

    def _by_side(self, operands: list[Labelled]) -> list[Labelled]:
        """The two operands of a product that gives scores: the queries' side, then the keys'."""
        return sorted(operands, key=lambda x: self._region.key in x.labels)

    def _outer_labels(self, x: Labelled) -> set[Label]:
        """All but the one within a head."""
        if sum(label.axis == OTHER for label in x.labels) != 1:
            raise UnknownFormError("its heads are not vectors")
        return {label for label in x.labels if label.axis != OTHER}

    # From arrays to polynomials.

    def _exponent(self, exponentials: Labelled) -> tuple[Logits, Labelled | None]:
        """The logits, and the maximum that is subtracted unless it is computed from them."""
        shifted = source(self._region.operands[exponentials.op][0], widenings=True)
        if shifted.name != "subtract":
            raise UnknownFormError("its softmax does not subtract the maximum")
        minuend, shift = operands_of(shifted) or []
        logits, shift = read_logits(minuend, self._region), source(shift, widenings=True)
        if shift.value not in self._region.members and self._region.key not in shift.labels:
            return logits, shift
        if self._maximised(shift) != logits:
            raise UnknownFormError("its softmax does not subtract the maximum")
        return logits, None

    def _maximised(self, x: Labelled) -> Logits | None:
        """The logits of which `x` is the maximum in each row."""
        x = source(x)
        operands = self._region.operands.get(x.op, []) if x.value.op else []
        rest = [y for y in operands if as_number(y) != float("-inf")]
        if len(rest) == 1 and x.name in ("maximum", "convert") and x.value.dtype in FLOATS:
            logits = self._maximised(rest[0])
            return logits and logits.held_in(x.value.dtype)
        if self._reduces_keys(x, "maximum"):
            return read_logits(operands[0], self._region)
        return None

    def _reduces_keys(self, x: Labelled, kind: str) -> bool:
        if x.name != REDUCE or x.value not in self._region.members or reduction_of(x.op) != kind:
            return False
        return set(self._region.operands[x.op][0].labels) - set(x.labels) == {self._region.key}

    def _polynomial(self, x: Labelled, depth: int = _DEPTH) -> Polynomial:
        x = source(x, widenings=True)
        if x not in self._known:
            found = self._derived(x, depth) if depth else None
            if found is None or len(found) > _MOST_TERMS:
                found = Polynomial.unknown(x)
            self._known[x] = Polynomial.sum((self._settled(a), c) for a, c in found.items())
        return self._known[x]

    def _derived(self, x: Labelled, depth: int) -> Polynomial | None:
        region, operands = self._region, operands_of(x) or []
        is_member = x.value in region.members
        if (choice := as_choice(x)) is not None:
            off, on = map(float, choice.values)
            if choice.flag is None:
                return Polynomial.number(on)
            if off == 0 or on == 0:
                mask = self._masks.read(choice.flag, negated=on == 0)
                return Polynomial.unknown(mask) * Polynomial.number(off + on)
        if x.value.dtype not in FLOATS:
            return None
        if x.name == "select" and (gated := self._as_gated(operands)):
            mask, kept = gated
            return Polynomial.unknown(mask) * self._polynomial(kept, depth - 1)
        if x.name in _ARITHMETIC and (is_member or region.key in x.labels or x.name == "negate"):
            sides = [self._polynomial(y, depth - 1) for y in operands]
            if x.name == "divide":
                divisors = [y for monomial in sides[1] for y, _ in monomial]
                if any(isinstance(y, Mask) for y in divisors):
                    return None
                self._divides_by_zero |= _Symbol.ROW_IS_SHOWN in divisors
            return _ARITHMETIC[x.name](*sides)
        if not is_member:
            if x.name == DOT and set(x.labels) == set(region.scores.labels):
                return self._weight_gradient(*self._by_side(operands))
        elif x.name == "exponential" and self._exponent(x) == (self._logits, self._saved_max):
            return Polynomial.unknown(_Symbol.E)
        elif self._reduces_keys(x, "add"):
            terms = self._polynomial(region.operands[x.op][0], depth - 1)
            return Polynomial.sum((self._summed(a), c) for a, c in terms.items())
        elif self._saved_max is None and self._maximised(x) == self._logits:
            return Polynomial.unknown(_Symbol.MAX)
        return None

    def _as_gated(self, operands: list[Labelled]) -> tuple[Mask, Labelled] | None:
        """A select's mask and what it keeps, if its other choice is 0."""
        for kept, zero in (1, 2), (2, 1):
            if as_number(operands[zero]) == 0:
                return self._masks.read(operands[0], negated=kept == 2), operands[kept]
        return None

    def _weight_gradient(self, cotangent: Labelled, value: Labelled) -> Polynomial | None:
        labels = tuple(map(self._outer_labels, (cotangent, value)))
        if labels != (self._query_labels, self._key_labels):
            return None
        return Polynomial.unknown(
            _WeightGradient(_operand(cotangent), _operand(value), _width(value))
        )

    def _summed(self, monomial: Monomial) -> Monomial:
        """Its sum over the keys, from which what is constant in a row comes out."""
        constant = product(
            (x, power)
            for x, power in monomial
            if isinstance(x, _RowSum)
            or x in (_Symbol.MAX, _Symbol.ROW_IS_SHOWN)
            or (isinstance(x, Labelled) and self._region.key not in x.labels)
        )
        return product(constant, [(_RowSum(monomial - constant), 1)])

    def _settled(self, monomial: Monomial) -> Monomial:
        """Drops masks that do nothing, since E is 0 at hidden keys unless a row has no others."""
        powers, whole = dict(monomial), self._logits.mask
        masks = [x for x, power in monomial if isinstance(x, Mask) and power > 0]
        both = functools.reduce(operator.and_, masks, Mask())
        is_harmless = both == Mask() or whole.leaves_no_row_empty(
            self._region.query, self._region.key
        )
        if powers.get(_Symbol.E, 0) > 0 and whole.implies(both):
            if is_harmless or both.implies(whole):
                powers = {x: power for x, power in powers.items() if x not in masks}
                powers |= {} if is_harmless else {_Symbol.ROW_IS_SHOWN: 1}
        if _Symbol.ROW_IS_SHOWN in powers:
            powers[_Symbol.ROW_IS_SHOWN] = 1
        return product(powers.items())

    # From polynomials to outputs.

    def _escape(self, x: Labelled) -> Output:
        for role, unknown in (Role.ROW_MAX, _Symbol.MAX), (Role.ROW_SUM, _SUM):
            is_own = self._saved_max is None and not self._divides_by_zero
            if is_own and self._polynomial(x) == Polynomial.unknown(unknown):
                return Output(x, role)
        raise UnknownFormError("its weights, or the gradient of its bias, are used elsewhere")

    def _end(self, x: Labelled) -> Output:
        operands = self._region.operands[x.op]
        inside = [y for y in operands if y.value in self._region.members]
        if x.name != DOT or len(inside) != 1:
            raise UnknownFormError("its bias has a gradient, or its weights are used elsewhere")
        (other,) = (y for y in operands if y not in inside)
        output = self._product(x, inside[0], other)
        # Polynomials take 0 times NaN for 0, and 0 / 0 for 1. Only a select is sure to give 0.
        is_infinite = not self._logits.has_finite_fill
        may_be_nan = self._divides_by_zero or (output.skips_empty_rows and is_infinite)
        if may_be_nan and not self._zero_outside(inside[0]).implies(self._logits.mask):
            raise UnknownFormError("it multiplies or divides by 0 in rows that are wholly masked")
        return output

    def _zero_outside(self, x: Labelled) -> Mask:
        """The keys to which the last selects confine `x`, whatever they select from."""
        x = source(x)
        operands = self._region.operands.get(x.op, []) if x.value.op else []
        if x.name == "select" and (gated := self._as_gated(operands)):
            mask, kept = gated
            return mask & self._zero_outside(kept)
        if x.name in ("convert", "negate") and operands:
            return self._zero_outside(operands[0])
        if scaling := as_scaling(x):
            return self._zero_outside(scaling[0])
        return Mask()

    def _product(self, x: Labelled, scores: Labelled, other: Labelled) -> Output:
        sides = self._outer_labels(other), self._outer_labels(x)
        sums_keys = sides == (self._key_labels, self._query_labels)
        sums_queries = sides == (self._query_labels, self._key_labels)
        terms, other = self._polynomial(scores), _operand(other)
        if weights := self._weights(x, terms):
            if sums_keys and weights.saved_sum is None:
                return replace(weights, value=other, width=_width(x))
            if sums_queries:
                return replace(weights, role=Role.VALUE_GRADIENT, cotangent=other, width=_width(x))
        elif gradient := self._scores_gradient(x, terms):
            if sums_keys and other == _operand(self._key):
                return replace(gradient, role=Role.QUERY_GRADIENT)
            if sums_queries and other == _operand(self._query):
                return replace(gradient, role=Role.KEY_GRADIENT)
        raise UnknownFormError("it has dropout, or is neither a plain softmax nor its gradient")

    def _weights(self, x: Labelled, terms: Polynomial) -> Output | None:
        """An output, if `terms` are a multiple of P."""
        if len(terms) != 1:
            return None
        ((monomial, coefficient),) = terms.items()
        has_exponential, skips_empty_rows = monomial >= _E, monomial >= _SHOWN
        others = {x: power for x, power in monomial if x not in (_Symbol.E, _Symbol.ROW_IS_SHOWN)}
        if not has_exponential or list(others.values()) != [-1]:  # P is E over one other thing.
            return None
        if not 1 / _LARGEST_COEFFICIENT <= abs(coefficient) <= _LARGEST_COEFFICIENT:
            return None
        (total,) = others
        output = Output(x, Role.OUTPUT, coefficient, skips_empty_rows)
        if total == _SUM:
            return output if self._saved_max is None else None
        return replace(output, saved_sum=total) if self._is_saved_row(total) else None

    def _is_saved_row(self, x: object) -> bool:
        if not isinstance(x, Labelled):
            return False
        return x.value not in self._region.members and self._region.key not in x.labels

    def _scores_gradient(self, x: Labelled, terms: Polynomial) -> Output | None:
        """An output, if `terms` are a multiple of P * (dP - delta)."""
        gradients = [y for a in terms for y, _ in a if isinstance(y, _WeightGradient)]
        if len(terms) != 2 or len(gradients) != 1:
            return None
        (gradient,) = gradients
        by_gradient = product([(gradient, 1)])
        first, second = sorted(terms, key=lambda monomial: not by_gradient <= monomial)
        weights = first - by_gradient
        output = self._weights(x, Polynomial({weights: terms[first]}))
        if output is None or terms[second] != -terms[first]:
            return None
        output = replace(
            output, value=gradient.value, width=gradient.width, cotangent=gradient.cotangent
        )
        delta = product(second, reciprocal(weights))
        if delta == self._summed(first - _SHOWN):
            return output
        saved = self._multiplier_in(delta, gradient.cotangent)
        return None if saved is None else replace(output, saved_output=saved)

    def _multiplier_in(self, delta: Monomial, cotangent: Labelled) -> Labelled | None:
        """O, if `delta` is sum(dO * O)."""
        if len(delta) != 1:
            return None
        ((total, power),) = delta
        if power != 1 or not self._is_saved_row(total) or total.name != REDUCE:
            return None
        operands = operands_of(total)
        if operands is None or reduction_of(total.op) != "add":
            return None
        terms = source(operands[0], widenings=True)
        if terms.name != "multiply" or self._outer_labels(terms) != self._query_labels:
            return None
        a, b = map(_operand, operands_of(terms) or ())
        return b if a == cotangent else a if b == cotangent else None


def _width(x: Labelled) -> int:
    return next(label.size for label in x.labels if label.axis == OTHER)


def _operand(x: Labelled) -> Labelled:
    return source(x, widenings=True)
