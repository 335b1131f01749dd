"""Large float64 matrix products, as exact int8 products on the cube, after Ozaki's scheme.

Each row becomes 62-bit integers that share the exponent of its largest element, and each of those
is eight signed bytes, its digits. The products of digits are summed by their place, of which the
highest eight are kept. A kernel then rounds those sums to float64. Where the elements that matter
are far below their rows' largest, and so have lost bits, it computes that result term by term.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import F64, I8, I32, I64
from stablehlo_lowering.ir.graph import Type, Value
from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.target.chips import LONGEST_ROW
from stablehlo_lowering.tiles import Buffer, KernelBuilder, Tile
from stablehlo_lowering.tiles.elementwise.float64 import arithmetic
from stablehlo_lowering.tiles.elementwise.float64.encoding import (
    LOWEST_EXPONENT,
    SPARE_BITS,
    Wide,
    pack,
)
from stablehlo_lowering.tiles.elementwise.float64.fixed_point import joined

_DIGITS = 8
_FRACTION_BITS = 52
_WIDTH = 62
_EVERY_TOP_BIT = 0x8080808080808080 - (1 << 64)
_LONGEST_SUM = LONGEST_ROW // _DIGITS

# Smaller products are done term by term before the digits would be cut, and compile sooner.
_FEWEST_TERMS, _SHORTEST_SIDE = 1 << 18, 6
_NOT_FINITE = 0x7FF  # The scale of a row that holds an infinity or a NaN.
# The exponent of the lowest place that is kept, without the scales of the two rows.
_LOWEST_PLACE = 2 * (LOWEST_EXPONENT - 1 - SPARE_BITS) + 8 * (_DIGITS - 1)
# Cut bits and dropped places change a term by less than 2^66, and a product of sizes counts 2^110.
# So from this sum of sizes on, a term's error is below one rounding of the sum of magnitudes.
_SUFFICIENT_SIZE = 1 << 66 + 53 - 110


class _Rows(NamedTuple):
    scales: Value  # Each row's largest exponent field.
    digits: Value  # The bytes of an int64.
    sizes: Value  # Each magnitude's first seven bits, and then whether it is not zero.


def suits_cube(lhs: Value, rhs: Value) -> bool:
    sides = *lhs.shape[1:], rhs.shape[1]
    return lhs.size * rhs.shape[1] >= _FEWEST_TERMS and min(sides) >= _SHORTEST_SIDE


def product_on_cube(lhs: Value, rhs: Value) -> Value:
    """[B, M, K] times [B, N, K], in float64."""
    (batch, rows, depth), columns = lhs.shape, rhs.shape[1]
    if rows > columns:  # The left operand is copied for each place, so it should be the smaller.
        return ops.transpose(product_on_cube(rhs, lhs), (0, 2, 1))
    if (parts := ceil_divide(depth, _LONGEST_SUM)) > 1:
        partial = product_on_cube(_in_parts(lhs, parts), _in_parts(rhs, parts))
        return ops.reduce(ops.reshape(partial, (parts, batch, rows, columns)), "add", [0])

    a, b = _cut(lhs), _cut(rhs)
    # Against its reverse, moved on by n digits, a number's digits meet those of the nth place.
    backwards = _reversed_bytes(a.digits)
    by_place = ops.concatenate([backwards << 8 * n for n in range(_DIGITS)], 1)
    sums = _int8_product(_as_bytes(by_place), _as_bytes(b.digits))
    operands = sums, _int8_product(a.sizes, b.sizes), a.scales, b.scales, lhs, rhs

    result, lanes = Type((batch, rows, columns), F64), bucket(columns, 64, 256)
    return ops.call_kernel(_Rounding(batch, rows, columns, depth, lanes), operands, [result])[0]


def _in_parts(x: Value, parts: int) -> Value:
    """Parts of the contracted axis, as further batches."""
    stack = ops.split_axis(ops.pad(x, 0, (0, 0, 0), (0, 0, -x.shape[2] % parts)), 2, parts)
    return ops.reshape(stack, (parts * x.shape[0], *stack.shape[2:]))


def _cut(x: Value) -> _Rows:
    bits = ops.bitcast(x, I64)
    size = bits & (1 << 63) - 1
    field = ops.convert(size >> _FRACTION_BITS, I32).maximum(1)
    scales = ops.reduce(field, "maximum", [2])
    significand = size - (ops.convert(field - 1, I64) << _FRACTION_BITS)
    below = ops.convert(ops.broadcast(scales, x.shape, (0, 1)) - field, I64)
    whole = (significand << _WIDTH - _FRACTION_BITS - 1) >> below
    signed = ops.select(bits < 0, -whole, whole)
    sizes = [ops.convert(part, I8) for part in (whole >> _WIDTH - 7, size.minimum(1))]
    # Adding 128 to each byte carries as signed digits need, and the exclusive or takes it back.
    return _Rows(scales, (signed + _EVERY_TOP_BIT) ^ _EVERY_TOP_BIT, ops.concatenate(sizes, 0))


def _reversed_bytes(x: Value) -> Value:
    for width, mask in (8, 0x00FF00FF00FF00FF), (16, 0x0000FFFF0000FFFF), (32, 0xFFFFFFFF):
        x = (x & mask) << width | (x >> width) & mask
    return x


def _as_bytes(x: Value) -> Value:
    return ops.reinterpret(x, (*x.shape[:2], x.shape[2] * _DIGITS), I8)


def _int8_product(lhs: Value, rhs: Value) -> Value:
    """In the form that `passes/quantised` gives to the library."""
    space = (*lhs.shape[:2], *rhs.shape[1:])
    lhs = ops.broadcast(ops.convert(lhs, I32), space, (0, 1, 3))
    return ops.reduce(lhs * ops.broadcast(ops.convert(rhs, I32), space, (0, 2, 3)), "add", [3])


@dataclass(frozen=True)
class _Rounding:
    """`sums` is [batch, place, rows, columns], and `sizes` is [2, batch, rows, columns]."""

    name: ClassVar[str] = "float64_product"
    batch: int
    rows: int
    columns: int
    depth: int
    lanes: int

    def write(self, k: KernelBuilder, *buffers: Buffer) -> None:
        sums, sizes, row_scales, column_scales, lhs, rhs, result = buffers
        strips = ceil_divide(self.columns, self.lanes)
        rows, columns, depth = map(k.size, (self.rows, self.columns, self.depth))
        batch, strip_count = k.size(self.batch), k.size(strips)
        area = rows * columns

        def run(task: Tile) -> None:
            row, left = task // strip_count, task % strip_count * self.lanes
            count = (columns - left).minimum(self.lanes)
            corner, matrix = row * columns + left, row // rows
            first_column = matrix * columns + left

            def load(buffer: Buffer, offset: Tile, planes: int, pitch: Tile) -> Tile:
                return buffer.load(offset, (planes, self.lanes), (pitch, 1), (planes, count))

            places = load(sums, corner + matrix * area * (_DIGITS - 1), _DIGITS, area)
            bounds = load(sizes, corner, 2, batch * area)
            scales = column_scales.load(first_column, (self.lanes,), extent=[count])
            row_scale = row_scales.read(row)

            def lane(i: Tile) -> Tile:
                is_coarse = (bounds[0, i] < _SUFFICIENT_SIZE) & bounds[1, i].ne(0)
                is_unsure = is_coarse | row_scale.maximum(scales[i]).eq(_NOT_FINITE)

                def add_term(at: Tile, total: Tile) -> list[Tile]:
                    a, b = lhs.read(row * depth + at), rhs.read((first_column + i) * depth + at)
                    return [arithmetic.add(total, arithmetic.multiply(a, b))]

                rounded = _rounded([places[n, i] for n in range(_DIGITS)], row_scale + scales[i])
                start = is_unsure.select(0, rounded)
                return k.loop(0, is_unsure.select(depth, 0).likely(0), add_term, [start])[0]

            result.store(k.tabulate((self.lanes,), "i64", lane, [count]), corner, extent=[count])

        k.spread(self.batch * self.rows * strips, run)


def _rounded(places: Sequence[Tile], scale: Tile) -> Tile:
    low, high = (
        (((d.to("i64") << 8) + c.to("i64")) << 16) + (b.to("i64") << 8) + a.to("i64")
        for a, b, c, d in (places[:4], places[4:])
    )
    exponent = scale.to("i64") + _LOWEST_PLACE
    return pack(joined(Wide(high + (low >> 32), exponent + 32), Wide(low & 0xFFFFFFFF, exponent)))
