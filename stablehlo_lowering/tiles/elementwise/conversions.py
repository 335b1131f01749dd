"""`convert` and `bitcast_convert` between any two real types."""

import numpy as np

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.dtypes import BOOL, F32, F64, DType
from stablehlo_lowering.tiles import Tile
from stablehlo_lowering.tiles.elementwise.float64 import conversions as float64
from stablehlo_lowering.tiles.elementwise.float64.encoding import ONE, magnitude
from stablehlo_lowering.tiles.elementwise.integers import fills_element, unsigned_to_float
from stablehlo_lowering.tiles.elementwise.lanes import (
    Lanes,
    compute_element,
    each_lane,
    exact,
    narrow,
    storage,
    widen,
)
from stablehlo_lowering.tiles.tile import constant


def convert(x: Lanes, dtype: DType) -> Lanes:
    if x.dtype == dtype:
        return x
    if x.dtype == F64:
        return _from_float64(x, dtype)
    if dtype == F64:
        return Lanes(_to_float64(x), dtype)
    if dtype == BOOL:
        return Lanes(exact(x).tile.ne(0), dtype)
    if dtypes.is_float(dtype):
        is_held = x.dtype.itemsize == 1 and dtype.itemsize > 1 and not dtypes.is_float(x.dtype)
        return exact(Lanes(_to_f32(exact(x)), dtype, is_exact=is_held))
    if dtypes.is_float(x.dtype):
        return Lanes(_truncate(exact(x), dtype), dtype)
    if dtypes.bits(dtype) <= dtypes.bits(x.dtype):
        return Lanes(x.tile.to(compute_element(dtype)), dtype, is_exact=False)
    fits = not dtypes.is_signed(x.dtype) or dtypes.is_signed(dtype)
    return Lanes(_extend(exact(x), dtype), dtype, is_exact=fits)


def bitcast(x: Lanes, dtype: DType) -> Lanes:
    if dtypes.is_integer(x.dtype) and dtypes.is_integer(dtype):
        return Lanes(x.tile, dtype, is_exact=False, stored=x.stored)
    return widen(narrow(x).bitcast(storage(dtype)), dtype)


def _extend(x: Lanes, dtype: DType) -> Tile:
    element = compute_element(dtype)
    tile = (x.tile.to("i32") if x.dtype == BOOL else x.tile).to(element)
    return tile & 0xFFFFFFFF if x.dtype == dtypes.U32 and element == "i64" else tile


def _to_f32(x: Lanes) -> Tile:
    if x.dtype == dtypes.U8 and x.stored is not None and x.stored.shape:
        return x.stored.unsigned_byte_to("f32")
    return unsigned_to_float(x.tile) if fills_element(x) else x.tile.to("f32")


def _to_float64(x: Lanes) -> Tile:
    if dtypes.is_float(x.dtype):
        return each_lane(float64.from_f32, [x], "i64")
    if x.dtype == BOOL:
        return x.tile.select(constant(x.tile.writer, ONE, "i64"), 0)

    def lane(n: Tile) -> Tile:
        return float64.from_integer(_extend(Lanes(n, x.dtype), dtypes.I64), x.dtype)

    return each_lane(lane, [x], "i64")


def _from_float64(x: Lanes, dtype: DType) -> Lanes:
    element = compute_element(dtype)

    def lane(bits: Tile) -> Tile:
        if dtypes.is_float(dtype):
            return float64.to_f32(bits, to_odd=dtype != F32)
        if dtype == BOOL:
            return magnitude(bits).ne(0)
        return float64.to_integer(bits, dtype).to(element)

    return exact(Lanes(each_lane(lane, [x], element), dtype, is_exact=not dtypes.is_float(dtype)))


def _truncate(x: Lanes, dtype: DType) -> Tile:
    """Saturates, and gives 0 for NaN. The hardware never sees a value out of range."""
    tile, element = x.tile, compute_element(dtype)
    highest, bits = dtypes.highest(dtype), dtypes.bits(dtype)
    top = highest if bits < 32 else float(np.nextafter(np.float32(highest), np.float32(0)))
    clamped = tile.eq(tile).select(tile, 0).maximum(dtypes.lowest(dtype)).minimum(top)
    if bits < 32:
        return clamped.to(element)
    if dtypes.is_unsigned(dtype):
        clamped = (clamped < 2.0 ** (bits - 1)).select(clamped, clamped - 2.0**bits)
    return (tile > top).select(highest, clamped.to(element))
