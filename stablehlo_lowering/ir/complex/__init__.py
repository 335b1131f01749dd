"""Rules for operations that touch complex arrays, which see them before any other rule does.

An operation with no rule here goes to its usual one, and what that emits comes back here.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.complex import functions as complex_functions
from stablehlo_lowering.ir.complex import planes
from stablehlo_lowering.ir.complex.planes import (
    flat_types,
    flatten,
    join,
    part_type,
    split,
    unflatten,
)
from stablehlo_lowering.ir.graph import (
    Graph,
    Op,
    Rules,
    Type,
    Value,
    constant,
    replay,
    rewrite,
    trace,
)

RULES = Rules()

COMPLEX = Rules()


def is_among(values: Sequence[Value]) -> bool:
    return any(dtypes.is_complex(x.dtype) for x in values)


def rewrite_program(graph: Graph, rules: Rules) -> Graph:
    """`rewrite`, for a graph whose complex parameters and results are interleaved in memory."""
    if not is_among((*graph.parameters, *graph.results)):
        return rewrite(graph, rules)
    types = [x.type for x in graph.parameters]

    def on_real_arrays(*xs: Value) -> list[Value]:
        return [planes.interleave(z) for z in graph(*map(planes.deinterleave, xs, types))]

    real = trace(on_real_arrays, map(planes.interleaved_type, types), rules)

    def retyped(xs: Sequence[Value], models: Sequence[Value]) -> list[Value]:
        pairs = zip(xs, models, strict=True)
        return [x if x.type == y.type else ops.reinterpret(x, *y.type) for x, y in pairs]

    return trace(lambda *zs: retyped(real(*retyped(zs, real.parameters)), graph.results), types)


@RULES.rule("stablehlo.complex")
def _complex(op: Op) -> Value:
    return join(*op.operands)


@RULES.rule("stablehlo.real", "stablehlo.imag")
def _part(op: Op) -> Value:
    return split(op.operands[0])[op.name == "stablehlo.imag"]


@COMPLEX.rule("complex")
def _keep(op: Op) -> None:
    return None


@COMPLEX.rule("plane")
def _plane(op: Op) -> Value | None:
    return split(op.operands[0])[op["index"]] if op.operands[0].made_by("complex") else None


@COMPLEX.rule("constant")
def _constant(op: Op) -> Value:
    array = np.frombuffer(op["data"], op.result.dtype).reshape(op.result.shape)
    return join(constant(array.real), constant(array.imag))


@COMPLEX.rule(*complex_functions.FUNCTIONS)
def _function(op: Op) -> Value:
    return join(*complex_functions.FUNCTIONS[op.name](*map(split, op.operands)))


@COMPLEX.rule("abs")
def _abs(op: Op) -> Value:
    return complex_functions.magnitude(split(op.operands[0]))


@COMPLEX.rule("compare")
def _compare(op: Op) -> Value:
    z, w = map(split, op.operands)
    return complex_functions.compare(z, w, op["direction"])


@COMPLEX.rule("convert")
def _convert(op: Op) -> Value:
    z, dtype = split(op.operands[0]), op.result.dtype
    if dtypes.is_complex(dtype):
        return join(*(ops.convert(x, planes.part_dtype(dtype)) for x in z))
    return z.re.ne(0) | z.im.ne(0) if dtype == dtypes.BOOL else ops.convert(z.re, dtype)


@COMPLEX.rule("bitcast_convert", "reinterpret")
def _reinterpret(op: Op) -> Value:
    (x,), type_ = op.operands, op.result.type
    if x.type == type_:
        return x
    parts = ops.reinterpret(planes.interleave(x), *planes.interleaved_type(type_))
    return planes.deinterleave(parts, type_)


def _on_each_plane(op: Op, regions: Sequence[Sequence[Graph]] = ((), ())) -> Value:
    def on_plane(index: int) -> Value:
        operands = [split(x)[index] if dtypes.is_complex(x.dtype) else x for x in op.operands]
        return replay(op, operands, [part_type(op.result.type)], regions[index])[0]

    return join(on_plane(0), on_plane(1))


COMPLEX.rule("select", "view", "reshape", "lookup", "update", "join")(_on_each_plane)


@COMPLEX.rule("reduction")
def _reduction(op: Op) -> Value:
    assert op["kind"] == "add", "`_combine` gives any other reduction to the planes' own rules"
    return _on_each_plane(op)


def _variadic(op: Op) -> list[Value]:
    """These operations take any number of arrays, so each plane can be one of them."""
    regions = [_on_planes(region) for region in op.regions]
    return unflatten(replay(op, flatten(op.operands), flat_types(op.types), regions), op.types)


COMPLEX.rule("while", "repeat", "case", "fold", "barrier")(_variadic)


@COMPLEX.rule("stablehlo.sort")
def _sort(op: Op) -> list[Value]:
    """A comparator takes each operand's left and right element side by side."""
    types = [Type((), x.dtype) for x in op.operands]

    def less(*planes: Value) -> list[Value]:
        pairs = zip(unflatten(planes[::2], types), unflatten(planes[1::2], types), strict=True)
        return op.regions[0](*(x for pair in pairs for x in pair))

    comparator = trace(less, [x for x in flat_types(types) for _ in range(2)])
    return unflatten(replay(op, flatten(op.operands), flat_types(op.types), [comparator]), op.types)


