"""Gathers and scatters whose indices only count need not look each one up.

In `x[arange(n), labels]` the rows are a batching axis, and `x.at[::2, ::2]` is a strided update.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.affine import Affine, Integers
from stablehlo_lowering.ir.definitions import Role
from stablehlo_lowering.ir.graph import Op, Value, replay
from stablehlo_lowering.ir.regions import vectorized
from stablehlo_lowering.ir.scatter_axes import update_axes


class _Names(NamedTuple):
    """What one of the two operations calls its dimension numbers."""

    numbers: str
    indexed: str
    dropped: str
    batching: str
    index_batching: str


_NAMES = {
    "stablehlo.gather": _Names(
        numbers="dimension_numbers",
        indexed="start_index_map",
        dropped="collapsed_slice_dims",
        batching="operand_batching_dims",
        index_batching="start_indices_batching_dims",
    ),
    "stablehlo.scatter": _Names(
        numbers="scatter_dimension_numbers",
        indexed="scattered_dims_to_operand_dims",
        dropped="inserted_window_dims",
        batching="input_batching_dims",
        index_batching="scatter_indices_batching_dims",
    ),
}


class _Strided(NamedTuple):
    """Where the updates lie along each axis of a scatter's target, and their matching axis."""

    starts: list[int]
    strides: list[int]
    sources: list[int | None]


def has_one(op: Op) -> bool:
    return op.name in _NAMES and bool(_as_strided(op) or _batching_component(op))


def replace(op: Op) -> Value | Sequence[Value] | None:
    if strided := _as_strided(op):
        return _update(op, strided)
    if found := _batching_component(op):
        return _with_batching_axis(op, *found)
    return None


def _indices(op: Op) -> Value:
    return op.operands[len(op.results)]


def _components(op: Op) -> Sequence[Value]:
    """An array for each element of the index vector, or none if they cannot be told apart."""
    names, indices = _NAMES[op.name], _indices(op)
    numbers = op[names.numbers]
    count, join = len(numbers[names.indexed]), indices.made_by("join")
    if count == 1:
        return [indices]
    is_stack = join and join["axis"] == numbers["index_vector_dim"]
    if join and is_stack and all(x.size * count == indices.size for x in join.operands):
        return join.operands
    return []


def _batching_component(op: Op) -> tuple[int, int] | None:
    """Finds a component that counts along a whole axis. Gives its place, and the indices' axis."""
    names, components = _NAMES[op.name], _components(op)
    numbers = op[names.numbers]
    for position, component in enumerate(components if len(components) > 1 else ()):
        axis, form = numbers[names.indexed][position], Integers().exact(component)
        if form is None or len(form.steps) != 1 or axis not in numbers[names.dropped]:
            continue
        (along,) = form.steps
        is_whole = component.shape[along] == op.operands[0].shape[axis]
        if (
            is_whole
            and form == Affine(0, {along: 1})
            and along not in numbers[names.index_batching]
        ):
            return position, along
    return None


def _with_batching_axis(op: Op, position: int, along: int) -> Sequence[Value]:
    names, components = _NAMES[op.name], [*_components(op)]
    numbers = op[names.numbers]
    axis = numbers[names.indexed][position]
    pairs = zip(numbers[names.batching], numbers[names.index_batching], strict=True)
    batching, index_batching = zip(*sorted([*pairs, (axis, along)]), strict=True)
    changes = {
        names.indexed: tuple(a for a in numbers[names.indexed] if a != axis),
        names.dropped: tuple(a for a in numbers[names.dropped] if a != axis),
        names.batching: batching,
        names.index_batching: index_batching,
    }
    del components[position]
    operands = [*op.operands]
    operands[len(op.results)] = ops.concatenate(components, numbers["index_vector_dim"])
    return replay(op, operands, **{names.numbers: type(numbers)({**numbers, **changes})})


def _as_strided(op: Op) -> _Strided | None:
    """Where a scatter writes, if that is a lattice within its one target."""
    if op.name != "stablehlo.scatter" or len(op.results) != 1:
        return None
    (x, indices, updates), components = op.operands, _components(op)
    if not components or indices.size == len(components):  # One window becomes an update anyway.
        return None
    if any(y.role is not Role.ELEMENTWISE and y.name != "constant" for y in op.regions[0].ops):
        return None

    in_updates, sources = update_axes(op)
    starts, strides = [0] * x.rank, [1] * x.rank
    indexed = op["scatter_dimension_numbers"]["scattered_dims_to_operand_dims"]
    for axis, form in zip(indexed, map(Integers().exact, components), strict=True):
        if form is None or form.scalars or len(form.steps) + (axis in sources) > 1:
            return None
        if min([form.constant, *form.steps.values()]) < 0:
            return None
        starts[axis] = form.constant
        for along, step in form.steps.items():
            sources[axis], strides[axis] = in_updates[along], step

    long_axes = [a for a in sources.values() if updates.shape[a] > 1]
    is_one_to_one = sorted(long_axes) == [a for a, n in enumerate(updates.shape) if n > 1]
    counts = [updates.shape[sources[a]] if a in sources else 1 for a in range(x.rank)]
    ends = zip(starts, strides, counts, x.shape, strict=True)
    fits = all(start + stride * (count - 1) < size for start, stride, count, size in ends)
    if not (is_one_to_one and fits and updates.size):
        return None
    return _Strided(starts, strides, [sources.get(a) for a in range(x.rank)])


def _update(op: Op, strided: _Strided) -> Value:
    (x, _, updates), (starts, strides, sources) = op.operands, strided
    shape = [1 if a is None else updates.shape[a] for a in sources]
    steps = [None if a is None else (a, 1) for a in sources]
    new = ops.view(updates, shape, [0] * updates.rank, steps)
    old = ops.view(x, shape, starts, list(enumerate(strides)))
    (piece,) = vectorized(op.regions[0], [old, new])
    return ops.update(x, piece, starts, strides)
