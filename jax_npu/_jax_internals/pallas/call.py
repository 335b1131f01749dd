"""Describes a call's grid and arrays, and packs one step of the grid as a StableHLO module."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.pallas import core as pallas
from jax.extend.mlir import serialize_portable_artifact
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jax_npu._jax_internals.custom_calls import VERSION
from jax_npu._jax_internals.pallas.refs import Ref, placed, refusal
from jax_npu._jax_internals.pallas.step import Step
from jax_npu._jax_internals.patching import PLATFORM


def lower_call(
    ctx: mlir.LoweringRuleContext,
    *operands: ir.Value,
    jaxpr: Any,
    grid_mapping: Any,
    input_output_aliases: Sequence[tuple[int, int]],
    compiler_params: Any,
    mesh: Any,
    debug: bool,
    **_: Any,
) -> Sequence[ir.Value]:
    """Arrays are numbered: the operands, then the results, then scratch."""
    avals = [*ctx.avals_in, *ctx.avals_out]
    if mesh is not None:
        raise refusal("a mesh of cores")
    if not all(core.is_constant_shape(x.shape) for x in avals):  # type: ignore[union-attr]
        raise refusal("a symbolic shape")
    layout = _Layout(grid_mapping, jaxpr, avals)
    module = layout.lower_step()
    if debug:
        print(jaxpr, module, sep="\n")
    bounds = grid_mapping.num_dynamic_grid_bounds
    description = {
        "grid": [n if isinstance(n, int) else None for n in grid_mapping.grid],
        "parallel": _declared_parallel(grid_mapping, compiler_params),
        "blocks": layout.blocks,
        "padding": layout.padding,
        "scratch": [(x.shape, x.dtype.name) for x in layout.scratch],
        "kept_scratch": layout.kept_scratch,
        "aliases": [(bounds + operand, result) for operand, result in input_output_aliases],
    }
    version = stablehlo.get_version_from_compatibility_requirement(
        stablehlo.StablehloCompatibilityRequirement.WEEK_4
    )
    # As bytes, the kernel is out of reach of XLA's passes, which would reorder its stores.
    kernel = base64.b64encode(serialize_portable_artifact(module, version)).decode()
    rule = jax.ffi.ffi_lowering("npu_pallas")
    attributes = {"description": json.dumps(description), "kernel": kernel}
    return rule(ctx, *operands, version=np.int32(VERSION), **attributes)  # type: ignore[return-value]


def _declared_parallel(mapping: Any, compiler_params: Any) -> list[int]:
    """The grid's axes whose steps the user has promised to be independent."""
    axes = range(len(mapping.grid))
    if ".triton." in type(compiler_params).__module__:
        return list(axes)
    own = [axis for axis in axes if axis not in mapping.vmapped_dims]
    semantics = getattr(compiler_params, "dimension_semantics", None) or ()
    declared = (a for a, x in zip(own, semantics, strict=False) if "parallel" in str(x).lower())
    return sorted([*mapping.vmapped_dims, *declared])


class _Layout:
    """Which part of which array each of the kernel's refs stands for."""

    def __init__(self, mapping: Any, jaxpr: Any, avals: Sequence[Any]) -> None:
        self._mapping, self._jaxpr = mapping, jaxpr
        self.blocks: list[tuple[int, ...]] = []
        self.padding: list[list[tuple[int, int]]] = []  # For the axes that are indexed by element.
        self.scratch: list[Any] = []
        self.kept_scratch = 0  # The first so many outlast a step.
        self._refs = [self._whole(aval) for aval in avals]
        first = mapping.num_dynamic_grid_bounds + mapping.num_index_operands
        self._block_mappings = dict(enumerate(mapping.block_mappings, first))
        for array, block in self._block_mappings.items():
            self.blocks[array] = tuple(map(_length, block.block_shape))
            axes = enumerate(block.block_shape)
            self.padding[array] = [
                (a, x.padding[0]) for a, x in axes if isinstance(x, pallas.Element)
            ]

    def _whole(self, aval: Any) -> Ref:
        """Gives one more array its number, and returns a ref to all of it."""
        if not isinstance(aval.dtype, np.dtype):
            raise refusal(f"a ref of type {aval.dtype}")
        self.blocks.append(aval.shape)
        self.padding.append([])
        return Ref(len(self.blocks) - 1, aval.dtype, aval.shape, (0,) * aval.ndim)

    def _allocate(self, aval: Any) -> Ref | None:
        if "sem" in aval.dtype.name:  # A semaphore is refused at the line that uses it.
            return None
        self.scratch.append(aval)
        return self._whole(aval)

    def lower_step(self) -> ir.Module:
        """A function of the grid's indices, without results."""
        indices = [jax.ShapeDtypeStruct((), np.int32)] * len(self._mapping.grid)
        # Under `shard_map`, the kernel still belongs to one device.
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            traced = jax.jit(self._step, keep_unused=True).trace(*indices)
            return traced.lower(lowering_platforms=(PLATFORM,)).compiler_ir("stablehlo")

    def _step(self, *indices: jax.Array) -> None:
        mapping, count = self._mapping, self._mapping.num_dynamic_grid_bounds
        bounds, refs = self._refs[:count], self._refs[count:]
        scratch = [self._allocate(x.aval) for x in self._jaxpr.invars[len(refs) :]]
        self.kept_scratch = len(self.scratch)
        sizes = [n if isinstance(n, int) else bounds.pop(0).load(()) for n in mapping.grid]
        own = [axis for axis in range(len(sizes)) if axis not in mapping.vmapped_dims]
        names = dict(zip(mapping.grid_names or (), indices, strict=False))
        step = Step(
            [indices[axis] for axis in own], [sizes[axis] for axis in own], names, self._allocate
        )

        def in_block(ref: Ref) -> Ref:
            if (block := self._block_mappings.get(ref.array)) is None:
                return ref
            position = step.run(block.index_map_jaxpr, *indices, *refs[mapping.slice_index_ops])
            dimensions = block.block_shape
            corner = tuple(map(_start, dimensions, position, ref.block))
            squeezed = [a for a, x in enumerate(dimensions) if isinstance(x, pallas.Squeezed)]
            return Ref(ref.array, ref.dtype, self.blocks[ref.array], corner, tuple(squeezed))

        step.run(self._jaxpr, *map(in_block, refs), *scratch)


def _length(dimension: Any) -> int:
    if isinstance(dimension, pallas.Squeezed):
        return 1
    if isinstance(dimension, pallas.Blocked | pallas.Element):
        return int(dimension.block_size)
    raise refusal(f"a block dimension of type {type(dimension).__name__}")


def _start(dimension: Any, index: Any, length: int) -> Any:
    """Where a block starts. `interpret=True` too slices the array padded to whole blocks."""
    block, is_element = _length(dimension), isinstance(dimension, pallas.Element)
    low, high = dimension.padding if is_element else (0, 0)
    padded = low + length + high
    padded = min(padded + -padded % max(block, 1), np.iinfo(np.int32).max)
    return placed(index if is_element else index * block, block, padded) - low
