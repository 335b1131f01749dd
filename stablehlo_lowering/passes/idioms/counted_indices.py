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
from stablehlo_lowering.ir.indexing import window_axes
from stablehlo_lowering.ir.regions import vectorized


class _Strided(NamedTuple):
    """Where the updates lie along each axis of a scatter's target, and their matching axis."""

    starts: list[int]
    strides: list[int]
    sources: list[int | None]


def has_one(op: Op) -> bool:
    return "indexing" in op.attrs and bool(_as_strided(op) or _batching_pair(op))


def replace(op: Op) -> Value | Sequence[Value] | None:
    if strided := _as_strided(op):
        return _update(op, strided)
    if found := _batching_pair(op):
        return _with_batching_axis(op, *found)
    return None


def _components(op: Op) -> Sequence[Value]:
    """An array for each element of the index vector, or none if they cannot be told apart."""
    indexing, indices = op["indexing"], op.operands[len(op.results)]
    count, join = len(indexing.indexed), indices.made_by("join")
    if count == 1:
        return [indices]
    is_stack = join and join["axis"] == indexing.vector_axis
    if join and is_stack and all(x.size * count == indices.size for x in join.operands):
        return join.operands
    return []


def _batching_pair(op: Op) -> tuple[int, int] | None:
    """An axis of the array whose index counts through all of it, and the indices' axis for that."""
    indexing, components = op["indexing"], _components(op)
    if len(components) < 2:
        return None
    for axis, component in zip(indexing.indexed, components, strict=True):
        form = Integers().exact(component)
        if form is None or len(form.steps) != 1 or axis not in indexing.dropped:
            continue
        (along,) = form.steps
        is_whole = component.shape[along] == op.operands[0].shape[axis]
        is_free = along not in dict(indexing.batching).values()
        if is_whole and is_free and form == Affine(0, {along: 1}):
            return axis, along
    return None


def _with_batching_axis(op: Op, axis: int, along: int) -> Sequence[Value]:
    old, operands = op["indexing"], [*op.operands]
    kept = {a: x for a, x in zip(old.indexed, _components(op), strict=True) if a != axis}
    operands[len(op.results)] = ops.concatenate([*kept.values()], old.vector_axis)
    new = old._replace(
        indexed=tuple(kept),
        dropped=tuple(a for a in old.dropped if a != axis),
        batching=tuple(sorted([*old.batching, (axis, along)])),
    )
    return replay(op, operands, indexing=new)


def _as_strided(op: Op) -> _Strided | None:
    """Where a scatter writes, if that is a lattice within its one target."""
    if op.name != "stablehlo.scatter" or len(op.results) != 1:
        return None
    (x, indices, updates), components = op.operands, _components(op)
    if not components or indices.size == len(components):  # One window becomes an update anyway.
        return None
    if any(y.role is not Role.ELEMENTWISE and y.name != "constant" for y in op.regions[0].ops):
        return None

    in_updates, sources = window_axes(op)
    starts, strides = [0] * x.rank, [1] * x.rank
    for axis, form in zip(op["indexing"].indexed, map(Integers().exact, components), strict=True):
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
