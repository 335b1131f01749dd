"""Keeps a custom call sharded under `jit`; XLA would otherwise gather its operands."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from jax import Array, lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.interpreters import mlir
from jax.sharding import Mesh, NamedSharding, PartitionSpec

Labels = list[str]  # One name for each axis of an array.


def partitioned(
    function: Callable[..., Sequence[Array]],
    description: str,
    axes: str,
    ctx: mlir.LoweringRuleContext,
) -> Callable[..., Sequence[Array]]:
    """Returns `function`, run on each device's share. `axes` is as for `CustomCall`."""
    context = ctx.module_context.axis_context
    if not isinstance(context, mlir.ShardingContext) or context.num_devices == 1:
        return function  # One device, or shard_map, in which shapes are already per device.
    if context.abstract_mesh is None or context.device_assignment is None:
        return function  # Exported, or without a mesh to name shardings on.

    operand_axes, result_axes = axes.split("->")
    operands = _label(operand_axes, ctx.avals_in, "operand")
    results = _label(result_axes, ctx.avals_out, "result")

    def partition(mesh: Mesh, operand_types: Sequence[Any], result_types: Sequence[Any]) -> tuple:
        splits = _choose_splits(mesh, results + operands, [*result_types, *operand_types])

        def sharding(labels: Labels) -> NamedSharding:
            return NamedSharding(mesh, PartitionSpec(*map(splits.get, labels)))

        def total(share: Array, labels: Labels) -> Array:
            summed = tuple(
                axis for label in splits if label not in labels for axis in splits[label]
            )
            return lax.psum(share, summed) if summed else share

        def per_device(*shares: Array) -> list[Array]:
            return list(map(total, function(*shares), results))

        return mesh, per_device, list(map(sharding, results)), tuple(map(sharding, operands))

    call = custom_partitioning(lambda *arrays: list(function(*arrays)))
    # JAX's own decoding raises when a reshape has split a mesh axis between two array axes.
    rule = _sharding_rule(operands, results)
    call.def_partition(partition, decode_shardings=False, sharding_rule=rule)
    # The module holds only the address of `partition`, which must not be all that tells two calls
    # apart in JAX's persistent cache.
    return set_xla_metadata(npu_custom_call=description)(call)


def _label(axes: str, avals: Sequence[Any], kind: str) -> list[Labels]:
    """Spells out the batch axes, and gives each broadcast axis a name of its own."""
    labelled = []
    for index, (spec, aval) in enumerate(zip(axes.split(","), avals, strict=False)):
        core = spec.removeprefix("...")
        labels = [*(f"batch{axis}" for axis in range(aval.ndim - len(core))), *core]
        labelled.append(
            [
                f"Unit_{kind}{index}_{label}" if size == 1 else label
                for label, size in zip(labels, aval.shape, strict=True)
            ]
        )
    return labelled


def _sharding_rule(operands: list[Labels], results: list[Labels]) -> SdyShardingRule:
    labels = dict.fromkeys(label for array in operands + results for label in array)
    return SdyShardingRule(
        tuple(ArrayMapping(*array) for array in operands),
        tuple(ArrayMapping(*array) for array in results),
        need_replication_factors=tuple(label for label in labels if not label.islower()),
        reduction_factors=tuple(
            label
            for label in labels
            if label.islower() and not any(label in array for array in results)
        ),
    )


def _choose_splits(
    mesh: Mesh, labelled: list[Labels], types: Sequence[Any]
) -> dict[str, tuple[str, ...]]:
    """Maps labels to mesh axes. The first array that splits a label evenly decides how."""
    splits: dict[str, tuple[str, ...]] = {}
    for labels, array in zip(labelled, types, strict=True):
        for label, size, axes in zip(labels, array.shape, _mesh_axes(mesh, array), strict=True):
            is_free = not any(axis in taken for taken in splits.values() for axis in axes)
            is_even = size % math.prod(mesh.shape[axis] for axis in axes) == 0
            if axes and label.islower() and is_free and is_even:
                splits.setdefault(label, axes)
    return splits


def _mesh_axes(mesh: Mesh, array: Any) -> Iterator[tuple[str, ...]]:
    """For each axis of the array, the mesh axes along which its shards differ, slowest first."""
    shards = array.sharding.devices_indices_map((mesh.size,) * array.ndim)  # Always even.
    neighbours = {
        name: shards[mesh.devices.take([1], axis).flat[0]]
        for axis, name in enumerate(mesh.axis_names)
        if mesh.shape[name] > 1
    }
    for axis in range(array.ndim):
        steps = {name: shard[axis].start for name, shard in neighbours.items() if shard[axis].start}
        yield tuple(sorted(steps, key=steps.__getitem__, reverse=True))
