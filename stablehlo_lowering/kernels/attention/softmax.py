"""Proves that each output of a region belongs to a plain softmax, or says why it does not.

With E = exp(logits - max), P = E / sum(E) and dP = dO V', those outputs are

    O = P V        dV = P' dO        dQ = dS K        dK = dS' Q

where dS = scale * P * (dP - delta), and delta = sum(P * dP) = sum(dO * O) in each row. Programs and
autodiff spell these in many ways, so each term is multiplied out before it is compared. A division
after the second product then comes to the same as one before, and the maximum's gradient cancels.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum, auto

from stablehlo_lowering.ir.dtypes import BOOL, F32, DType
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.attention.algebra import (
    FLOATS,
    Factors,
    Polynomial,
    Powers,
    number_of,
)
from stablehlo_lowering.kernels.attention.axes import (
    OTHER,
    REDUCE,
    Label,
    Labelled,
    operands_of,
    reduction_of,
    source,
)
from stablehlo_lowering.kernels.attention.logits import Logits, read_logits
from stablehlo_lowering.kernels.attention.masks import Mask
from stablehlo_lowering.kernels.attention.precision import factor_dtype
from stablehlo_lowering.kernels.attention.regions import UnknownFormError
from stablehlo_lowering.kernels.attention.terms import InnerProduct, Terms

_MOST_PRODUCTS, _DEPTH = 16, 16  # Of a polynomial, and of the sums within sums that it comes from.
# A constant factor on the weights comes afterwards, so it must not be what keeps them in range.
_LARGEST_COEFFICIENT = 2**10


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
    is_undivided: bool = False  # Whether it is E V, which the program divides later if at all.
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
    dtype: (
        DType  # In which the cube multiplies. It is float32 unless the program rounds the weights.
    )
    logits: Logits
    cap: float | None  # If given, the scaled scores s become cap * tanh(s) before the other steps.
    saved_max: Labelled | None
    outputs: tuple[Output, ...]

    @property
    def shares_statistics(self) -> bool:
        """Whether the program hands in a row's maximum or sum, or takes one out."""
        is_taken = any(x.role in (Role.ROW_MAX, Role.ROW_SUM) for x in self.outputs)
        return is_taken or any(x.is_undivided or x.saved_sum for x in self.outputs)


# The unknowns of the polynomials are leaves, terms that are no arithmetic, and these.


class _Symbol(Enum):
    E = auto()
    ROW_IS_SHOWN = auto()  # 0 in a row that is wholly masked, and otherwise 1.


@dataclass(frozen=True)
class _RowSum:
    of: Powers


_E, _SHOWN = _Symbol.E, _Symbol.ROW_IS_SHOWN
_SUM = _RowSum(Powers({_E: 1}))
_ONE = Polynomial.number(1)


def read_attention(terms: Terms) -> Attention:
    """Raises `UnknownFormError` unless every output has a `Role`."""
    region, scores = terms.region, terms.leaves[terms.scores]
    assert isinstance(scores, InnerProduct)
    if not all(map(region.has_labels_of, region.escapes)):
        raise UnknownFormError("its scores are split or repeated along other axes")
    exponents = {x: _exponent(x, terms) for x in terms.exponentials}
    (logits, cap, saved_max), *_ = exponents.values()
    exponentials = {x for x, y in exponents.items() if y == (logits, cap, saved_max)}
    proof = _Proof(terms, scores, exponentials, logits, saved_max)
    outputs = (*map(proof.product, region.ends), *map(proof.statistic, region.escapes))
    found = Attention(
        *scores, _operand_dtype(terms, scores, outputs), logits, cap, saved_max, outputs
    )
    if found.shares_statistics and logits.rounded:  # They would not fit those of unrounded scores.
        raise UnknownFormError("it keeps the statistics of scores that it has rounded")
    return found


def _operand_dtype(terms: Terms, scores: InnerProduct, outputs: Iterable[Output]) -> DType:
    matrices = (y for x in outputs for y in (x.value, x.cotangent, x.saved_output) if y)
    found = {x.value.dtype for x in (scores.queries, scores.keys, *matrices)}
    if not found <= set(FLOATS):
        raise UnknownFormError("its type is not float16, bfloat16 or float32")
    found |= {factor_dtype(x, terms) for x in terms.region.ends}
    return found.pop() if len(found) == 1 else F32


