"""The Schur form, by Francis's QR iteration with two shifts at a time."""

from __future__ import annotations

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.complex.planes import split
from stablehlo_lowering.ir.graph import Value, full
from stablehlo_lowering.kernels.linear_algebra import blocks, condensed
from stablehlo_lowering.kernels.linear_algebra import matrix as m
from stablehlo_lowering.kernels.linear_algebra.numbers import (
    conjugate,
    direction,
    epsilon,
    nan_unless,
    nonzero,
    over,
    power_of_two_below,
    quotient,
    real,
    size,
    sqrt,
    times,
    with_sign_of,
)
from stablehlo_lowering.kernels.linear_algebra.reflections import Reflection, reflect, reflection
from stablehlo_lowering.kernels.linear_algebra.reordering import Reordering
from stablehlo_lowering.kernels.linear_algebra.routine import routine

_PATIENCE = 8  # Sweeps without an eigenvalue, after which other shifts are tried. A power of two.
_SWEEPS_FOR_EACH_ROW = 30


def _earlier(x: Value) -> Value:
    """Each position's predecessor, or 0."""
    return m.diagonal(m.across(x, (x.size, x.size)), -1)


def _deflated(h: Value, is_stuck: Value) -> Value:
    """Clears what rounding left below the subdiagonal, and what is negligible on it."""
    main, side, eps = size(m.diagonal(h)), size(m.diagonal(h, -1)), epsilon(h.dtype)
    neighbours = ops.select(is_stuck, 1, 2 * (main + _earlier(main)))
    lowest = ops.select(
        side > (neighbours * eps).maximum(eps**3), m.filled(m.positions(main.size), -1), 0
    )
    return m.only(blocks.band(h.shape) >= m.down(lowest, h.shape), h)


def _last_block(h: Value) -> tuple[Value, Value]:
    """The first and last row of the last block of three or more. Without one, the last is 0."""
    side, place = size(m.diagonal(h, -1)), m.positions(h.shape[0])
    last = m.largest(m.only(side.minimum(_earlier(side)) > 0, place))
    first = m.largest(m.only(side.eq(0) & (place < last), place))
    return ops.select(last > 0, first, place.size), last


def _bulge(h: Value, first: Value, last: Value, is_exceptional: Value) -> Value:
    """The block's first column of (h - x)(h - y), for the last corner's eigenvalues x and y."""
    main, below, above = (m.diagonal(h, number) for number in (0, -1, 1))
    a, b = m.element(main, last - 1), m.element(above, last - 1)
    c, d = m.element(below, last), m.element(main, last)
    nudge = ops.convert(size(c) + size(m.element(below, last - 1)), h.dtype)
    others = (d + times(nudge, 0.75), times(nudge, -0.4375), nudge, d + times(nudge, 0.75))
    a, b, c, d = (
        ops.select(is_exceptional, x, y) for x, y in zip(others, (a, b, c, d), strict=True)
    )

    h00, h11 = m.element(main, first), m.element(main, first + 1)
    h01, h10, h21 = (
        m.element(above, first),
        m.element(below, first + 1),
        m.element(below, first + 2),
    )
    scale = nonzero(size(h00 - a) + size(c) + size(h10))
    h10 = over(h10, scale)
    top = over(h00 - a, scale) * (h00 - d) - over(c, scale) * b + h10 * h01
    rest = ops.select(m.positions(main.size).eq(first + 1), (h00 - a) + (h11 - d), h21) * h10
    return ops.select(m.positions(main.size).eq(first), top, rest)


def _reflected(a: Value, axis: int, at: Value, h: Reflection) -> Value:
    """Applies the adjoint of `h` to three rows, or `h` to three columns, from position `at` on."""

    def change(a: Value, v: Value) -> Value:
        if axis == 0:
            return a - m.outer(v, m.row_times(conjugate(v), a) * conjugate(h.tau))
        return a - m.outer(m.times_column(a, v) * h.tau, conjugate(v))

    if a.shape[0] <= _iterate.panel(a.dtype):
        return change(a, h.v)
    return m.put(a, axis, at, change(m.take(a, axis, at, 3), m.take(h.v, 0, at, 3)))


def _sweep(h: Value, zh: Value, previous: Value, tries: Value) -> list[Value]:
    """Chases a bulge down the last block. `tries` counts the sweeps that ended at `previous`."""
    h = _deflated(h, tries > 4 * _PATIENCE)
    first, last = _last_block(h)
    tries = m.only(last.eq(previous), tries) + 1
    bulge, place = _bulge(h, first, last, (tries & _PATIENCE - 1).eq(0)), m.positions(h.shape[0])

    def chase(k: Value, h: Value, zh: Value) -> list[Value]:
        end = ops.select((first <= k) & (k < last), k + 3, 0)
        x = m.only(place < end, ops.select(k.eq(first), bulge, m.column(h, k - 1)))
        turn = reflection(x, k)
        return [_reflected(_reflected(h, 0, k, turn), 1, k, turn), _reflected(zh, 0, k, turn)]

    return [*m.loop(first, last, chase, [h, zh]), last, tries]


