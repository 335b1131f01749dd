"""Foresees how operations will be sharded, by the propagation that XLA runs too: Shardy's."""

from __future__ import annotations

import math
from collections.abc import Container, Sequence

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import sdy

from stablehlo_lowering.frontend.importer import python_value
from stablehlo_lowering.frontend.partition.mending.shardings import MeshAxis, Sharding, Split

_SHARDING, _NUMBER = "sdy.sharding", "jax_npu.number"


def find(within: ir.Operation, names: Container[str]) -> list[ir.Operation]:
    found = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if op.name in names:
            found.append(op)
        return ir.WalkResult.ADVANCE

    within.walk(visit)
    return found


def copy_of(module: ir.Module) -> ir.Module:
    copy = ir.Module.create(module.operation.location)
    for name in module.operation.attributes:
        copy.operation.attributes[name] = module.operation.attributes[name]
    for op in module.body.operations:
        op.operation.clone(ir.InsertionPoint(copy.body))
    return copy


def separate_calls(module: ir.Module) -> None:
    """Gives each call a function of its own, since two may be sharded differently."""
    symbols, called = ir.SymbolTable(module.operation), set()
    calls = find(symbols["main"].operation, ["func.call"])
    for call in calls:
        function = symbols[python_value(call.attributes["callee"])].operation
        if function in called:
            function = function.clone(ir.InsertionPoint(module.body)).operation
            name = symbols.insert(function)  # This makes the name unique.
            call.attributes["callee"] = ir.FlatSymbolRefAttr.get(name.value)
        called.add(function)
        calls += find(function, ["func.call"])


def foresee(module: ir.Module, ops: Sequence[ir.Operation]) -> dict[ir.Operation, list[Sharding]]:
    """The shardings of the operands and then the results, for those ops that have any cut."""
    for number, op in enumerate(ops):
        op.attributes[_NUMBER] = ir.StringAttr.get(str(number))
    copy = copy_of(module)
    for op in ops:
        del op.attributes[_NUMBER]

    for composite in find(copy.operation, ["stablehlo.composite"]):
        _explain(composite)
    passmanager.PassManager.parse("builtin.module(sdy-propagation-pipeline)").run(copy.operation)
    symbols, foreseen = ir.SymbolTable(copy.operation), {}
    for twin in find(copy.operation, {op.name for op in ops}):
        shardings = _on_one_mesh([*twin.operands, *twin.results], symbols)
        if shardings and _NUMBER in twin.attributes:
            foreseen[ops[int(python_value(twin.attributes[_NUMBER]))]] = shardings
    return foreseen


def _on_one_mesh(values: Sequence[ir.Value], symbols: ir.SymbolTable) -> list[Sharding] | None:
    """That of the last value which is cut. A `Sharding` cannot describe partial sums."""
    attributes = list(map(_attribute_of, values))
    if any(x is not None and x.unreduced_axes for x in attributes):
        return None
    found = [
        None if x is None else _read(x, _manual_axes(value), symbols)
        for x, value in zip(attributes, values, strict=True)
    ]
    cut = [x for x in found if x and any(x.splits)]
    if not cut:
        return None
    return [
        x if x and x.mesh == cut[-1].mesh else cut[-1].with_splits([()] * value.type.rank)
        for x, value in zip(found, values, strict=True)
    ]


def _read(
    attribute: sdy.TensorShardingAttr, manual: Container[str], symbols: ir.SymbolTable
) -> Sharding:
    mesh = sdy.MeshAttr(symbols[python_value(attribute.mesh_or_ref)].attributes["mesh"])
    sizes = {x.name: x.size for x in map(sdy.MeshAxisAttr, mesh.axes)}

    def split(dimension: ir.Attribute) -> Split:
        axes = []
        for axis in map(sdy.AxisRefAttr, sdy.DimensionShardingAttr(dimension).axes):
            part = axis.sub_axis_info
            size = sizes[axis.name] if part is None else sdy.SubAxisInfoAttr(part).size
            if size > 1 and axis.name not in manual:
                axes.append(MeshAxis(axis.name, size, part is not None, axis))
        return tuple(axes)

    splits = tuple(map(split, attribute.dimension_shardings))
    return Sharding(attribute.mesh_or_ref, math.prod(sizes.values()), splits)


def _explain(op: ir.Operation) -> None:
    """XLA propagates through `erf` and `top_k`, but Shardy by itself stops at any composite."""
    lengths = list(op.operands[0].type.shape)
    taken = given = list(range(len(lengths)))
    if python_value(op.attributes["name"]) == "chlo.top_k":
        given = [*taken[:-1], len(lengths)]
        lengths.append(op.results[0].type.shape[-1])
    operand, result = (
        sdy.TensorMappingAttr.get([sdy.DimMappingAttr.get([factor]) for factor in factors])
        for factors in (taken, given)
    )
    rule = sdy.OpShardingRuleAttr.get(lengths, [operand], [result] * len(op.results))
    op.attributes["sdy.sharding_rule"] = rule


def _attribute_of(value: ir.Value) -> sdy.TensorShardingAttr | None:
    if isinstance(value, ir.BlockArgument):
        op, number = value.owner.owner.operation, value.arg_number
        if op.name == "func.func":
            if "arg_attrs" not in op.attributes:
                return None
            marks = ir.DictAttr(ir.ArrayAttr(op.attributes["arg_attrs"])[number])
            return sdy.TensorShardingAttr(marks[_SHARDING]) if _SHARDING in marks else None
        name = "in_shardings" if op.name == "sdy.manual_computation" else _SHARDING
    else:
        result: ir.OpResult = ir.OpResult(value)
        op, number = result.owner.operation, result.result_number
        for name in "sharding", "out_sharding":  # Of a reshard, and of Shardy's collectives.
            if op.name.startswith("sdy.") and name in op.attributes:
                return sdy.TensorShardingAttr(op.attributes[name])
        name = "out_shardings" if op.name == "sdy.manual_computation" else _SHARDING
    if name not in op.attributes:
        return None
    shardings = sdy.TensorShardingPerValueAttr(op.attributes[name]).shardings
    return sdy.TensorShardingAttr(shardings[number])


def _manual_axes(value: ir.Value) -> list[str]:
    """The mesh axes that are named in the sharding of a `shard_map`'s argument, but already cut."""
    if isinstance(value, ir.BlockArgument) and "manual_axes" in value.owner.owner.attributes:
        axes = sdy.ManualAxesAttr(value.owner.owner.attributes["manual_axes"])
        return [axes[i] for i in range(len(axes))]
    return []