def _exponent(exponential: Value, terms: Terms) -> tuple[Logits, float | None, Labelled | None]:
    """The logits, their cap, and the row that is subtracted unless it is their own maximum."""
    if shifted := terms.shifted(exponential):
        logits, cap = _uncapped(read_logits(shifted.logits, terms), terms)
        if not terms.is_own(shifted.shift):
            return logits, cap, terms.arrays[shifted.shift]
        if shifted.maximum and terms.region.is_row(shifted.maximum):
            return logits, cap, None
    raise UnknownFormError("its softmax does not subtract the maximum")


def _uncapped(logits: Logits, terms: Terms) -> tuple[Logits, float | None]:
    """Logits that start from the product itself, and the cap on them. Only decoding takes one."""
    if logits.scores is terms.scores:
        return logits, None
    if (tanh := logits.scores.made_by("tanh")) and len(terms.region.ends) == 1:
        inner = read_logits(tanh.operands[0], terms)
        if inner == Logits(terms.scores, inner.scale, rounded=inner.rounded):
            rounded = logits.rounded or inner.rounded
            return replace(logits, scale=inner.scale, rounded=rounded), logits.scale
    name = terms.arrays[logits.scores].name
    raise UnknownFormError(f"its scores go through `{name}` before the softmax")


class _Proof:
    def __init__(
        self,
        terms: Terms,
        scores: InnerProduct,
        exponentials: set[Value],
        logits: Logits,
        saved_max: Labelled | None,
    ) -> None:
        self._terms, self._region, self._scores = terms, terms.region, scores
        self._exponentials, self._logits, self._saved_max = exponentials, logits, saved_max
        self._known: dict[Value, Polynomial] = {}
        self._divides_by_zero = False  # In a row that is wholly masked.
        sides = map(_outer_labels, self._region.operands[self._region.scores.op])
        self._query_labels, self._key_labels = sorted(sides, key=lambda x: self._region.key in x)
        if self._key_labels - self._query_labels != {self._region.key}:
            raise UnknownFormError("its keys have an axis that its queries lack")

    # From terms to polynomials.

    def _expanded(self, term: Value, depth: int = _DEPTH) -> Polynomial:
        if term not in self._known:
            parts = Factors.of(term, inner_gates=True)
            found = Polynomial.number(parts.scale)
            for x in (*parts.gates, *parts.factors):
                found *= self._factor(x, depth - 1) if depth else Polynomial.unknown(x)
                if len(found) > _MOST_PRODUCTS:
                    found = Polynomial.unknown(term)
                    break
            self._known[term] = found.changed(self._settled)
        return self._known[term]

    def _factor(self, x: Value, depth: int) -> Polynomial:
        leaf = self._terms.leaves.get(x)
        if (number := number_of(x)) is not None:
            return Polynomial.number(number)
        if isinstance(leaf, Labelled):
            return self._array(leaf, depth)
        if isinstance(leaf, InnerProduct):
            cotangent, sums = self._without_sums(leaf.queries)
            return Polynomial.unknown(leaf._replace(queries=cotangent)) * sums
        if x.dtype in FLOATS and (op := x.made_by("add", "subtract", "divide")):
            a, b = (self._expanded(y, depth) for y in op.operands)
            if op.name != "divide":
                return a + b * Polynomial.number(1 if op.name == "add" else -1)
            if len(b) == 1 and not any(map(_is_flag, b.unknowns)):
                self._divides_by_zero |= _SHOWN in b.unknowns
                return a * Polynomial({Powers() / powers: 1 / y for powers, y in b.items()})
        return Polynomial.unknown(_E if x in self._exponentials else leaf or x)

    def _array(self, x: Labelled, depth: int) -> Polynomial:
        terms, region = self._terms, self._region
        if (reduction := terms.reductions.get(x)) and reduction.by == "add" and region.is_row(x):
            return self._expanded(reduction.term, depth).changed(self._summed)
        if (delta := self._delta(x, depth)) is not None:
            return delta
        if x.value.dtype in FLOATS and (term := terms.opened(terms.read(x))).op:
            found = self._expanded(term, depth)
            # A row that is handed in stays whole, since the vendor's operator takes it so.
            is_handed_in = any(isinstance(y, Labelled) for y in found.unknowns)
            may_open = x.value in region.members or region.key in x.labels or x.name == "negate"
            if (may_open or not is_handed_in) and not any(
                isinstance(y, Value) for y in found.unknowns
            ):
                return found
        return Polynomial.unknown(x)

    def _delta(self, x: Labelled, depth: int) -> Polynomial | None:
        """sum(W * (dO V')) over the keys, if `x` is sum(dO * (W V)) over a head's width."""
        factors = self._inner_factors(x)
        for output, other in zip(factors, reversed(factors), strict=True):
            reduction = self._terms.reductions.get(output)
            if (
                reduction
                and isinstance(reduction.by, Labelled)
                and _is_matrix(output, self._query_labels)
            ):
                cotangent, sums = self._without_sums(other)
                gradient = Polynomial.unknown(InnerProduct(cotangent, reduction.by, output.width))
                weights = self._expanded(reduction.term, depth)
                return (weights * gradient).changed(self._summed) * sums
        return None

    def _inner_factors(self, x: Labelled) -> list[Labelled]:
        """A and B, if `x` is sum(A * B) over a head's width in each row."""
        if x.name != REDUCE or reduction_of(x.op) != "add" or not self._region.is_row(x):
            return []
        product = source((operands_of(x) or [])[0], widenings=True)
        if product.name != "multiply" or not _is_matrix(product, self._query_labels):
            return []
        return [source(y, widenings=True) for y in operands_of(product) or []]

    def _without_sums(self, x: Labelled) -> tuple[Labelled, Polynomial]:
        """Splits a matrix into another and a power of sum(E), as a late division scales dO."""
        scaled = source((operands_of(x) or [])[0], widenings=True) if x.name == "convert" else x
        if scaled.name in ("multiply", "divide") and {x.value.dtype, scaled.value.dtype} <= {
            *FLOATS
        }:
            matrix, row = (source(y, widenings=True) for y in operands_of(scaled) or [])
            if self._region.is_row(row) and matrix.value.dtype.itemsize <= x.value.dtype.itemsize:
                sums = self._expanded(self._terms.read(row))
                if sums.unknowns == [_SUM] and list(sums.values()) == [1]:
                    power = next(iter(sums))[_SUM] * (1 if scaled.name == "multiply" else -1)
                    return matrix, Polynomial.unknown(_SUM, power)
        return x, _ONE

    def _summed(self, powers: Powers) -> Powers:
        """The sum of a product over the keys, from which what is constant in a row comes out."""
        constant = powers.only(lambda x: isinstance(x, _RowSum) or x is _SHOWN or self._is_row(x))
        return constant * Powers({_RowSum(powers / constant): 1})

    def _is_row(self, x: object) -> bool:
        return isinstance(x, Labelled) and self._region.key not in x.labels

    def _settled(self, powers: Powers) -> Powers:
        """Drops masks that do nothing, since E is 0 at hidden keys unless a row has no others."""
        masks, whole = powers.only(lambda x: isinstance(x, Mask)), self._logits.mask
        both, has_shown = _together(masks), _SHOWN in powers
        has_keys = whole.leaves_no_row_empty(self._region.query, self._region.key)
        if powers.get(_E, 0) > 0 and whole.implies(both):
            if has_keys or both == Mask():
                powers /= masks
            elif both.implies(whole):
                powers, has_shown = powers / masks, True
        return Powers({**powers, _SHOWN: 1}) if has_shown else powers

    # From polynomials to outputs.

    def statistic(self, x: Labelled) -> Output:
        terms = self._terms
        is_sum = self._expanded(terms.read(x)) == Polynomial.unknown(_SUM)
        if self._saved_max is None and not self._divides_by_zero:
            if is_sum:
                return Output(x, Role.ROW_SUM)
            maximum, logits = terms.maximum_behind(x) or (None, None)
            if any(
                y and y.maximum == maximum and y.logits is logits
                for y in map(terms.shifted, self._exponentials)
            ):
                return Output(x, Role.ROW_MAX)
        raise UnknownFormError("its weights, or the gradient of its bias, are used elsewhere")

    def product(self, x: Labelled) -> Output:
        reduction = self._terms.reductions.get(x)
        if reduction is None or isinstance(reduction.by, str) or self._region.spans(reduction.by):
            raise UnknownFormError("its bias has a gradient, or its weights are used elsewhere")
        matrix, sums = self._without_sums(reduction.by)
        if (output := self._role(x, self._expanded(reduction.term) * sums, matrix)) is None:
            raise UnknownFormError("it has dropout, or is neither a plain softmax nor its gradient")
        # Polynomials take 0 times NaN for 0, and 0 / 0 for 1. Only a select is sure to give 0.
        is_infinite = not self._logits.has_finite_fill
        may_be_nan = self._divides_by_zero or (output.skips_empty_rows and is_infinite)
        gates = filter(None, map(self._terms.mask_of, Factors.of(reduction.term).gates))
        if may_be_nan and not _together(gates).implies(self._logits.mask):
            raise UnknownFormError("it multiplies or divides by 0 in rows that are wholly masked")
        return output

    def _role(self, x: Labelled, scores: Polynomial, matrix: Labelled) -> Output | None:
        """What `x` is, as the product of `scores` and `matrix`."""
        outer, queries, keys = _outer_labels(matrix), self._query_labels, self._key_labels
        sums_keys = _is_matrix(x, queries) and outer <= keys
        sums_queries = _is_matrix(x, keys) and outer <= queries
        if weights := self._weights(x, scores):
            if sums_keys and weights.saved_sum is None:
                return replace(weights, value=matrix, width=x.width)
            if sums_queries and not weights.is_undivided:
                return replace(weights, role=Role.VALUE_GRADIENT, cotangent=matrix, width=x.width)
        elif gradient := self._scores_gradient(x, scores):
            if sums_keys and matrix == self._scores.keys:
                return replace(gradient, role=Role.QUERY_GRADIENT)
            if sums_queries and matrix == self._scores.queries:
                return replace(gradient, role=Role.KEY_GRADIENT)
        return None

    def _weights(self, x: Labelled, scores: Polynomial) -> Output | None:
        """An output, if `scores` is a multiple of E, divided by a row's sum or by nothing."""
        if len(scores) != 1:
            return None
        ((powers, coefficient),) = scores.items()
        is_in_range = 1 / _LARGEST_COEFFICIENT <= abs(coefficient) <= _LARGEST_COEFFICIENT
        if powers.get(_E) != 1 or not is_in_range:
            return None
        output = Output(x, Role.OUTPUT, coefficient, skips_empty_rows=_SHOWN in powers)
        match list(powers.only(lambda y: not isinstance(y, _Symbol)).items()):
            case [] if self._saved_max is None and not output.skips_empty_rows:
                return replace(output, is_undivided=True)
            case [(total, -1)] if total == _SUM and self._saved_max is None:
                return output
            case [(total, -1)] if self._is_row(total) and total.value not in self._region.members:
                return replace(output, saved_sum=total)
        return None

    def _scores_gradient(self, x: Labelled, scores: Polynomial) -> Output | None:
        """An output, if `scores` is a multiple of P * (dP - delta)."""
        gradients = [y for y in scores.unknowns if isinstance(y, InnerProduct)]
        if len(scores) != 2 or len(gradients) != 1 or sum(scores.values()) != 0:
            return None
        ((cotangent, value, width),) = gradients
        first, second = sorted(scores, key=lambda powers: gradients[0] not in powers)
        weights = first / Powers({gradients[0]: 1})
        output = self._weights(x, Polynomial({weights: scores[first]}))
        fits = (
            _outer_labels(cotangent) <= self._query_labels
            and _outer_labels(value) <= self._key_labels
        )
        if output is None or output.is_undivided or not fits:
            return None
        output = replace(output, value=value, width=width, cotangent=cotangent)
        if second == self._settled(weights * self._summed(first)):
            return output
        # Otherwise delta must be sum(dO * O), for an O that is handed in.
        match list((second / weights).items()):
            case [(Labelled() as delta, 1)] if cotangent in (factors := self._inner_factors(delta)):
                return replace(output, saved_output=factors[1 - factors.index(cotangent)])
        return None


def _outer_labels(x: Labelled) -> set[Label]:
    """All but those within a head."""
    return {label for label in x.labels if label.axis != OTHER}


def _is_matrix(x: Labelled, outer: set[Label]) -> bool:
    """Whether it has one vector for each place along the `outer` labels."""
    return _outer_labels(x) == outer and len(x.labels) == len(outer) + 1


def _is_flag(unknown: object) -> bool:
    return isinstance(unknown, Mask) or (isinstance(unknown, Value) and unknown.dtype == BOOL)


def _together(masks: Iterable[Mask]) -> Mask:
    return functools.reduce(operator.and_, masks, Mask())
