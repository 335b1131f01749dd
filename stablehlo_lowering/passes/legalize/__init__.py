"""Rewrites StableHLO into the core operations. Each module here registers its own rules."""

import importlib
import pkgutil
from collections.abc import Sequence
from functools import partial

from stablehlo_lowering.ir.graph import Graph, Op, Rules, Value
from stablehlo_lowering.ir.target import Target
from stablehlo_lowering.passes.legalize import complex_arrays, composites
from stablehlo_lowering.passes.legalize.rules import CUSTOM_CALLS, FOR_TARGET, LEGALIZE
from stablehlo_lowering.passes.legalize.signed_zeros import order_zeros

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    importlib.import_module(_module.name)


def has_rule(name: str) -> bool:
    return name in LEGALIZE or name in FOR_TARGET or composites.is_elementwise(name)


def legalize(graph: Graph, target: Target) -> Graph:
    rules = Rules({"*": partial(_legalize_op, target)})
    graph = complex_arrays.rewrite_program(order_zeros(graph), rules)
    _refuse_leftovers(graph)
    return graph


def _legalize_op(target: Target, op: Op) -> Value | Sequence[Value] | None:
    """Complex types are dealt with first, so that no other rule need know them."""
    if op.name in complex_arrays.COMPLEX and complex_arrays.is_among((*op.operands, *op.results)):
        return complex_arrays.COMPLEX[op.name](op)
    is_call = op.name == "stablehlo.custom_call"
    name, rules = (op["call_target_name"], CUSTOM_CALLS) if is_call else (op.name, LEGALIZE)
    if name in FOR_TARGET:
        return FOR_TARGET[name](op, target)
    if name in rules:
        return rules[name](op)
    if composites.is_elementwise(name):
        return composites.as_elementwise(name, op)
    if is_call:
        raise op.unsupported(f"there is no kernel for the custom call {name!r}")
    return None


def _refuse_leftovers(graph: Graph) -> None:
    """Names the first operation that no rule took. Those that nothing uses are gone by now."""
    for op in graph.ops:
        if op.role is None:
            raise op.unsupported("the operation has no lowering")
        for region in op.regions:
            _refuse_leftovers(region)
