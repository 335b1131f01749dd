"""Reductions along a tile's axis, and the regions that say how elements combine or compare."""

from collections.abc import Sequence
from typing import cast

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import BOOL, F64
from stablehlo_lowering.ir.graph import Graph
from stablehlo_lowering.tiles import KernelBuilder
from stablehlo_lowering.tiles.elements import Reduction
from stablehlo_lowering.tiles.elementwise import ordering
from stablehlo_lowering.tiles.elementwise.float64 import operations as float64
from stablehlo_lowering.tiles.elementwise.lanes import Lanes, literal
from stablehlo_lowering.tiles.elementwise.table import OPERATIONS, apply


def reduce(lanes: Lanes, kind: str, axis: int) -> Lanes:
    """One of `ops.REDUCTIONS`, over every lane of the axis: mask the padding first."""
    if lanes.dtype == F64:
        return float64.reduce(lanes, kind, axis)
    name = cast(Reduction, kind)
    if lanes.dtype == BOOL:
        name = "maximum" if kind in ("add", "maximum", "or") else "minimum"
        return Lanes(lanes.tile.to("f32").reduce(name, axis).ne(0), BOOL)
    if kind in ("maximum", "minimum"):
        return ordering.extreme(lambda tile: tile.reduce(name, axis), lanes)
    return Lanes(lanes.tile.reduce(name, axis), lanes.dtype, is_exact=False)


def evaluate(k: KernelBuilder, graph: Graph, arguments: Sequence[Lanes]) -> list[Lanes]:
    """Runs a region of single elements on tiles or scalars. A result may be a scalar either way."""
    values = dict(zip(graph.parameters, arguments, strict=True))
    # A plain sum or product accumulates in f32, as a reduction does.
    marks = {"unrounded": ops.reduction_kind(graph) is not None}
    for op in graph.ops:
        operands = [values[x] for x in op.operands]
        if [x.size for x in op.results] != [1]:
            raise op.unsupported("a reducer or comparator may only work on single elements")
        if op.name in OPERATIONS:
            values[op.result] = apply(op.name, operands, op.result.dtype, op.attrs | marks)
        elif op.name in ("view", "reshape"):
            values[op.result] = operands[0]
        elif op.name == "constant":
            values[op.result] = literal(k.writer, ops.splat_value(op.result))
        else:
            raise op.unsupported("a reducer or comparator may only hold elementwise operations")
    return [values[x] for x in graph.results]
