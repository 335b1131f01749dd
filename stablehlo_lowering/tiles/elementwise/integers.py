"""Integer operations that the vector unit lacks: unsigned forms, shifts by a tile, bit counts."""

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise import floats
from stablehlo_lowering.tiles.elementwise.lanes import Lanes, exact, zero_extended
from stablehlo_lowering.tiles.loops import loop


def flip_top_bit(x: Tile) -> Tile:
    """Maps the unsigned order to the signed one, and back."""
    return x + (1 << x.bits - 1)


def fills_element(lanes: Lanes) -> bool:
    """Whether the type is unsigned, and so wide that large values look negative."""
    return lanes.dtype in (dtypes.U32, dtypes.U64)


def below(a: Tile, b: Tile) -> Tile:
    """a < b, unsigned."""
    return flip_top_bit(a) < flip_top_bit(b)


def unsigned_to_float(x: Tile) -> Tile:
    """Converts to f32 with one rounding."""
    if x.element == "i32":
        return x.shift_right_logical(16).to("f32") * 65536 + (x & 0xFFFF).to("f32")
    halved = x.shift_right_logical(1) | x & 1
    return (x < 0).select(halved.to("f32") * 2, x.to("f32"))


def _shift_count(count: Lanes) -> Tile:
    """The count, read as unsigned and limited to the type's width."""
    tile, bits = exact(count).tile, dtypes.bits(count.dtype)
    return (tile < 0).select(bits, tile.minimum(bits))


def _constant_count(count: Lanes) -> int:
    bits = dtypes.bits(count.dtype)
    return int(count.constant) if 0 <= int(count.constant) < bits else bits


def _left(x: Tile, count: Tile) -> Tile:
    """The count may equal the width."""
    within = count.minimum(x.bits - 1)
    if count.shape and x.element == "i32":  # 2^31 does not fit in i32, but its negative does.
        shifted = -x * (-floats.power_of_two(within)).to("i32")
    else:
        shifted = x << within
    return count.eq(x.bits).select(0, shifted)


def _right(x: Tile, count: Tile) -> Tile:
    """An arithmetic shift. The count may equal the width."""
    count = count.minimum(x.bits - 1)
    if not count.shape or x.element == "i64":
        return x >> count
    for step in 1, 2, 4, 8, 16:
        x = (count & step).eq(0).select(x, x >> step)
    return x


def shift_left(x: Lanes, count: Lanes) -> Tile:
    if count.constant is None:
        return _left(x.tile, _shift_count(count))
    known = _constant_count(count)
    return x.tile << known if known < x.tile.bits else x.tile * 0


def shift_right_arithmetic(x: Lanes, count: Lanes) -> Tile:
    spare = x.tile.bits - dtypes.bits(x.dtype)
    is_extended = not spare or (x.is_exact and dtypes.is_signed(x.dtype))
    tile = x.tile if is_extended else (x.tile << spare) >> spare
    if count.constant is None:
        return _right(tile, _shift_count(count))
    return tile >> min(_constant_count(count), tile.bits - 1)


def shift_right_logical(x: Lanes, count: Lanes) -> Lanes:
    return Lanes(_logical_right(x, count), x.dtype, is_exact=dtypes.is_unsigned(x.dtype))


def _logical_right(x: Lanes, count: Lanes) -> Tile:
    tile = zero_extended(x)
    is_positive = dtypes.bits(x.dtype) < tile.bits
    if count.constant is not None:
        known = _constant_count(count)
        if is_positive:
            return tile >> known
        return tile.shift_right_logical(known) if known < tile.bits else tile * 0
    limited = _shift_count(count)
    if is_positive:
        return _right(tile, limited)
    shifted = _right(tile.shift_right_logical(1), (limited - 1).maximum(0))
    return limited.eq(0).select(tile, shifted)


def count_ones(x: Tile) -> Tile:
    ones = (1 << x.bits) - 1
    x = x - ((x >> 1) & ones // 3)
    x = (x & ones // 5) + ((x >> 2) & ones // 5)
    x = (x + (x >> 4)) & ones // 17
    return (x * (ones // 255)) >> x.bits - 8


def bit_length(x: Tile) -> Tile:
    """The position of the highest set bit, counting from 1."""
    for step in range(x.bits.bit_length() - 1):
        x = x | x >> (1 << step)
    return count_ones(x)


def constant_power(x: Tile, exponent: int) -> Tile:
    """Raises integers or floats to a power. The exponent must be positive."""
    if exponent == 1:
        return x
    root = constant_power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def power(base: Lanes, exponent: Lanes) -> Tile:
    """The power wraps. With a negative exponent, any base but 1 and -1 gives 0."""
    x, n = exact(base).tile, exact(exponent).tile
    if exponent.constant is not None and int(exponent.constant) > 0:
        return constant_power(x, int(exponent.constant))

    def step(_: Tile, total: Tile, square: Tile, rest: Tile) -> list[Tile]:
        return [(rest & 1).eq(0).select(total, total * square), square * square, rest >> 1]

    carries = [v.splat(x.shape or n.shape) for v in (x.like(1), x, n)]
    total = loop(x.writer, (0, dtypes.bits(base.dtype), 1), step, carries)[0]
    if dtypes.is_unsigned(base.dtype):
        return total
    return ((n >= 0) | x.eq(1) | x.eq(-1)).select(total, 0)
