"""Fourier transforms of any length, in n log n time.

Cooley and Tukey's factoring, with radices so large that each stage is one real matrix product,
which is the work that the chip is fastest at. A length without a small factor becomes a
convolution, by Bluestein's chirp. The tables of roots are worked out in float64. Short real rows
are folded in half, and take a single stage.

In complex128 a product is no faster than its operations, so the radices are as small as can be.
"""

import math
import operator

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.complex.planes import join, split
from stablehlo_lowering.ir.dtypes import F64
from stablehlo_lowering.ir.graph import Op, Rules, Type, Value, constant, full
from stablehlo_lowering.ir.sizes import ceil_divide, ceil_power
from stablehlo_lowering.passes.legalize.dot import contract

RULES = Rules()

_LARGEST_RADIX = 128
_LONGEST_FOLDED = 1024  # Up to here, one product beats the passes over memory of two stages.
_BUTTERFLY = 4  # The longest transform that needs no multiplication.
_FORWARD, _INVERSE = -1, 1  # The sign of the exponent.


@RULES.rule("stablehlo.fft")
def _fft(op: Op) -> Value:
    (z,), kind, lengths = op.operands, op["fft_type"], op["fft_length"]
    if not z.size:
        return full(op.result.shape, 0, op.result.dtype)
    *others, last = range(z.rank - len(lengths), z.rank)
    sign = _FORWARD if kind in ("FFT", "RFFT") else _INVERSE
    is_short = 1 < lengths[-1] <= _LONGEST_FOLDED and split(z).re.dtype == dtypes.F32
    if kind == "RFFT" and is_short:
        z = _folded_forward(z)
    elif kind != "IRFFT":
        z = _along(join(*split(z)), last, sign, op.result.shape[last])
    for axis in others:
        z = _along(z, axis, sign, z.shape[axis])
    if kind == "IRFFT":
        z = _with_real_ends(z, lengths[-1])
    if kind == "IRFFT" and is_short:
        return _folded_inverse(z, lengths[-1], 1 / math.prod(lengths))
    if kind == "IRFFT":
        z = _along(_with_negative_frequencies(z, lengths[-1]), last, sign, lengths[-1])
    if sign == _INVERSE:
        z = join(*(x * (1 / math.prod(lengths)) for x in split(z)))
    return ops.convert(z, op.result.dtype)