@routine(tiles=8)
def _iterate(h: Value, zh: Value, *, sweeps: m.Index) -> list[Value]:
    """Sweeps until no block has over two rows; the last result is then 0. `zh` is Z's adjoint."""

    def unless_done(_: Value, *state: Value) -> list[Value]:
        return m.loop(0, state[2].minimum(1), lambda _, *state: _sweep(*state), state)

    return m.loop(0, sweeps, unless_done, [h, zh, *[full((), 1, dtypes.I32)] * 2])[:3]


@routine(tiles=12)
def split_pairs(t: Value, zh: Value) -> list[Value]:
    """Makes every block of two rows triangular.

    A real one with complex eigenvalues gets an equal diagonal instead.
    """
    shape, band = t.shape, blocks.band(t.shape)
    is_second = size(m.diagonal(t, -1)) > 0
    below, above = band.eq(-1) & m.down(is_second, shape), band.eq(1) & m.across(is_second, shape)
    pairs, own = below | above, m.diagonal(t)
    is_paired = m.total(ops.convert(pairs, real(t).dtype), 1) > 0
    other = m.total(m.only(pairs, m.across(own, shape)), 1)
    in_row, in_column = (m.total(m.only(pairs, t), axis) for axis in (1, 0))
    a, d = ops.select(is_second, other, own), ops.select(is_second, own, other)
    b, c = ops.select(is_second, in_column, in_row), ops.select(is_second, in_row, in_column)

    cos, sin, first, second, splits = _turn_pair(a, b, c, d)
    main = ops.select(is_paired, ops.select(is_second, conjugate(cos), cos), 1)
    side = ops.select(is_second, sin, -conjugate(sin))
    turn = ops.select(band.eq(0), m.down(main, shape), m.only(pairs, m.down(side, shape)))
    back = conjugate(blocks.transposed(turn))
    t = m.only(~(below & m.down(splits, shape)), m.product(m.product(back, t), turn))
    values = ops.select(is_paired, ops.select(is_second, second, first), own)
    return [ops.select(band.eq(0), m.down(values, shape), t), m.product(back, zh)]


def _turn_pair(a: Value, b: Value, c: Value, d: Value) -> list[Value]:
    """Rotates [[a, b], [c, d]]. Gives the rotation's first column, the diagonal, and if c goes."""
    half = times(a - d, 0.5)
    scale = power_of_two_below(size(half) + sqrt(size(b)) * sqrt(size(c)))
    p = over(half, scale)
    discriminant = p * p + over(over(b, scale) * c, scale)
    if dtypes.is_complex(a.dtype):
        root = ops.apply("sqrt", discriminant)
        agreement = real(conjugate(p) * root)
        root = ops.select(ops.select(agreement.eq(0), split(root).im, agreement) < 0, -root, root)
    else:
        root = with_sign_of(sqrt(size(discriminant)), p)
    step = times(p + root, scale)
    cos, sin, _ = direction(step, c)
    second = d - ops.select(half.eq(0), step, quotient(c, nonzero(step)) * b)
    if dtypes.is_complex(a.dtype):
        return [cos, sin, d + step, second, full(a.shape, True, dtypes.BOOL)]

    splits, mean = discriminant >= 0, d + half
    double_cos, double_sin, _ = direction(size(b + c), with_sign_of(d - a, b + c))
    level_cos = sqrt((1 + double_cos) * 0.5)
    levelled = (level_cos, double_sin / (2 * level_cos), mean, mean)
    choices = zip((cos, sin, d + step, second), levelled, strict=True)
    return [*(ops.select(splits, x, y) for x, y in choices), splits]


def scaled_schur(a: Value) -> tuple[Value, Value, Value]:
    """Gives T, Z's adjoint, and whether they were found. Elements must be finite and near 1."""
    n = a.shape[1]
    packed, taus = condensed.hessenberg(a, steps=n - 1)
    zh = reflect(
        blocks.transposed(packed), taus, blocks.identity(a.shape, a.dtype), shift=1, adjoint=True
    )
    t, zh, unfinished = _iterate(packed, zh, sweeps=_SWEEPS_FOR_EACH_ROW * max(n, 10))
    t, zh = split_pairs(t, zh)
    if not dtypes.is_complex(a.dtype):  # Rounding may have made a levelled pair's eigenvalues real.
        t, zh = split_pairs(t, zh)
    return t, zh, unfinished.eq(0)


def finite_part(a: Value, scale: blocks.Scale) -> Value:
    """The scaled matrices, with zeros for those on which the iteration would never end."""
    return ops.select(ops.broadcast(scale.is_finite, a.shape, [0]), scale.remove(a), 0)


def schur(a: Value) -> list[Value]:
    scale = blocks.Scale(a)
    a = finite_part(a, scale)
    order = Reordering(a)
    t, zh, is_found = scaled_schur(order.apply(a))
    results = scale.restore(t), order.restore_rows(blocks.adjoint(zh))
    return [nan_unless(is_found & scale.is_finite, x) for x in results]
