"""Reflects a square matrix into tridiagonal, bidiagonal or Hessenberg form."""

from __future__ import annotations

from collections.abc import Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.sizes import ceil_power
from stablehlo_lowering.kernels.linear_algebra import matrix as m
from stablehlo_lowering.kernels.linear_algebra.numbers import conjugate, real, times
from stablehlo_lowering.kernels.linear_algebra.reflections import reflection
from stablehlo_lowering.kernels.linear_algebra.routine import Routine, routine


def tridiagonal(a: Value) -> list[Value]:
    """Gives a Hermitian matrix's reflections, shifted by 1, their taus, and both diagonals."""
    return _in_stages(_tridiagonal, a, smallest=256)


def bidiagonal(a: Value) -> list[Value]:
    """Finds Q and P such that Q^H a P is real and upper bidiagonal.

    Gives the reflections and taus of Q, those of P, which are shifted by 1, and both diagonals.
    """
    return _in_stages(_bidiagonal, a, smallest=384)  # Its stages take longer to compile.


def _in_stages(condense: Routine, a: Value, smallest: int) -> list[Value]:
    """Cuts off the finished part now and then, since every step passes over the whole array.

    What is left is a power of two or three quarters of one, which fills its tiles.
    """
    n = a.shape[1]
    if n <= smallest:
        return condense(a, steps=n)[1:]
    steps = (n - 1) % (ceil_power(n) // 4) + 1
    a, *found = condense(a, steps=steps)
    later = _in_stages(condense, ops.slice_(a, (0, steps, steps), a.shape), smallest)
    pairs = zip(found, later, strict=True)
    return [ops.update(x, rest, (0, steps, steps)[: x.rank]) for x, rest in pairs]


def _noted(found: Sequence[Value], j: Value, *pieces: Value) -> list[Value]:
    return [m.put(x, 0, j, piece) for x, piece in zip(found, pieces, strict=True)]


@routine(tiles=6)
def _tridiagonal(a: Value, *, steps: m.Index) -> list[Value]:
    def step(j: Value, a: Value, *found: Value) -> list[Value]:
        x = conjugate(m.row(a, j))
        h = reflection(x, j + 1)
        p = m.times_column(a, h.v) * h.tau
        w = p - h.v * times(h.tau * m.total(conjugate(p) * h.v), 0.5)
        a -= m.outer(h.v, conjugate(w)) + m.outer(w, conjugate(h.v))
        return [a, *_noted(found, j, h.v, h.tau, m.element(real(x), j), h.beta)]

    taus = m.zeros(a.shape[0], a.dtype)
    return m.loop(0, steps, step, [a, m.filled(a, 0), taus, real(taus), real(taus)])


@routine(tiles=7)
def _bidiagonal(a: Value, *, steps: m.Index) -> list[Value]:
    def step(j: Value, a: Value, *found: Value) -> list[Value]:
        q = reflection(m.column(a, j), j)
        y = m.row_times(conjugate(q.v), a) * conjugate(q.tau)
        p = reflection(conjugate(m.row(a, j) - y), j + 1)
        z = (m.times_column(a, p.v) - q.v * m.total(y * p.v)) * p.tau
        a -= m.outer(q.v, y) + m.outer(z, conjugate(p.v))
        return [a, *_noted(found, j, q.v, q.tau, p.v, p.tau, q.beta, p.beta)]

    vectors, taus = m.filled(a, 0), m.zeros(a.shape[0], a.dtype)
    return m.loop(0, steps, step, [a, vectors, taus, vectors, taus, real(taus), real(taus)])


@routine(tiles=5)
def hessenberg(a: Value, *, steps: m.Index) -> list[Value]:
    """Gives the Hessenberg form, with the reflections' vectors below it, and their taus."""
    place = m.positions(a.shape[0])

    def step(j: Value, a: Value, taus: Value) -> list[Value]:
        h = reflection(m.column(a, j), j + 1)
        a -= m.outer(m.times_column(a, h.v) * h.tau, conjugate(h.v))
        a -= m.outer(h.v, m.only(place > j, m.row_times(conjugate(h.v), a)) * conjugate(h.tau))
        return [m.put(a, 1, j, h.packed), m.put(taus, 0, j, h.tau)]

    return m.loop(0, steps, step, [a, m.zeros(place.size, a.dtype)])
