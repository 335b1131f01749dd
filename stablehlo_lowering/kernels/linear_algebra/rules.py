"""The operations and custom calls of linear algebra. docs/api.md describes those that are ours."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Rule, Rules, Value
from stablehlo_lowering.kernels.linear_algebra import (
    blocks,
    condensed,
    eigenvectors,
    elimination,
    reflections,
    schur,
    spectra,
    triangular,
)
from stablehlo_lowering.kernels.linear_algebra.numbers import conjugate

RULES = Rules()


def _on_batches(function: Callable[..., Sequence[Value]], rank: int = 2) -> Rule:
    """Gives `function(op, *operands)` one batch axis, and float32 for narrower floats.

    The first operand has `rank` other axes. Results that the operation lacks are dropped.
    """

    @functools.wraps(function)
    def run(op: Op) -> list[Value]:
        batch = op.operands[0].shape[:-rank]
        operands = [ops.reshape(x, (math.prod(batch), *x.shape[len(batch) :])) for x in op.operands]
        results = zip(function(op, *map(ops.widen, operands)), op.results, strict=False)
        return [ops.convert(ops.reshape(x, y.shape), y.dtype) for x, y in results]

    return run


def _option(op: Op, name: str) -> bool:
    return bool(op["mhlo.backend_config"][name])


@RULES.rule("stablehlo.cholesky")
@_on_batches
def _cholesky(op: Op, a: Value) -> list[Value]:
    if op.attrs.get("lower"):
        return [triangular.cholesky(a)]
    return [blocks.transposed(triangular.cholesky(blocks.transposed(a)))]


@RULES.rule("stablehlo.triangular_solve")
@_on_batches
def _triangular_solve(op: Op, a: Value, b: Value) -> list[Value]:
    lower, unit, is_left = (bool(op.attrs.get(x)) for x in ("lower", "unit_diagonal", "left_side"))
    if op["transpose_a"] == "ADJOINT":
        a = conjugate(a)
    if (op["transpose_a"] != "NO_TRANSPOSE") == is_left:
        a, lower = blocks.transposed(a), not lower
    if is_left:
        return [triangular.solve(a, b, lower=lower, unit=unit)]
    return [blocks.transposed(triangular.solve(a, blocks.transposed(b), lower=lower, unit=unit))]


@RULES.rule("@npu_lu")
@_on_batches
def _lu(op: Op, a: Value) -> Sequence[Value]:
    if not a.size:
        return [a, ops.full(op.results[1].shape, 0, dtypes.I32), ops.iota(a.shape[:2], 1)]
    return elimination.lu(a)


@RULES.rule("@npu_lu_permutation")
@functools.partial(_on_batches, rank=1)
def _lu_permutation(op: Op, pivots: Value) -> list[Value]:
    length = op.result.shape[-1]
    if not pivots.size:
        return [ops.iota((pivots.shape[0], length), 1)]
    return [elimination.permutation_of(pivots, length)]


@RULES.rule("@npu_qr")
@_on_batches
def _qr(op: Op, a: Value) -> Sequence[Value]:
    return reflections.qr(a)


@RULES.rule("@npu_pivoted_qr")
@_on_batches
def _pivoted_qr(op: Op, a: Value, is_first: Value) -> list[Value]:
    """The call numbers its columns from 1, as LAPACK does."""
    if not a.size:
        return [a, ops.iota(is_first.shape, 1) + 1, ops.full(op.results[2].shape, 0, a.dtype)]
    packed, taus, order = reflections.pivoted_qr(a, ops.convert(is_first.ne(0), dtypes.I32))
    return [packed, order + 1, taus]


def _times_q(a: Value, taus: Value, c: Value, *, adjoint: bool = False) -> Value:
    if not taus.size:
        return c
    vectors = blocks.transposed(ops.slice_axis(a, 2, 0, taus.shape[1]))
    return reflections.reflect(vectors, taus, c, adjoint=adjoint)


@RULES.rule("@npu_householder_product")
@_on_batches
def _householder_product(op: Op, a: Value, taus: Value) -> list[Value]:
    return [_times_q(a, taus, blocks.identity(a.shape, a.dtype))]


@RULES.rule("@npu_ormqr")
@_on_batches
def _ormqr(op: Op, a: Value, taus: Value, c: Value) -> list[Value]:
    adjoint = _option(op, "transpose")
    if _option(op, "left"):
        return [_times_q(a, taus, c, adjoint=adjoint)]
    return [blocks.adjoint(_times_q(a, taus, blocks.adjoint(c), adjoint=not adjoint))]


@RULES.rule("@npu_eigh")
@_on_batches
def _eigh(op: Op, a: Value) -> list[Value]:
    return spectra.eigh(a if _option(op, "lower") else blocks.adjoint(a))


@RULES.rule("@npu_svd")
@_on_batches
def _svd(op: Op, a: Value) -> list[Value]:
    return spectra.svd(a, full=_option(op, "full_matrices"))


@RULES.rule("@npu_tridiagonal")
@_on_batches
def _tridiagonal(op: Op, a: Value) -> list[Value]:
    """LAPACK's form for the upper triangle is that for the lower, with every axis reversed."""

    def ordered(x: Value) -> Value:
        return x if _option(op, "lower") else ops.reverse(x, range(1, x.rank))

    a, n = ordered(a), a.shape[1]
    vectors, taus, main, side = condensed.tridiagonal(spectra.hermitian(a))
    band = blocks.band(a.shape)
    packed = ops.select(band < 0, blocks.transposed(vectors), a)
    for number, diagonal in ((0, main), (-1, side)):
        columns = ops.broadcast(ops.convert(diagonal, a.dtype), a.shape, (0, 2))
        packed = ops.select(band.eq(number), columns, packed)
    return list(
        map(ordered, (packed, main, *(ops.slice_axis(x, 1, 0, n - 1) for x in (side, taus))))
    )


@RULES.rule("@npu_hessenberg")
@_on_batches
def _hessenberg(op: Op, a: Value) -> list[Value]:
    packed, taus = condensed.hessenberg(a, steps=a.shape[1] - 1)
    return [packed, ops.slice_axis(taus, 1, 0, a.shape[1] - 1)]


@RULES.rule("@npu_schur")
@_on_batches
def _schur(op: Op, a: Value) -> list[Value]:
    return schur.schur(a)


@RULES.rule("@npu_eig")
@_on_batches
def _eig(op: Op, a: Value) -> list[Value]:
    values, left, right = eigenvectors.eig(a)
    return [values, *[left] * _option(op, "left"), *[right] * _option(op, "right")]
