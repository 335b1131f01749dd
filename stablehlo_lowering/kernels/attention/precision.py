"""Finds where the program itself rounds to 16 bits, since fusing may round nowhere else."""

from __future__ import annotations

import math

from stablehlo_lowering.ir.dots import precision_of, single_pass_type
from stablehlo_lowering.ir.dtypes import BF16, F32, DType
from stablehlo_lowering.ir.graph import Op
from stablehlo_lowering.kernels.attention.algebra import ancestors
from stablehlo_lowering.kernels.attention.axes import (
    Labelled,
    is_view,
    label_through,
    operands_of,
)
from stablehlo_lowering.kernels.attention.masks import as_number
from stablehlo_lowering.kernels.attention.regions import Users
from stablehlo_lowering.kernels.attention.terms import InnerProduct, Terms


def factor_dtype(product: Labelled, terms: Terms, users: Users) -> DType:
    """The type in which a product of scores and a matrix may take its factors."""
    _, term, matrix = terms.reductions[product]
    assert isinstance(matrix, Labelled)
    dtype = matrix.value.dtype
    if dtype in (F32, term.dtype) or single_pass_type(product.op) == dtype.name:
        return dtype
    # As for any product, the default precision lets the gradient of the scores be bfloat16.
    products = (x for x in ancestors(term) if isinstance(terms.leaves.get(x), InnerProduct))
    is_gradient = any(x is not terms.scores for x in products)
    may_round = is_gradient and dtype == BF16 and precision_of(product.op) == "DEFAULT"
    return dtype if may_round and kept_dtype(product, users) == BF16 else F32


def kept_dtype(x: Labelled, users: Users) -> DType:
    """The type in which the program keeps `x`, after moving it and scaling it."""
    while x.value.dtype == F32 and (user := sole_user(x, users)) is not None:
        if user.name != "convert" and not is_view(user.op) and as_scaling(user) is None:
            break
        x = user
    return x.value.dtype


def sole_user(x: Labelled, users: Users) -> Labelled | None:
    """The one array that is computed from `x`, if it has the same elements in some order."""
    found: list[Op | None] = users[x.value]
    if len(found) != 1 or found[0] is None:
        return None
    labelled = label_through(found[0], {x.value: x.axes})
    return labelled[-1] if labelled and labelled[-1].value.size == x.value.size else None


def as_scaling(x: Labelled) -> tuple[Labelled, float] | None:
    """An array and a positive number, if `x` is their product."""
    if x.name not in ("multiply", "divide"):
        return None
    a, b = operands_of(x) or []
    for array, other in [(a, b), (b, a)] if x.name == "multiply" else [(a, b)]:
        if (number := as_number(other)) is not None and 0 < number < math.inf:
            return array, number if x.name == "multiply" else 1 / number
    return None
