"""Convolutions that are sharded along a spatial axis, or have groups.

The partitioner has many ways with these, and some count a piece twice or abort. So each mesh axis
is given one role. The partitioner is left to exchange halos only if the filters are whole.
Otherwise each device's stretch of the images becomes examples, or features, of its own.
It often forgets about groups, so it is never shown them sharded.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from stablehlo_lowering.frontend.partition.mending.arrays import (
    Array,
    Site,
    constrained,
    integer,
    integers,
    replacing,
)
from stablehlo_lowering.frontend.partition.mending.moves import (
    Padding,
    cut_to,
    evened,
    padded,
    sliced,
    stretch,
    with_halos,
)
from stablehlo_lowering.frontend.partition.mending.shardings import Sharding, Split, shard_count
from stablehlo_lowering.frontend.partition.mending.windows import placement, tamed
from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.ir.windows import Window, read_windows

_NO_AXIS = -1


@dataclass(frozen=True)
class _Role:
    """Work that devices can share, by the axis that it cuts in each array."""

    images: int = _NO_AXIS
    filters: int = _NO_AXIS
    result: int = _NO_AXIS

    @property
    def axes(self) -> tuple[int, int, int]:
        return self.images, self.filters, self.result


Sharing = dict[_Role, Split]


@dataclass(frozen=True)
class _Work:
    """A convolution like the original, but perhaps on other arrays. Its windows are by role."""

    images: Array
    filters: Array
    windows: dict[_Role, Window]
    plan: Sharing
    batch_groups: int

    def plan_with(self, role: _Role, *, as_part_of: _Role) -> Sharing:
        others = {x: split for x, split in self.plan.items() if x != role}
        return others | {as_part_of: self.plan[role] + self.plan.get(as_part_of, ())}


def mend_convolution(site: Site) -> list[Array] | None:
    convolution = _Convolution(site)
    return None if convolution.is_plain() else [convolution.run(convolution.whole)]


class _Convolution:
    def __init__(self, site: Site) -> None:
        self._site, self._arrays = site, [*site.operands, *site.results]
        images, filters, result = self._arrays
        numbers = site.get("dimension_numbers")
        batch, new_batch = numbers["input_batch_dimension"], numbers["output_batch_dimension"]
        features, made = numbers["input_feature_dimension"], numbers["output_feature_dimension"]
        kernel_made = numbers["kernel_output_feature_dimension"]
        self._feature_groups, batch_groups = map(
            site.get, ("feature_group_count", "batch_group_count")
        )
        self._group_count = self._feature_groups * batch_groups

        self._examples = _Role(images=batch, result=new_batch)
        self._sum = _Role(images=features, filters=numbers["kernel_input_feature_dimension"])
        self._outputs = _Role(filters=kernel_made, result=made)
        self._groups = replace(self._outputs, images=batch if batch_groups > 1 else features)
        if batch_groups > 1:
            roles = [self._sum, self._groups]
        elif self._feature_groups > 1:
            roles = [self._examples, self._groups]
        else:
            roles = [self._examples, self._sum, self._outputs]

        axes = (numbers[f"{x}_spatial_dimensions"] for x in ("input", "kernel", "output"))
        self._spatial = list(map(_Role, *axes))
        taps = [filters.shape[x.filters] for x in self._spatial]
        windows = read_windows(site.get, taps, "lhs_dilation", "rhs_dilation")
        can_share_taps = self._sum in roles and not any(site.get("window_reversal", ()))
        for axis, count in zip(self._spatial, taps, strict=True):
            # A gradient of filters has few windows, which are long.
            if can_share_taps and count > result.shape[axis.result]:
                roles.append(_taps_along(axis))
            elif self._examples in roles:
                roles.append(_windows_along(axis))
        by_axis = dict(zip(self._spatial, windows, strict=True))
        self.whole = _Work(images, filters, by_axis, self._plan(roles), batch_groups)

    def _plan(self, roles: Sequence[_Role]) -> Sharing:
        """Leaves the images where they are if it can, then the filters, and then the result."""
        plan: Sharing = {}
        for which, x in enumerate(self._arrays):
            for role in roles:
                if role.axes[which] == _NO_AXIS or role in plan:
                    continue
                taken = {y.name for split in plan.values() for y in split}
                split = tuple(y for y in x.sharding.splits[role.axes[which]] if y.name not in taken)
                while not self._can_share(role, split):
                    split = split[:-1]
                if split:
                    plan[role] = split
        return plan

    def _can_share(self, role: _Role, split: Split) -> bool:
        shards = shard_count(split)
        if self._group_count > 1 and any(axis.is_part for axis in split):
            return False  # `on_each_shard` takes only whole mesh axes.
        if role in map(_taps_along, self._spatial):
            return shards <= self._arrays[1].shape[role.filters]
        return role != self._groups or self._group_count % shards == 0

    def _shardings(self, plan: Sharing) -> list[Sharding]:
        """The shardings of the images, the filters and the result."""
        shardings = []
        for which, x in enumerate(self._arrays):
            splits = {role.axes[which]: split for role, split in plan.items()}
            shardings.append(x.sharding.with_splits(splits.get(i, ()) for i in range(len(x.shape))))
        return shardings

    def is_plain(self) -> bool:
        given = [x.sharding for x in self._arrays]
        counts = [
            count for axis in self._spatial for count in map(Sharding.count, given, axis.axes)
        ]
        return self._group_count == 1 and all(count == 1 for count in counts)

    def run(self, work: _Work) -> Array:
        for_images, for_filters, for_result = self._shardings(work.plan)
        images, filters = work.images.resharded(for_images), work.filters.resharded(for_filters)
        work = replace(work, images=images, filters=filters)
        is_grouped = self._group_count > 1
        for axis in self._spatial:
            if _taps_along(axis) in work.plan:
                return self._share_taps(_undilated(work, axis), axis)
            if _windows_along(axis) in work.plan and (is_grouped or any(for_filters.splits)):
                return self._share_windows(_undilated(work, axis), axis)
        if not is_grouped or not work.plan:
            return self._convolve(work, for_result)
        if self._sum in work.plan:
            return self._sum_as_groups(work)
        return self._convolve_each_shard(work, for_result)

    def _convolve_each_shard(self, work: _Work, sharding: Sharding) -> Array:
        """Devices share only examples and groups, so none needs another."""
        images = evened(work.images, work.images.scalar(0), self._examples.images)
        shards = shard_count(work.plan.get(self._groups, ()))
        result = self._site.on_each_shard(
            [images, work.filters],
            self._shape(replace(work, images=images)),
            sharding,
            feature_group_count=integer(max(self._feature_groups // shards, 1)),
            batch_group_count=integer(max(work.batch_groups // shards, 1)),
            **_attributes(work.windows),
        )
        return cut_to(result, self._shape(work))

    def _convolve(self, work: _Work, sharding: Sharding) -> Array:
        images, along = work.images, [Window()] * len(work.images.shape)
        for axis, window in work.windows.items():
            along[axis.images] = window
        regular = [i for i, window in enumerate(along) if _is_regular(window, images, i)]
        tame_images, along = tamed(images, images.scalar(0), along, keeps_spacing=regular)
        windows = {axis: along[axis.images] for axis in self._spatial}
        (result,) = self._site.again(
            [tame_images, work.filters],
            self._shape(replace(work, images=tame_images, windows=windows)),
            sharding,
            **_attributes(windows),
        )
        return cut_to(result, self._shape(work))

    def _shape(self, work: _Work) -> list[int]:
        shape = list(work.images.shape)
        shape[self._examples.result] = work.images.shape[self._examples.images] // work.batch_groups
        shape[self._outputs.result] = work.filters.shape[self._outputs.filters]
        for axis, window in work.windows.items():
            shape[axis.result] = window.count(work.images.shape[axis.images])
        return shape

    def _share_windows(self, work: _Work, axis: _Role) -> Array:
        """The stretch of the images that each device's windows meet becomes examples."""
        images, window, shape = work.images, work.windows[axis], self._shape(work)
        shards = images.sharding.count(axis.images)
        each = ceil_divide(shape[axis.result], shards)
        length = (each - 1) * window.stride + window.reach
        blocks = with_halos(
            images, images.scalar(0), axis.images, -window.low, each * window.stride, length
        )
        result = self.run(
            replace(
                work,
                images=_merged_into(blocks, axis.images, self._examples.images),
                windows=work.windows | {axis: window.unpadded()},
                plan=work.plan_with(_windows_along(axis), as_part_of=self._examples),
            )
        )
        batch = self._examples.result
        result = result.split(batch, shards, work.plan.get(self._examples, ()))
        return cut_to(_merged_into(result, batch, axis.result), shape)

    def _share_taps(self, work: _Work, axis: _Role) -> Array:
        """Each device's taps, and the stretch of the images that they meet, become features.

        Taps that are left over get a small convolution of their own. To fill up with zeros would
        make NaN of an infinite pixel.
        """
        images, filters, window = work.images, work.filters, work.windows[axis]
        zero, shards = images.scalar(0), images.sharding.count(axis.images)
        each, left_over = divmod(window.taps, shards)
        travel, step = (self._shape(work)[axis.result] - 1) * window.stride, each * window.dilation

        part = window.unpadded()._replace(taps=each)
        blocks = with_halos(images, zero, axis.images, -window.low, step, travel + part.reach)
        shares = with_halos(filters, filters.scalar(0), axis.filters, 0, each, each)
        total = self.run(
            replace(
                work,
                images=_merged_into(blocks, axis.images, self._sum.images),
                filters=_merged_into(shares, axis.filters, self._sum.filters),
                windows=work.windows | {axis: part},
                plan=work.plan_with(_taps_along(axis), as_part_of=self._sum),
            )
        )
        if not left_over:
            return total
        part, start = part._replace(taps=left_over), shards * step - window.low
        rest = self.run(
            replace(
                work,
                images=stretch(images, zero, axis.images, start, travel + part.reach),
                filters=sliced(filters, axis.filters, shards * each, window.taps),
                windows=work.windows | {axis: part},
                plan={x: split for x, split in work.plan.items() if x != _taps_along(axis)},
            )
        )
        return constrained(stablehlo.add(total.value, rest.value), total.sharding)

    def _sum_as_groups(self, work: _Work) -> Array:
        """Each device's features become groups of their own, whose results are added up."""
        shards = shard_count(work.plan[self._sum])

        def regrouped(x: Array, features: int, groups: int) -> Array:
            blocks = evened(x, x.scalar(0), features).split(features, shards)
            return _merged_into(blocks, features, groups)

        parts = self.run(
            replace(
                work,
                images=regrouped(work.images, self._sum.images, self._groups.images),
                filters=regrouped(work.filters, self._sum.filters, self._groups.filters),
                plan=work.plan_with(self._sum, as_part_of=self._groups),
                batch_groups=shards * work.batch_groups,
            )
        )
        made = self._groups.result
        return parts.split(made, shards, work.plan.get(self._groups, ())).summed(made)