def _on_planes(region: Graph) -> Graph:
    types = [x.type for x in region.parameters]
    return trace(lambda *xs: flatten(region(*unflatten(xs, types))), flat_types(types))


@COMPLEX.rule("stablehlo.reduce", "stablehlo.reduce_window", "stablehlo.scatter")
def _combine(op: Op) -> list[Value]:
    """A combiner that keeps the planes apart, as a sum does, lets each take the fast paths."""
    if len(op.results) == 1:
        combiner = _on_planes(op.regions[0])
        re, im = (_half(combiner, index) for index in (0, 1))
        if re and im:
            return [_on_each_plane(op, [[re], [im]])]
    return _variadic(op)


def _half(combiner: Graph, index: int) -> Graph | None:
    """The function of one plane of the parameters that gives that plane of the result, if any."""
    half = trace(lambda *xs: [combiner(*xs)[index]], [x.type for x in combiner.parameters])
    used = {*half.results, *(x for op in half.ops for x in op.operands)}
    if used.isdisjoint(half.parameters[1 - index :: 2]):
        return Graph(half.parameters[index::2], half.ops, half.results)
    return None


@COMPLEX.rule(
    "stablehlo.all_gather",
    "stablehlo.all_to_all",
    "stablehlo.collective_permute",
    "stablehlo.collective_broadcast",
    "stablehlo.all_reduce",
    "stablehlo.reduce_scatter",
    "step",
)
def _in_memory(op: Op) -> list[Value]:
    """These operations work on interleaved arrays, whose new last axis no attribute mentions."""
    reducers = [_half(_on_planes(region), 0) for region in op.regions]
    sums = [x for x in reducers if x is not None and ops.reduction_kind(x) == "add"]
    if len(sums) < len(reducers):
        raise op.unsupported("a sum is the only reduction of complex arrays across devices")
    operands = [planes.interleave(x) for x in op.operands]
    results = replay(op, operands, [planes.interleaved_type(x) for x in op.types], sums)
    return list(map(planes.deinterleave, results, op.types))


@COMPLEX.rule("stablehlo.dot_general", "stablehlo.dot", "stablehlo.convolution", "matmul")
def _bilinear(op: Op) -> Value:
    if not dtypes.is_complex(op.result.dtype):
        dtype = dtypes.C128 if op.result.dtype == dtypes.F64 else dtypes.C64
        (whole,) = replay(op, op.operands, [op.result.type._replace(dtype=dtype)])
        return ops.convert(whole, op.result.dtype)
    type_ = part_type(op.result.type)

    def product(x: Value, y: Value) -> Value:
        return replay(op, [ops.convert(x, type_.dtype), ops.convert(y, type_.dtype)], [type_])[0]

    (a, b), (c, d) = map(split, op.operands)
    if not dtypes.is_complex(op.operands[0].dtype):
        return join(product(a, c), product(a, d))
    if not dtypes.is_complex(op.operands[1].dtype):
        return join(product(a, c), product(b, c))
    return join(product(a, c) - product(b, d), product(a, d) + product(b, c))
