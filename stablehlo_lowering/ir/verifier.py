"""Checks that a graph holds only core operations, each as its definition says."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.addressing.domain import flat
from stablehlo_lowering.ir.addressing.strided import axes_for, window_of
from stablehlo_lowering.ir.definitions import DEFINITIONS, ELEMENTWISE, Role
from stablehlo_lowering.ir.graph import Graph, Op, Type, Value
from stablehlo_lowering.ir.ops import COUNTER, REDUCTIONS

_NEEDS_LAUNCHES = (Role.OPAQUE, Role.CONTROL)


class InvalidGraph(Exception):
    """A pass broke a rule of the IR."""


def verify(graph: Graph, *, is_legal: bool = True, in_kernel: bool = False) -> None:
    """Until the graph `is_legal`, only the order of definitions and uses is checked."""
    defined = set(graph.parameters)
    for op in graph.ops:
        _require(op, defined.issuperset(op.operands), "an operand is not defined before it")
        _require(op, defined.isdisjoint(op.results), "it occurs twice")
        for region in op.regions:
            verify(region, is_legal=is_legal, in_kernel=in_kernel)
        if is_legal:
            _check_definition(op)
            is_misplaced = op.role in (_NEEDS_LAUNCHES if in_kernel else (Role.IN_KERNEL,))
            _require(
                op, not is_misplaced, f"it cannot stand {'in' if in_kernel else 'out'}side a kernel"
            )
        defined.update(op.results)
    if not defined.issuperset(graph.results):
        raise InvalidGraph("a result of the graph is not defined in it")


def _require(op: Op, condition: bool, problem: str) -> None:
    if not condition:
        raise InvalidGraph(f"{op.signature()}: {problem}\n  from {op.location.describe()}")


def _types(values: Sequence[Value]) -> list[Type]:
    return [x.type for x in values]


def _check_definition(op: Op) -> None:
    _require(op, op.name in DEFINITIONS, "it is not a core operation")
    definition = DEFINITIONS[op.name]
    required, given = set(definition.attributes), set(op.attrs)
    _require(op, required <= given, f"it lacks {required - given}")
    unknown = given - required - set(definition.optional)
    _require(op, not unknown, f"it has the unknown attributes {unknown}")
    for result, operand in op.ties.items():
        is_same = op.results[result].bytes == op.operands[operand].bytes
        _require(op, is_same, "a result does not fit the operand that it overwrites")
    if check := _CHECKS.get(op.name) or _CHECKS.get(definition.role):
        check(op)


def _elementwise(op: Op) -> None:
    definition = ELEMENTWISE[op.name]
    _require(op, len(op.operands) == definition.arity, f"it takes {definition.arity} operands")
    _require(op, all(x.shape == op.result.shape for x in op.operands), "shapes differ")
    _require(op, definition.supports(op.operands[-1].dtype), "it has no rule for this type")
    numbers = op.operands[1:] if op.name == "select" else op.operands
    _require(op, len({x.dtype for x in numbers}) == 1, "the operands' types differ")


def _constant(op: Op) -> None:
    _require(op, len(op["data"]) == op.result.bytes, "its data has another size")


def _reshape(op: Op) -> None:
    (x,) = op.operands
    _require(op, (x.size, x.dtype) == (op.result.size, op.result.dtype), "it changes the array")


def _renaming(op: Op) -> None:
    sizes = [[x.bytes for x in xs] for xs in (op.operands, op.results)]
    _require(op, sizes[0] == sizes[1], "it changes a size")


def _window(op: Op) -> None:
    array, window = op.operands[0], window_of(op)
    _require(op, array.dtype == op.result.dtype, "it changes the type")
    low, high = window(flat(axes_for(window.shape))).bounds()
    high += sum(limit * stride for _, limit, stride in window.dynamic)
    is_empty = 0 in op.operands[op.name == "update"].shape
    _require(op, is_empty or 0 <= low <= high < array.size, "its window leaves the array")
    are_integers = all(dtypes.is_integer(x.dtype) for x, _, _ in window.dynamic)
    _require(op, are_integers, "a start is not an integer")


def _join(op: Op) -> None:
    axis, shape = op["axis"], op.result.shape
    _require(op, sum(x.shape[axis] for x in op.operands) == shape[axis], "its pieces do not add up")
    for x in op.operands:
        stretched = Type((*x.shape[:axis], shape[axis], *x.shape[axis + 1 :]), x.dtype)
        _require(op, stretched == op.result.type, "a piece does not fit")


def _reducing(op: Op) -> None:
    shape = tuple(n for axis, n in enumerate(op.operands[0].shape) if axis not in op["axes"])
    _require(op, all(x.shape == shape for x in op.results), "a result has the wrong shape")
    _require(op, bool(op.regions) or op["kind"] in REDUCTIONS, "it does not say how to reduce")


def _matmul(op: Op) -> None:
    lhs, rhs = (
        (*x.shape[:-2], *(x.shape[:-3:-1] if is_swapped else x.shape[-2:]))
        for x, is_swapped in zip(op.operands, op.attrs.get("swapped", (False, False)), strict=False)
    )
    is_product = lhs[-1] == rhs[-2] and op.result.shape == (*lhs[:-1], rhs[-1])
    _require(op, is_product and lhs[:-2] == rhs[:-2], "its shapes do not make a product")
    _require(op, len({x.dtype for x in op.operands}) == 1, "the operands' types differ")


def _region(op: Op, region: Graph, parameters: Sequence[Type], results: Sequence[Type]) -> None:
    _require(op, _types(region.parameters) == parameters, "a region takes other types")
    _require(op, _types(region.results) == results, "a region gives other types")


def _case(op: Op) -> None:
    for branch in op.regions:
        _region(op, branch, _types(op.operands[1:]), op.types)


def _while(op: Op) -> None:
    condition, body = op.regions
    _region(op, condition, _types(op.operands), [Type((), dtypes.BOOL)])
    _region(op, body, _types(op.operands), op.types)


def _repeat(op: Op) -> None:
    _region(op, op.regions[0], [COUNTER, *_types(op.operands)], op.types)


def _scan(op: Op) -> None:
    (body,) = op.regions
    sides = (op.operands, body.parameters, op["taken"]), (op.results, body.results, op["given"])
    for wholes, parts, slicings in sides:
        _require(op, len(wholes) == len(parts), "its body has other parameters or results")
        walks = {position: (offset, stride) for position, offset, stride in slicings}
        for position, (whole, part) in enumerate(zip(wholes, parts, strict=True)):
            offset, stride = walks.get(position, (0, 0))
            low, high = sorted((offset, offset + (op["count"] - 1) * stride))
            _require(op, low >= 0 and high + part.bytes <= whole.bytes, "a slice leaves its stack")
            _require(op, position in walks or whole.type == part.type, "its body takes other types")
    taken, given = ({position: walk for position, *walk in op[x]} for x in ("taken", "given"))
    is_in_place = all(given.get(result) == taken.get(start) for result, start in op.ties.items())
    _require(op, is_in_place, "a stack is tied to one that is sliced in another way")
    written = sorted({*op.ties, *given})
    _require(op, written == list(range(len(op.results))), "a result is neither carried nor stacked")


def _kernel(op: Op) -> None:
    """Checks each graph that the design holds, however deep among its fields."""
    pending = [op["design"]]
    while pending:
        if isinstance(x := pending.pop(), Graph):
            verify(x, in_kernel=True)
        elif isinstance(x, tuple):
            pending += x
        elif dataclasses.is_dataclass(x):
            pending += (getattr(x, field.name) for field in dataclasses.fields(x))


def _access(op: Op) -> None:
    moved = (op.results or op.operands)[-1]
    _require(op, len(op["strides"]) == moved.rank, "it needs a stride for each axis")
    shapes = [()] * (1 + moved.rank) + [moved.shape] * len(op["pitches"])
    are_integers = all(dtypes.is_integer(x.dtype) for x in op.operands[: len(shapes)])
    _require(op, are_integers, "a part of its addresses is not an integer")
    shapes += [] if op.results else [(), moved.shape, moved.shape]
    _require(op, [x.shape for x in op.operands] == shapes, "its operands have other shapes")


def _loop(op: Op) -> None:
    _require(op, _types(op.operands[:3]) == [COUNTER] * 3, "a bound is not an int32 scalar")
    _require(op, _types(op.operands[3:])[: len(op.results)] == op.types, "a carry changes its type")
    _region(op, op.regions[0], [COUNTER, *_types(op.operands[3:])], op.types)


_CHECKS: dict[str | Role, Callable[[Op], None]] = {
    Role.ELEMENTWISE: _elementwise,
    Role.RESHAPE: _reshape,
    Role.RENAMING: _renaming,
    Role.REDUCING: _reducing,
    "constant": _constant,
    "view": _window,
    "lookup": _window,
    "update": _window,
    "join": _join,
    "matmul": _matmul,
    "case": _case,
    "while": _while,
    "repeat": _repeat,
    "scan": _scan,
    "kernel": _kernel,
    "load": _access,
    "store": _access,
    "loop": _loop,
    "product": _matmul,
}
