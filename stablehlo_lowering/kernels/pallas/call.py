"""Reads the custom call: its grid, its arrays, and one step of the grid as a graph."""

from __future__ import annotations

import base64
import json
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters.mlir import make_ir_context

from stablehlo_lowering.frontend import composites
from stablehlo_lowering.frontend.importer import import_module
from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.ir.dtypes import I32
from stablehlo_lowering.ir.folding import algebra
from stablehlo_lowering.ir.graph import Graph, Op, Rules, Type, emit_many, rewrite, trace
from stablehlo_lowering.kernels.pallas.products import dot_general

_ACCESSES = {"npu_pallas_load": "get", "npu_pallas_store": "set"}


@dataclass(frozen=True)
class Ref:
    """An array, which a step sees one `block` of.

    Along the axes in `padding`, a block starts at any element, or up to so many before the array.
    Along the others, it starts at a multiple of its length.
    """

    type: Type
    block: tuple[int, ...]
    padding: Mapping[int, int]


@dataclass(frozen=True)
class Call:
    """A `pallas_call`. Arrays go by their place in `refs`: inputs, then outputs, then scratch.

    `step` takes the grid's indices. It reaches an `array` by `get` and `set`, whose operands are
    the block's corner, the position of each element along each axis of the block, a mask, and for
    `set` the values. Lanes that the mask leaves out are read as 0.
    """

    step: Graph
    grid: tuple[int | None, ...]  # The unknown lengths are the first inputs.
    declared_parallel: tuple[int, ...]
    refs: tuple[Ref, ...]
    inputs: range
    outputs: range
    kept_scratch: range  # Any later scratch arrays last for one step only.
    aliases: Mapping[int, int]  # From an input to the output that starts as it.
    written: frozenset[int]

    def is_scratch(self, array: int) -> bool:
        return array >= self.outputs.stop

    def likely_length(self, axis: int) -> int:
        """An axis whose length is data is taken to go through all of a table that it indexes."""
        if (known := self.grid[axis]) is not None:
            return known
        follows, tables = {self.step.parameters[axis]}, []
        for op in self.step.ops:
            if follows.isdisjoint(op.operands):
                continue
            if op.name not in ("get", "set"):
                follows.update(op.results)
            else:
                tables.append(self.refs[op["array"]].type)
        return min((x.shape[0] for x in tables if len(x.shape) == 1 and x.dtype == I32), default=1)


def stored_arrays(graph: Graph) -> frozenset[int]:
    return frozenset(op["array"] for op in graph.walk() if op.name == "set")


def read_call(op: Op) -> Call:
    config = op["mhlo.backend_config"]
    description = json.loads(config["description"])
    scratch = [Type(tuple(shape), np.dtype(name)) for shape, name in description["scratch"]]
    types = [*(x.type for x in op.operands), *op.types, *scratch]
    if any(n >> 31 for x in types for n in x.shape):
        raise op.unsupported("a Pallas kernel's arrays must have axes shorter than 2**31")
    blocks = zip(types, description["blocks"], description["padding"], strict=True)
    inputs = range(len(op.operands))
    outputs = range(inputs.stop, inputs.stop + len(op.results))
    step = _read_step(base64.b64decode(config["kernel"]))
    return Call(
        step,
        tuple(description["grid"]),
        tuple(description["parallel"]),
        tuple(Ref(type_, tuple(block), dict(padding)) for type_, block, padding in blocks),
        inputs,
        outputs,
        range(outputs.stop, outputs.stop + description["kept_scratch"]),
        {operand: outputs[result] for operand, result in description["aliases"]},
        stored_arrays(step),
    )


def _read_step(code: bytes) -> Graph:
    with make_ir_context() as context:
        module = deserialize_portable_artifact(code, context)
    imported = import_module(module, composites.is_elementwise, _BEFORE_LEGALIZING)
    for op in imported.walk():
        if any(dtypes.is_complex(x.dtype) for x in (*op.operands, *op.results)):
            raise op.unsupported("a Pallas kernel cannot hold complex numbers")
    # This is traced under the rules that are legalizing the call itself.
    return rewrite(trace(imported, [x.type for x in imported.parameters]), algebra.RULES)


_BEFORE_LEGALIZING = Rules({"stablehlo.dot_general": dot_general})


@_BEFORE_LEGALIZING.rule("stablehlo.custom_call")
def _access(op: Op) -> list | None:
    if (name := _ACCESSES.get(op["call_target_name"])) is None:
        return None
    array = op["mhlo.backend_config"]["array"]
    return list(emit_many(name, op.operands, op.types, effect=True, array=array))
