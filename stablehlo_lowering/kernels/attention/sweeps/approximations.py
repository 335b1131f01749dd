"""Decides where a cheap `tanh` will do. Its error is 2e-7 however small the result is."""

from __future__ import annotations

from stablehlo_lowering.ir.dtypes import F32
from stablehlo_lowering.ir.graph import Op, Value
from stablehlo_lowering.kernels.attention.axes import REDUCE, Labelled, is_view, reduction_of
from stablehlo_lowering.kernels.attention.masks import as_number
from stablehlo_lowering.kernels.attention.regions import Region
from stablehlo_lowering.kernels.attention.terms import Terms

# A logit then errs by 1e-4 at most, which is less than a weight's rounding to 16 bits.
_LARGEST_GAIN = 512
_KEEP_ERRORS = ("convert", "negate", "add", "subtract", "select", "maximum", "minimum")


def bears_absolute_error(tanh: Value, terms: Terms) -> bool:
    """Whether the inputs have 16 bits, and the error is harmless in each array of this term."""
    region, scores = terms.region, terms.product
    arrays = (x.value for x in region.arrays if x.name == "tanh" and terms.read(x) is tanh)
    is_narrow = F32 not in (scores.queries.value.dtype, scores.keys.value.dtype)
    return is_narrow and terms.is_own(tanh) and all(_is_harmless(x, region) for x in arrays)


def _is_harmless(tanh: Value, region: Region) -> bool:
    """Whether it goes only into exponents, not much magnified, and into its own derivative."""
    gains = {tanh: 1.0}  # How much of the error each value has.
    for op, operands in region.operands.items():
        gain = sum(gains.get(x, 0) for x in op.operands)
        if not gain or op.name == "exponential" or _is_in_derivative(op, operands, tanh, region):
            continue
        if op.name == "compare" and op["direction"] == "EQ":  # With the maximum, which errs alike.
            continue
        if (factor := _magnification(op, operands, gains)) is None:
            return False
        gains[op.result] = gain * factor
    return max(gains.values()) <= _LARGEST_GAIN and not any(
        x.value in gains for x in region.escapes
    )


def _magnification(op: Op, operands: list[Labelled], gains: dict[Value, float]) -> float | None:
    if op.name in _KEEP_ERRORS or is_view(op):
        return 1
    if op.name == REDUCE:
        return 1 if reduction_of(op) == "maximum" else None
    if op.name in ("multiply", "divide"):
        numbers = [as_number(x) for x in operands if x.value not in gains]
        if numbers and numbers[0] and (op.name == "multiply" or op.operands[0] in gains):
            return abs(numbers[0]) ** (1 if op.name == "multiply" else -1)
    return None


def _is_in_derivative(op: Op, operands: list[Labelled], tanh: Value, region: Region) -> bool:
    """JAX writes it as (g + g * t) * (1 - t), where the error is beside a 1."""
    if op.name == "subtract":
        return op.operands[1] is tanh and as_number(operands[0]) == 1
    others = [x for x in op.operands if x is not tanh]
    if op.name != "multiply" or len(others) != 1:
        return False
    return all(x and x.name == "add" and others[0] in x.operands for x in region.users[op.result])
