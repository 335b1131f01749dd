"""Exact integer division, with XLA's answers where C has none.

x / 0 is -1 and x % 0 is x. The lowest value divided by -1 is itself, with remainder 0.
"""

from collections.abc import Callable

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise.integers import below, fills_element, unsigned_to_float
from stablehlo_lowering.tiles.elementwise.lanes import Lanes, exact
from stablehlo_lowering.tiles.loops import lanewise

# Outweighs the rounding errors of an f32 quotient, so that it never exceeds the true one.
_UNDERESTIMATE = 1 - 2**-20


def quotient(x: Lanes, y: Lanes) -> Tile:
    a, b = exact(x).tile, exact(y).tile
    if (count := _exponent_of_two(y)) is not None:
        if dtypes.is_unsigned(x.dtype):
            return a.shift_right_logical(count)
        return (a + ((a >> a.bits - 1) & (1 << count) - 1)) >> count
    divide = _divider(a.element == "i32" and bool(a.shape or b.shape), fills_element(x))
    if y.constant is not None and int(y.constant) != 0:
        return divide(a, b)
    return b.eq(0).select(-1, divide(a, b.eq(0).select(1, b)))


def remainder(x: Lanes, y: Lanes) -> Tile:
    if dtypes.is_unsigned(x.dtype) and (count := _exponent_of_two(y)) is not None:
        return x.tile & (1 << count) - 1
    return x.tile - quotient(x, y) * y.tile


def _exponent_of_two(y: Lanes) -> int | None:
    divisor = 0 if y.constant is None else int(y.constant)
    return divisor.bit_length() - 1 if divisor > 0 and divisor.bit_count() == 1 else None


def _divider(on_vector_unit: bool, unsigned: bool) -> Callable[[Tile, Tile], Tile]:
    if on_vector_unit:
        return _vector_unsigned if unsigned else _vector_signed
    return lambda a, b: lanewise(_scalar_unsigned if unsigned else _scalar_signed, a, b)


def _scalar_signed(a: Tile, b: Tile) -> Tile:
    return b.eq(-1).select(-a, a // b.eq(-1).select(1, b))


def _scalar_unsigned(a: Tile, b: Tile) -> Tile:
    """Half the dividend is not negative, so signed division gives all but the last bit."""
    is_huge = b < 0
    estimate = is_huge.select(0, (a.shift_right_logical(1) // is_huge.select(1, b)) << 1)
    return below(a - estimate * b, b).select(estimate, estimate + 1)


def _vector_signed(a: Tile, b: Tile) -> Tile:
    """Two f32 estimates leave less than twice the divisor. Magnitudes may reach 2^31."""
    signs = ((a >> 31) | 1) * ((b >> 31) | 1)
    inverse = _UNDERESTIMATE / abs(b.to("f32"))
    first = (abs(a.to("f32")) * inverse).to("i32")
    rest = abs(a) - first * abs(b)
    second = (abs(rest.to("f32")) * inverse).to("i32")
    excess = rest - second * abs(b) - abs(b)
    return (first + second + 1 + (excess >> 31)) * signs


def _vector_unsigned(a: Tile, b: Tile) -> Tile:
    inverse = _UNDERESTIMATE / unsigned_to_float(b)
    first = (unsigned_to_float(a) * (inverse * 0.5)).to("i32") << 1
    estimate = first + (unsigned_to_float(a - first * b) * inverse).to("i32")
    return below(a - estimate * b, b).select(estimate, estimate + 1)
