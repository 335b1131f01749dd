"""Lets the public functions take arrays whose types say how they are sharded.

With such types JAX refuses every operation whose result could be sharded in more than one way,
such as a gather along a sharded axis. So inside a function XLA chooses, as it does for a mesh of
automatic axes, and the function says only how its results follow its operands.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
from jax.sharding import NamedSharding, PartitionSpec, auto_axes, use_abstract_mesh


class Axis(NamedTuple):
    """An axis of an operand. No mesh axis splits it if `mesh_axes` is empty."""

    size: Any
    mesh_axes: tuple[str, ...]


WHOLE = Axis(1, ())  # Stands for an axis about which an operand has nothing to say.

# The axes of operands that a result is sharded like. They line up with its last axes, as in
# broadcasting, and where they disagree the first wins.
Models = Sequence[Sequence[Axis]]
# Takes a function's arguments by name, and gives the models of each result.
ResultModels = Callable[[Mapping[str, Any]], Sequence[Models]]


def axes_of(value: Any) -> list[Axis]:
    """The axes of an argument. One that is not an array has none."""
    if not isinstance(value, jax.Array):
        return []
    return [
        Axis(size, () if names is None else names if isinstance(names, tuple) else (names,))
        for size, names in zip(value.shape, jax.typeof(value).sharding.spec.partitions, strict=True)
    ]


def call_with_any_sharding(
    function: Callable[[dict[str, Any]], Any],
    arrays: dict[str, Any],
    result_models: Callable[[], Sequence[Models]],
) -> Any:
    """Returns `function(arrays)`: an array, or a tuple of arrays and Nones."""
    meshes = (jax.typeof(x).sharding.mesh for x in arrays.values())
    mesh = next((mesh for mesh in meshes if mesh.explicit_axes), None)
    if mesh is None:
        return function(arrays)
    with use_abstract_mesh(mesh):
        automatic = auto_axes(jax.jit(function), axes=mesh.explicit_axes)
        whole = NamedSharding(mesh, PartitionSpec())
        types = jax.eval_shape(lambda arrays: automatic(arrays, out_sharding=whole), arrays)
        results, structure = jax.tree.flatten(types, is_leaf=lambda x: x is None)
        shardings = [
            None if result is None else NamedSharding(mesh, _follow(models, result.shape))
            for result, models in zip(results, result_models(), strict=True)
        ]
        return automatic(arrays, out_sharding=jax.tree.unflatten(structure, shardings))


def _follow(models: Models, shape: Sequence[Any]) -> PartitionSpec:
    chosen: list[tuple[str, ...]] = [()] * len(shape)
    for model in models:
        for place, axis in zip(reversed(range(len(shape))), reversed(model), strict=False):
            is_free = not any(name in taken for taken in chosen for name in axis.mesh_axes)
            if axis.size == shape[place] and is_free and not chosen[place]:
                chosen[place] = axis.mesh_axes
    return PartitionSpec(*(names or None for names in chosen))