def _with_real_ends(z: Value, length: int) -> Value:
    """A frequency that is its own negative has no imaginary part, whatever is given for it."""
    re, im = split(z)
    frequency = ops.iota(z.shape, z.rank - 1)
    is_real = frequency.eq(0) if length % 2 else frequency.eq(0) | frequency.eq(length // 2)
    return join(re, ops.select(is_real, 0, im))


def _folded_forward(x: Value) -> Value:
    """Transforms real rows. Samples j and n - j have the same cosines and opposite sines."""
    n, last = x.shape[-1], x.rank - 1
    half = n // 2
    roots = _roots(np.outer(np.arange(1, half + 1), np.arange(half + 1)), n, _FORWARD)
    roots[-1] /= 2 - n % 2  # The middle sample is its own partner.
    early = ops.slice_axis(x, last, 1, half + 1)
    late = ops.reverse(ops.slice_axis(x, last, n - half, n), [last])
    re, im = _two_products(early + late, early - late, roots)
    return join(re + ops.broadcast(ops.slice_axis(x, last, 0, 1), re.shape, range(x.rank)), im)


def _folded_inverse(z: Value, n: int, scale: float) -> Value:
    """Transforms back to real rows of `n`. Each frequency also stands for its negative."""
    last, places = z.rank - 1, np.arange(n // 2 + 1)
    counts = np.where(2 * places % n == 0, 1, 2)
    roots = _roots(np.outer(places, places), n, _FORWARD) * counts[:, None]
    even, odd = (x * scale for x in _two_products(*split(z), roots))
    late = ops.reverse(ops.slice_axis(even - odd, last, 1, n - n // 2), [last])
    return ops.concatenate([even + odd, late], last)


def _two_products(a: Value, b: Value, roots: np.ndarray) -> list[Value]:
    """The rows of `a` times the real part of a matrix, and of `b` times its imaginary part."""
    depth, width = roots.shape
    rows = ops.stack([ops.reshape(x, (x.size // depth, depth)) for x in (a, b)], 0)
    matrices = constant(np.stack([roots.real, roots.imag]).astype(dtypes.F32))
    both = ops.matmul(rows, matrices, dtypes.F32)
    return ops.unstack(ops.reshape(both, (2, *a.shape[:-1], width)), 0)


def _with_negative_frequencies(z: Value, length: int) -> Value:
    last = z.rank - 1
    re, im = split(ops.reverse(ops.slice_axis(z, last, 1, length - length // 2), [last]))
    return ops.concatenate([z, join(re, -im)], last)


def _along(z: Value, axis: int, sign: int, count: int) -> Value:
    order = [*range(axis), *range(axis + 1, z.rank), axis]
    moved = ops.transpose(z, order)
    rows = _transform(ops.reshape(moved, (z.size // z.shape[axis], z.shape[axis])), sign, count)
    rows = ops.reshape(ops.slice_axis(rows, 1, 0, count), (*moved.shape[:-1], count))
    return ops.transpose(rows, np.argsort(order).tolist())


def _transform(z: Value, sign: int, count: int) -> Value:
    """Transforms each row of a matrix, unscaled. Results after the first `count` may be missing."""
    rows, n = z.shape
    radices = [radix for radix in range(2, _LARGEST_RADIX + 1) if n % radix == 0]
    if n > 1 and not radices:
        return _by_chirp(z, sign)
    radix = _best_radix(n, radices, z.dtype)
    if radix == n:
        return _direct(z, sign, count)
    rest = n // radix

    columns = _direct(_regrouped(z, radix, rest, radix), sign, radix)
    twiddles = _roots(np.outer(np.arange(rest), np.arange(radix)).ravel(), n, sign)
    twiddled = _times(ops.reshape(columns, (rows, n)), twiddles)
    spectra = _transform(_regrouped(twiddled, rest, radix, rest), sign, ceil_divide(count, radix))
    return _regrouped(spectra, radix, spectra.shape[1], radix * spectra.shape[1])


def _best_radix(n: int, radices: list[int], dtype: dtypes.DType) -> int:
    if dtype == dtypes.C128:
        return _BUTTERFLY if _BUTTERFLY in radices else min(radices, default=n)
    if n <= _LARGEST_RADIX:
        return n
    even_share = n ** (1 / math.ceil(math.log(n - 1, _LARGEST_RADIX)))
    return next((radix for radix in radices if radix >= even_share - 1e-6), radices[-1])


def _regrouped(z: Value, height: int, width: int, row_length: int) -> Value:
    """Transposes each run of height * width elements, and cuts the whole into new rows."""
    matrices = ops.reshape(z, (z.size // (height * width), height, width))
    return ops.reshape(ops.transpose(matrices, (0, 2, 1)), (z.size // row_length, row_length))


def _direct(z: Value, sign: int, count: int) -> Value:
    rows, n = z.shape
    if n == 1:
        return z
    if z.dtype == dtypes.C128 and _BUTTERFLY % n == 0:
        return _butterfly([ops.slice_axis(z, 1, i, i + 1) for i in range(n)], sign)
    roots = _roots(np.outer(np.arange(n), np.arange(count)), n, sign)
    matrix = np.block([[roots.real, roots.imag], [-roots.imag, roots.real]])
    re, im = split(z)
    is_real = ops.splat_value(im) == 0
    planes, matrix = (re, matrix[:n]) if is_real else (ops.concatenate([re, im], 1), matrix)
    if z.dtype == dtypes.C64:
        product = ops.matmul(planes, constant(matrix.astype(dtypes.F32)), dtypes.F32)
    else:
        product = contract(planes, constant(matrix.T), Type((rows, 2 * count), F64), ([1], [1]))
    return join(*(ops.slice_axis(product, 1, i, i + count) for i in (0, count)))


def _butterfly(columns: list[Value], sign: int) -> Value:
    if len(columns) == 2:
        a, b = columns
        return ops.concatenate([a + b, a - b], 1)
    a, b, c, d = columns
    re, im = split(b - d if sign == _INVERSE else d - b)
    even, odd = (a + c, a - c), (b + d, join(-im, re))
    return ops.concatenate([*map(operator.add, even, odd), *map(operator.sub, even, odd)], 1)


def _by_chirp(z: Value, sign: int) -> Value:
    """As 2jk = j^2 + k^2 - (k - j)^2, the transform is a convolution between two products."""
    n = z.shape[1]
    padded = ceil_power(2 * n - 1)
    chirp = _roots(np.arange(n) ** 2, 2 * n, sign)
    response = np.concatenate([chirp, np.zeros(padded - 2 * n + 1), chirp[:0:-1]]).conj()
    spectrum = _transform(ops.pad(_times(z, chirp), 0, (0, 0), (0, padded - n)), _FORWARD, padded)
    convolved = _transform(_times(spectrum, np.fft.fft(response) / padded), _INVERSE, n)
    return _times(ops.slice_axis(convolved, 1, 0, n), chirp)


def _roots(powers: np.ndarray, order: int, sign: int) -> np.ndarray:
    """Roots of unity. Angles count from the nearest axis, so they are small, and 0 on an axis."""
    quarters, rest = np.divmod(4 * (sign * powers % order) + order // 2, order)
    return np.array([1, 1j, -1, -1j])[quarters % 4] * np.exp(
        0.5j * np.pi * (rest - order // 2) / order
    )


def _times(z: Value, row: np.ndarray) -> Value:
    return z * ops.broadcast(constant(row.astype(z.dtype)), z.shape, [1])