def _attributes(windows: dict[_Role, Window]) -> dict[str, ir.Attribute]:
    spacings = integers([x.spacing for x in windows.values()])
    return {"lhs_dilation": spacings, **placement(list(windows.values()))}


def _taps_along(axis: _Role) -> _Role:
    return replace(axis, result=_NO_AXIS)


def _windows_along(axis: _Role) -> _Role:
    return replace(axis, filters=_NO_AXIS)


def _undilated(work: _Work, axis: _Role) -> _Work:
    """Writes out the zeros that dilation puts between the pixels."""
    images, window = work.images, work.windows[axis]
    if window.spacing == 1:
        return work
    gaps = Padding(interior=window.spacing - 1)
    paddings = replacing([Padding()] * len(images.shape), axis.images, gaps)
    return replace(
        work,
        images=padded(images, images.scalar(0), paddings, images.sharding),
        windows=work.windows | {axis: window._replace(spacing=1)},
    )


def _merged_into(x: Array, blocks: int, axis: int) -> Array:
    """Makes the blocks the outer part of `axis`, which is counted without them."""
    x = x.moved(blocks, axis)
    return evened(x, x.scalar(0), axis + 1).merged(axis)


def _is_regular(window: Window, images: Array, axis: int) -> bool:
    """Whether all shards meet the dilated images alike, and need only their neighbours.

    The partitioner is right about such a transposed convolution, which multiplies no zeros.
    """
    per_shard = ceil_divide(window.count(images.shape[axis]), images.sharding.count(axis))
    is_dense = window.stride == window.dilation == 1
    return is_dense and per_shard % window.spacing == 0 and window.taps <= per_shard
