"""A complex array as two real ones, its planes.

During legalization a complex value is the result of a "complex" operation on its planes. Whatever
reads it takes the planes instead, so that operation ends up dead. Only a region's parameters have
no planes yet; the region is traced again, on planes, with the operation that holds it.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import DType
from stablehlo_lowering.ir.graph import Type, Value, emit, full


class Planes(NamedTuple):
    re: Value
    im: Value


def part_dtype(dtype: DType) -> DType:
    return {dtypes.C64: dtypes.F32, dtypes.C128: dtypes.F64}.get(dtype, dtype)


def part_type(type_: Type) -> Type:
    return Type(type_.shape, part_dtype(type_.dtype))


def split(z: Value) -> Planes:
    """A real array has an imaginary plane of zeros."""
    if not dtypes.is_complex(z.dtype):
        return Planes(z, full(z.shape, 0, z.dtype))
    if (op := z.made_by("complex")) is not None:
        return Planes(*op.operands)
    return Planes(*(emit("plane", (z,), part_type(z.type), index=index) for index in (0, 1)))


def join(re: Value, im: Value) -> Value:
    dtype = dtypes.C128 if re.dtype == dtypes.F64 else dtypes.C64
    return emit("complex", (re, im), Type(re.shape, dtype))


def flatten(values: Iterable[Value]) -> list[Value]:
    """Puts its two planes in the place of each complex value."""
    return [x for z in values for x in (split(z) if dtypes.is_complex(z.dtype) else (z,))]


def flat_types(types: Iterable[Type]) -> list[Type]:
    return [part_type(x) for x in types for _ in range(1 + dtypes.is_complex(x.dtype))]


def unflatten(values: Iterable[Value], types: Iterable[Type]) -> list[Value]:
    rest = iter(values)
    return [
        join(next(rest), next(rest)) if dtypes.is_complex(x.dtype) else next(rest) for x in types
    ]


def interleaved_type(type_: Type) -> Type:
    """The real array that has the same bytes in memory."""
    is_complex = dtypes.is_complex(type_.dtype)
    return Type((*type_.shape, 2), part_dtype(type_.dtype)) if is_complex else type_


def interleave(z: Value) -> Value:
    return ops.stack(split(z), z.rank) if dtypes.is_complex(z.dtype) else z


def deinterleave(x: Value, type_: Type) -> Value:
    return join(*ops.unstack(x, x.rank - 1)) if dtypes.is_complex(type_.dtype) else x
