"""Writes StableHLO in which every new value has its sharding, so nothing is left to propagation."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from jax.interpreters.mlir import ir_constant
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy, stablehlo

from stablehlo_lowering.frontend import xla_passes
from stablehlo_lowering.frontend.importer import element_type, python_value
from stablehlo_lowering.frontend.operations import attribute
from stablehlo_lowering.frontend.partition.mending.shardings import Sharding, Split

Shape = Sequence[int]


@dataclass(frozen=True)
class Array:
    value: ir.Value
    sharding: Sharding

    @property
    def shape(self) -> list[int]:
        return list(self.value.type.shape)

    @property
    def element_type(self) -> ir.Type:
        return self.value.type.element_type

    def type_for(self, shape: Shape) -> ir.RankedTensorType:
        return ir.RankedTensorType.get(shape, self.element_type)

    def literal(self) -> Any:
        """The number that a constant scalar holds, or None."""
        op = self.value.owner
        return python_value(op.value) if isinstance(op, stablehlo.ConstantOp) else None

    def scalar(self, number: float) -> Array:
        """A constant of this array's type."""
        value = ir_constant(np.array(number).astype(element_type(self.element_type)))
        return Array(value, self.sharding.with_splits(()))

    def resharded(self, sharding: Sharding) -> Array:
        """Reshards a copy, since Shardy would hand the result to this array's later users too."""
        return self if sharding == self.sharding else constrained(self.own_copy().value, sharding)

    def own_copy(self) -> Array:
        """A copy, since the partitioner reuses an array's halos but forgets what filled them."""
        return constrained(xla_passes.temporary_barrier(self.value).result, self.sharding)

    def split(self, axis: int, blocks: int, inner: Split = ()) -> Array:
        """Cuts an axis in two: the blocks, and their elements, which take the `inner` split."""
        shape = replacing(self.shape, axis, blocks, self.shape[axis] // blocks)
        outer = tuple(x for x in self.sharding.splits[axis] if x not in inner)
        return self._reshaped(shape, self.sharding.replacing(axis, outer, inner))

    def merged(self, axis: int) -> Array:
        """Makes one axis of `axis` and the next."""
        shape, splits = self.shape, list(self.sharding.splits)
        shape[axis : axis + 2] = [shape[axis] * shape[axis + 1]]
        splits[axis : axis + 2] = [splits[axis] + splits[axis + 1]]
        return self._reshaped(shape, self.sharding.with_splits(splits))

    def _reshaped(self, shape: Shape, sharding: Sharding) -> Array:
        return constrained(stablehlo.reshape(self.type_for(shape), self.value), sharding)

    def moved(self, axis: int, place: int) -> Array:
        """Transposes the array so that `axis` comes to `place`."""
        order = [i for i in range(len(self.shape)) if i != axis]
        order.insert(place, axis)
        sharding = self.sharding.with_splits(self.sharding.splits[i] for i in order)
        return constrained(stablehlo.transpose(self.value, order), sharding)

    def converted(self, element: ir.Type) -> Array:
        if element == self.element_type:
            return self
        type_ = ir.RankedTensorType.get(self.shape, element)
        return constrained(stablehlo.convert(type_, self.value), self.sharding)

    def summed(self, axis: int) -> Array:
        type_, zero = self.type_for(replacing(self.shape, axis)), self.scalar(0).value
        op = stablehlo.ReduceOp([type_], [self.value], [zero], [axis])
        body = op.regions[0].blocks.append(zero.type, zero.type)
        with ir.InsertionPoint(body):
            stablehlo.ReturnOp([stablehlo.AddOp(*body.arguments).result])
        return constrained(op.results[0], self.sharding.replacing(axis))


@dataclass(frozen=True)
class Site:
    """An operation that may need mending."""

    op: ir.Operation
    operands: list[Array]
    results: list[Array]

    def get(self, name: str, default: Any = None) -> Any:
        return attribute(self.op, name, default)

    def unchanged(self) -> list[Array]:
        results = self._clone(self.operands).results
        return [constrained(x, y.sharding) for x, y in zip(results, self.results, strict=True)]

    def again(
        self, operands: Sequence[Array], shape: Shape, sharding: Sharding, **changed: ir.Attribute
    ) -> list[Array]:
        """The same operation on other operands. All its results have that shape and sharding."""
        op = self._clone(operands)
        for name, new in changed.items():
            op.attributes[name] = new
        for result in op.results:
            result.set_type(ir.RankedTensorType.get(shape, result.type.element_type))
        return [constrained(result, sharding) for result in op.results]

    def on_each_shard(
        self, operands: Sequence[Array], shape: Shape, sharding: Sharding, **changed: ir.Attribute
    ) -> Array:
        """Does `again` inside a `shard_map`, where the partitioner has no say. Shards are even."""
        names = [ir.StringAttr.get(axis.name) for split in sharding.splits for axis in split]
        op = sdy.ManualComputationOp(
            [self.results[0].type_for(shape)],
            [x.value for x in operands],
            sdy.TensorShardingPerValueAttr.get([x.sharding.attribute() for x in operands]),
            sdy.TensorShardingPerValueAttr.get([sharding.attribute()]),
            sdy.ManualAxesAttr.get(names),
        )
        body = op.regions[0].blocks.append(
            *(x.type_for(x.sharding.shard_shape(x.shape)) for x in operands)
        )
        with ir.InsertionPoint(body):
            unconstrained = sharding.with_splits(())
            shards = [Array(x, unconstrained) for x in body.arguments]
            (result,) = self.again(shards, sharding.shard_shape(shape), unconstrained, **changed)
            sdy.ReturnOp([result.value])
        return Array(op.results[0], sharding)

    def widen_to(self, wide: ir.Type) -> Site:
        """Changes the operation, all of whose arrays have one type, to work in another."""
        operands = [x.converted(wide) for x in self.operands]
        narrow, blocks = self.results[0].element_type, [x.blocks[0] for x in self.op.regions]
        arguments = [x for block in blocks for x in block.arguments]
        inner = [x for block in blocks for op in block.operations for x in op.results]
        for value in (*self.op.results, *arguments, *inner):
            if value.type.element_type == narrow:
                value.set_type(ir.RankedTensorType.get(value.type.shape, wide))
        return Site(self.op, operands, self.results)

    def _clone(self, operands: Sequence[Array]) -> ir.Operation:
        op = self.op.clone().operation
        for position, operand in enumerate(operands):
            op.operands[position] = operand.value
        return op


def constrained(value: ir.Value, sharding: Sharding) -> Array:
    if not sharding.splits:  # A scalar, or a shard.
        return Array(value, sharding)
    return Array(sdy.ShardingConstraintOp(value, sharding.attribute()).result, sharding)


def integer(number: int) -> ir.Attribute:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)


def integers(numbers: Sequence[int]) -> ir.Attribute:
    return ir.DenseI64ArrayAttr.get(list(numbers))


def replacing(items: Sequence[Any], position: int, *new: Any) -> list[Any]:
    return [*items[:position], *new, *items[position + 1 :]]
