"""Shardings as plain values, and as Shardy's attributes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy


class MeshAxis(NamedTuple):
    """An axis of the mesh, or a part of one."""

    name: str
    size: int
    is_part: bool
    attribute: ir.Attribute


Split = tuple[MeshAxis, ...]  # The mesh axes along which one axis of an array is cut.


def shard_count(split: Split) -> int:
    return math.prod(axis.size for axis in split)


@dataclass(frozen=True)
class Sharding:
    mesh: ir.Attribute
    devices: int  # In the mesh.
    splits: tuple[Split, ...]

    def count(self, axis: int) -> int:
        return shard_count(self.splits[axis])

    def with_splits(self, splits: Iterable[Split]) -> Sharding:
        return replace(self, splits=tuple(splits))

    def replacing(self, axis: int, *splits: Split) -> Sharding:
        """The sharding of an array in which axes with these `splits` replace `axis`."""
        return self.with_splits((*self.splits[:axis], *splits, *self.splits[axis + 1 :]))

    def whole_along(self, *axes: int) -> Sharding:
        return self.with_splits(() if i in axes else x for i, x in enumerate(self.splits))

    def shard_shape(self, shape: Iterable[int]) -> list[int]:
        return [length // self.count(axis) for axis, length in enumerate(shape)]

    def attribute(self) -> ir.Attribute:
        """Shardy's form of the sharding. It is closed, so that propagation adds nothing."""
        axes = ([axis.attribute for axis in split] for split in self.splits)
        dimensions = [sdy.DimensionShardingAttr.get(x, is_closed=True) for x in axes]
        return sdy.TensorShardingAttr.get(self.mesh, dimensions)
