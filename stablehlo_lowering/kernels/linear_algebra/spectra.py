"""`eigh` and `svd`: scale, condense, divide and conquer, and reflect the vectors back."""

from __future__ import annotations

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.kernels.linear_algebra import blocks, condensed, merging, reflections
from stablehlo_lowering.kernels.linear_algebra.numbers import nan_unless, real
from stablehlo_lowering.kernels.linear_algebra.reflections import reflect


def hermitian(a: Value) -> Value:
    """The matrix that the lower triangle of `a` stands for."""
    band = blocks.band(a.shape)
    upper = ops.select(band.eq(0), ops.convert(real(a), a.dtype), blocks.adjoint(a))
    return ops.select(band < 0, a, upper)


def eigh(a: Value) -> list[Value]:
    """Gives the eigenvectors and the rising eigenvalues. It reads only the lower triangle."""
    a = hermitian(a)
    scale = blocks.Scale(a)
    vectors, taus, main, side = condensed.tridiagonal(scale.remove(a))
    values, q = merging.tridiagonal_eigh(main, side)
    q = reflect(vectors, taus, ops.convert(q, a.dtype), shift=1)
    return [nan_unless(scale.is_finite, x) for x in (q, scale.restore(values))]


def svd(a: Value, *, full: bool) -> list[Value]:
    """Gives the falling singular values, U and V^H."""
    batch, height, n = a.shape
    if height < n:
        values, u, vh = svd(blocks.adjoint(a), full=full)
        return [values, blocks.adjoint(vh), blocks.adjoint(u)]
    scale = blocks.Scale(a)
    square = scale.remove(a)
    if height > n:
        packed, taus = reflections.qr(square)
        square = ops.select(blocks.band((batch, n, n)) >= 0, ops.slice_axis(packed, 1, 0, n), 0)
    left, left_taus, right, right_taus, main, side = condensed.bidiagonal(square)
    values, u, v = merging.bidiagonal_svd(main, side)
    u = reflect(left, left_taus, ops.convert(u, a.dtype))
    v = reflect(right, right_taus, ops.convert(v, a.dtype), shift=1)
    if height > n:
        u = ops.update(
            blocks.identity((batch, height, height if full else n), a.dtype), u, (0, 0, 0)
        )
        u = reflect(blocks.transposed(packed), taus, u)
    return [nan_unless(scale.is_finite, x) for x in (scale.restore(values), u, blocks.adjoint(v))]
