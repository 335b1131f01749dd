"""Finds where the program itself rounds to 16 bits, since fusing may round nowhere else."""

from __future__ import annotations

import math

from stablehlo_lowering.ir.dtypes import BF16, F16, F32, DType
from stablehlo_lowering.ir.graph import Op
from stablehlo_lowering.kernels.attention.axes import (
    DOT,
    Labelled,
    is_view,
    label_through,
    operands_of,
    source,
)
from stablehlo_lowering.kernels.attention.masks import as_number
from stablehlo_lowering.kernels.attention.regions import Region, Users

_ALGORITHMS = {BF16: "lhs_precision_type = bf16", F16: "lhs_precision_type = f16"}


def factor_dtype(product: Labelled, region: Region, users: Users) -> DType:
    """The type in which a product of scores and a matrix may take its factors."""
    factors = [source(x, widenings=True) for x in region.operands[product.op]]
    scores, matrix = sorted(factors, key=lambda x: not {region.query, region.key} <= {*x.labels})
    dtype, attributes = matrix.value.dtype, product.op.attrs
    if dtype == F32 or scores.value.dtype == dtype:
        return dtype
    if "algorithm" in attributes:
        is_named = _ALGORITHMS.get(dtype, "none") in attributes["algorithm"]
        return dtype if is_named and "primitive_operations = 1" in attributes["algorithm"] else F32
    # As for any product, the default precision lets the gradient of the scores be bfloat16.
    is_default = set(attributes.get("precision_config", ())) <= {"DEFAULT"}
    may_round = is_default and dtype == BF16 and _is_gradient(scores, region)
    return dtype if may_round and kept_dtype(product, users) == BF16 else F32


def _is_gradient(x: Labelled, region: Region) -> bool:
    """Whether a second product goes into it, as the gradient of the weights does."""
    steps = [x]
    for step in steps:
        if step.name == DOT and step.value is not region.scores.value:
            return True
        inputs = (y for y in operands_of(step) or () if {region.query, region.key} <= {*y.labels})
        steps += [y for y in inputs if y not in steps]
    return False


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
