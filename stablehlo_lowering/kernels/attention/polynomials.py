"""Sums of products of unknowns, in which any two spellings of softmax's gradient are equal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from typing import Any

# Unknowns with their powers, which may be negative.
Monomial = frozenset[tuple[Any, int]]


def product(*factors: Iterable[tuple[Any, int]]) -> Monomial:
    powers: Counter[Any] = Counter()
    for factor in factors:
        for unknown, power in factor:
            powers[unknown] += power
    return frozenset((unknown, power) for unknown, power in powers.items() if power)


def reciprocal(monomial: Monomial) -> Monomial:
    return frozenset((unknown, -power) for unknown, power in monomial)


class Polynomial(dict[Monomial, float]):
    """The coefficient of each monomial. None of them is zero."""

    @staticmethod
    def sum(terms: Iterable[tuple[Monomial, float]]) -> Polynomial:
        totals: dict[Monomial, float] = {}
        for monomial, coefficient in terms:
            totals[monomial] = totals.get(monomial, 0) + coefficient
        return Polynomial((monomial, total) for monomial, total in totals.items() if total)

    @staticmethod
    def number(value: float) -> Polynomial:
        return Polynomial.sum([(product(), value)])

    @staticmethod
    def unknown(name: Hashable) -> Polynomial:
        return Polynomial({product([(name, 1)]): 1})

    def __add__(self, other: Polynomial) -> Polynomial:
        return Polynomial.sum([*self.items(), *other.items()])

    def __neg__(self) -> Polynomial:
        return self * Polynomial.number(-1)

    def __sub__(self, other: Polynomial) -> Polynomial:
        return self + -other

    def __mul__(self, other: Polynomial) -> Polynomial:
        return Polynomial.sum(
            (product(a, b), x * y) for a, x in self.items() for b, y in other.items()
        )

    def divided_by(self, other: Polynomial) -> Polynomial | None:
        """None unless `other` has one term."""
        if len(other) != 1:
            return None
        return self * Polynomial({reciprocal(a): 1 / x for a, x in other.items()})
