"""Finds the products whose weights are widened and scaled, before the product or after it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.addressing.domain import flat
from stablehlo_lowering.ir.addressing.strided import Strided, axes_for, inverse_of, window_of
from stablehlo_lowering.ir.dtypes import BF16, F16, F32, I32, fits_int8
from stablehlo_lowering.ir.graph import Op, Rules, Value, base, is_used_once, replay
from stablehlo_lowering.passes.quantised import library
from stablehlo_lowering.passes.quantised.weights import last_step, read_weights, unwidened
from stablehlo_lowering.passes.simplify.views import strided_view
from stablehlo_lowering.target import Target

_RULES = Rules()
_MOST_SCALINGS = 3
_HUGE_SCALE, _HEADROOM = 2.0**100, 2.0**28
_FEWEST_INTEGER_PRODUCTS = 1 << 14  # Vector code is done with fewer before a library call starts.


def quantised_products(target: Target) -> Rules:
    return Rules() if library.FEATURE in target.disabled else _RULES


def _swap(x: Value, is_wanted: bool = True) -> Value:
    return ops.swap_last_axes(x) if is_wanted else x


def _sides(product: Op) -> Iterator[tuple[Value, Value, bool]]:
    """Ways to read a product as rows times weights, and whether that transposes it."""
    if len(product.operands) == 2:
        lhs, rhs = map(_swap, product.operands, product["swapped"])
        if lhs.size > rhs.size:  # The rows are then worth a transposed copy.
            yield _swap(rhs), _swap(lhs), True
        yield lhs, rhs, False


def _has_weights(product: Op) -> bool:
    return any(read_weights(x) for x in product.operands)


@_RULES.rule("matmul")
def _scaled_before(op: Op) -> Value | None:
    if op.result.rank != 2 or op.result.dtype not in (F16, BF16) or not _has_weights(op):
        return None
    return _in_library(op)


def _in_library(product: Op) -> Value | None:
    for rows, matrix, is_flipped in _sides(product):
        weights = read_weights(matrix)
        if weights and (result := library.weight_product(rows, weights)):
            return _swap(result, is_flipped)
    return None


@_RULES.rule("convert")
def _ends_as_bfloat16(op: Op) -> Value | None:
    """The operator has no float32 result, so it serves only where that would not be kept."""
    (x,) = op.operands
    if (x.dtype, op.result.dtype) != (F32, BF16):
        return None
    found = _scaled_after(x, _MOST_SCALINGS)
    return found and ops.convert(found, BF16)


def _scaled_after(x: Value, scalings_left: int) -> Value | None:
    """`x` again, with the product that it is a multiple of rounded to bfloat16."""
    if x.op is None or x.dtype != F32 or not is_used_once(x):
        return None
    op, found = x.op, None
    if op.name in ("view", "reshape", "multiply", "divide"):
        scalings_left -= op.name in ("multiply", "divide")
        for position in range(2 if op.name == "multiply" else 1) if scalings_left >= 0 else ():
            if found := _scaled_after(op.operands[position], scalings_left):
                return replay(op, [*op.operands[:position], found, *op.operands[position + 1 :]])[0]
    elif op.name == "matmul" and x.rank == 2 and op.operands[0].dtype == BF16:
        found = _in_library(op) if _has_weights(op) else None
    elif op.name == "reduction" and op["kind"] == "add" and len(op["axes"]) == 1:
        (terms,), (axis,) = op.operands, op["axes"]
        if last_step(terms)[0] in ("convert", "multiply"):
            order = [axis, *range(axis), *range(axis + 1, terms.rank)]
            by_group = ops.reshape(ops.transpose(terms, order), (terms.shape[axis], x.size))
            found = _summed_groups(unwidened(by_group))
    return found and ops.convert(ops.reshape(found, x.shape), F32)


def _summed_groups(terms: Value) -> Value | None:
    """The sum of the rows of `terms`, if each is a scaled product over one group of the depth."""
    name, operands = last_step(terms)
    if name != "multiply" or terms.dtype != BF16:  # In float32, they may cancel to more digits.
        return None
    for partial, scale in map(unwidened, operands), map(unwidened, operands[::-1]):
        # The batch of products may be reordered on the way, if the groups stay outermost.
        view, whole = base(partial).made_by("view"), Strided.of([terms.size], [1])
        product = base(view.operands[0] if view else partial).made_by("matmul")
        there, back = (window_of(view), inverse_of(view.result)) if view else (whole, whole)
        if product is None or back is None or product.result.shape[:-2] != terms.shape[:1]:
            continue
        position, size = flat(axes_for(terms.shape)), terms.shape[1]
        if there(position) // size != position // size or product.operands[0].dtype != BF16:
            continue
        if total := _over_all_groups(product, strided_view(scale, back, product.result.shape)):
            spread = ops.broadcast(total, product.result.shape, (1, 2))
            return ops.slice_axis(strided_view(spread, there, terms.shape), 0, 0, 1)
    return None


def _over_all_groups(product: Op, scale: Value) -> Value | None:
    """sum(product * scale, 0) as one product, if the scale is one of the weights'."""
    for rows, matrices, is_flipped in _sides(product):
        (groups, length, columns), own = matrices.shape, _swap(scale, is_flipped)
        first = ops.slice_axis(own, 1, 0, 1)
        weights = read_weights(ops.reshape(matrices, (groups * length, columns)))
        if weights is None or base(ops.broadcast(first, own.shape, (0, 1, 2))) is not base(own):
            continue
        if weights.factors or weights.divisors:  # Their product with the scale could underflow.
            continue
        # A weight times a huge scale could overflow, so a part of that waits for the result.
        is_huge = ops.reduce(ops.apply("abs", first), "maximum", [0]) > _HUGE_SCALE
        later = ops.select(is_huge, ops.full(is_huge.shape, _HEADROOM, first.dtype), 1)
        now = first / ops.broadcast(later, first.shape, (1, 2))
        factor = ops.reshape(ops.broadcast(now, matrices.shape, (0, 1, 2)), weights.integers.shape)
        rows = ops.reshape(ops.transpose(rows, (1, 0, 2)), (rows.shape[1], groups * length))
        if result := library.weight_product(rows, replace(weights, factors=(factor,))):
            return _swap(result * ops.broadcast(later, result.shape, (0, 1)), is_flipped)
    return None


@_RULES.rule("reduction")
def _integer_product(op: Op) -> Value | None:
    """Legalizing leaves an integer product as a sum over [batch, rows, columns, depth]."""
    (terms,) = op.operands
    if (op["kind"], op["axes"], terms.rank, terms.dtype) != ("add", (3,), 4, I32):
        return None
    batch, rows, columns, depth = terms.shape
    if min(max(rows, columns), depth) < library.SHORTEST_SIDE:
        return None
    name, operands = last_step(terms)
    if name != "multiply" or rows * columns * depth < _FEWEST_INTEGER_PRODUCTS:
        return None
    matrices = []
    for x, repeated in zip(map(unwidened, operands), (2, 1), strict=True):
        first = ops.slice_axis(x, repeated, 0, 1)
        if not fits_int8(x.dtype) or base(ops.broadcast(first, x.shape, range(4))) is not base(x):
            return None
        matrices.append(ops.reshape(first, (batch, x.shape[3 - repeated], depth)))
    return library.integer_product(matrices[0], _swap(matrices[1]))
