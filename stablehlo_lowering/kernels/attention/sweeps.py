"""Runs a region as launches of our own kernel, which takes any arithmetic on the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.addressing.domain import row_major_strides
from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.dtypes import BOOL, F32, DType
from stablehlo_lowering.ir.graph import Graph, Type, Value, full, trace
from stablehlo_lowering.kernels.attention import ranges
from stablehlo_lowering.kernels.attention import sweep as ir
from stablehlo_lowering.kernels.attention.axes import (
    OTHER,
    Axes,
    Label,
    Labelled,
    arranged,
    operands_of,
    size_of,
    source,
)
from stablehlo_lowering.kernels.attention.blocks import BLOCK_BYTES
from stablehlo_lowering.kernels.attention.factoring import ancestors, copier, ungated, vanishing
from stablehlo_lowering.kernels.attention.logits import Logits, UnknownFormError, read_logits
from stablehlo_lowering.kernels.attention.masks import Mask
from stablehlo_lowering.kernels.attention.plan import MASK_SHARE
from stablehlo_lowering.kernels.attention.reductions import (
    Group,
    Reduction,
    Result,
    gate_of,
    grouped,
    read_results,
)
from stablehlo_lowering.kernels.attention.regions import Region, Users
from stablehlo_lowering.kernels.attention.substitution import Substitute
from stablehlo_lowering.kernels.attention.sweep_body import SweepKernel
from stablehlo_lowering.kernels.attention.sweep_sizes import choose_tile, likely_steps
from stablehlo_lowering.kernels.attention.terms import (
    Array,
    Position,
    ProductLeaf,
    TermReader,
    is_shift,
)
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import CUBE_SIDE
from stablehlo_lowering.tiles.channels import CHANNEL_DEPTH

_WIDEST_HEAD = 256
_LONGEST = 1 << 24  # Positions are floats.
# Beyond these, a kernel's tiles would be tiny.
_MOST_MEMBERS, _MOST_OPERATIONS, _MOST_PRODUCTS = 200, 120, 4


def in_sweeps(
    region: Region, users: Users, stages: Mapping[Value, int], target: Target
) -> list[Substitute]:
    """Raises `UnknownFormError` if the kernel cannot take the region."""
    shorter, longer = sorted((region.query.size, region.key.size))
    if shorter <= ir.SHORTEST_STEP or longer >= _LONGEST or len(region.members) > _MOST_MEMBERS:
        raise UnknownFormError("it is too short, too long or too intricate for one kernel")
    substitutes: list[Substitute] = []

    def plan() -> list[Value]:
        reader = TermReader(region)
        results = read_results(region, users, reader)
        hiding = _Hiding(region, reader)
        launch = functools.cache(lambda group: _Launch(group, region, reader, hiding, target))
        groups = grouped(results, region, reader, stages)
        substitutes.extend(_substitute(x, launch(groups[x.reduction])) for x in results)
        return []

    trace(plan, [])  # Terms are values of this graph, which shares the equal ones.
    return substitutes


def _substitute(result: Result, launch: _Launch) -> Substitute:
    def emit(values: Mapping[Value, Value]) -> list[Value]:
        total, axes = launch.emit(values)[result.reduction]
        value = total
        for factor in result.factors:
            value *= arranged(_floats(factor, values), axes)
        value = value if result.scale == 1 else value * result.scale
        value = launch.gated(Labelled(value, axes), result.gate, values)
        wanted = result.array
        if dropped := [i for i, (label,) in enumerate(axes) if label not in wanted.labels]:
            value = ops.reduce(value, result.kind, dropped)
        axes = tuple(x for x in axes if x[0] in wanted.labels)
        return [ops.convert(arranged(Labelled(value, axes), wanted.axes), wanted.value.dtype)]

    arrays = [x.array for x in result.factors] + [x.array for x in result.gate.conditions]
    needs = [x.value for x in (*launch.arrays, *arrays)]
    return Substitute(needs, [result.array.value], emit, result.array.op.location)


def _floats(leaf: Array, values: Mapping[Value, Value]) -> Labelled:
    value = ops.convert(values[leaf.array.value], F32)
    return Labelled(1 / value if leaf.is_inverted else value, leaf.array.axes)


class _Hiding:
    """The mask of the region's softmax, and the terms that it makes nothing of."""

    def __init__(self, region: Region, reader: TermReader) -> None:
        found: dict[Labelled, tuple[Labelled, Logits]] = {}
        for x in (Labelled(*member) for member in region.members.items()):
            if x.name == "exponential" and reader.spans_scores(x):
                logits = _unshifted(region.operands[x.op][0], region)
                found[x] = logits, _masked(logits, region)
        forms = (form for _, form in found.values())
        self.logits = next((x for x in forms if x.mask != Mask()), Logits())
        alike = {x: logits for x, (logits, form) in found.items() if form == self.logits}
        self._logits = {reader.exact(x) for x in alike.values()}
        self._vanishes = vanishing({reader.read(x).value for x in alike}, self._logits)
        self.masks = [x for x, mask in reader.masks.items() if self.logits.mask.implies(mask)]

    def hides(self, x: Reduction) -> bool:
        return x.term in self._logits if x.by == "maximum" else self._vanishes(x.term)


def _unshifted(x: Labelled, region: Region) -> Labelled:
    inner = source(x, widenings=True)
    if inner.name == "subtract" and is_shift((operands := operands_of(inner) or [])[1], region):
        return _unshifted(operands[0], region)
    return x


def _masked(x: Labelled, region: Region) -> Logits:
    try:
        logits = read_logits(x, region, any_scores=True)
    except UnknownFormError:
        return Logits()
    is_known = all(set(y.labels) <= set(region.scores.labels) for y in ranges.arrays_of(logits))
    return logits if is_known and logits.fills_hide else Logits()


class _Launch:
    def __init__(
        self, group: Group, region: Region, reader: TermReader, hiding: _Hiding, target: Target
    ) -> None:
        self._group, self._region, self._target = group, region, target
        self._kept = group.reductions[0].kept
        self._swept = region.key if self._kept == region.query else region.query
        self._outer = tuple(x for x in region.scores.labels if x not in (region.query, region.key))
        self._logits, self._skips = hiding.logits, all(map(hiding.hides, group.reductions))

        self._gates = {
            x: gate_of(ungated(x.term)[0], reader) or Mask()
            for x in (group.reductions[1:] if group.shift is not None else ())
        }

        terms = [x.term for x in group.reductions]
        used = ancestors(*terms)
        self._inputs = {
            x: y for x, y in reader.leaves.items() if x in used and x is not group.shift
        }
        self._terms = self._graph(terms, [])
        masks = [x for x in hiding.masks if x in used]
        self._unmasked_terms = self._graph(terms, masks) if masks else self._terms
        self._matrices = {x: x.by for x in group.reductions if isinstance(x.by, Labelled)}
        self._products = [x for x in self._inputs.values() if isinstance(x, ProductLeaf)]
        self._check(reader)
        self._rows, self._step = choose_tile(
            self._kept.size,
            self._swept.size,
            [_width(x.keys) * x.dtype.itemsize for x in self._products],
            [(_width(by), x.dtype.itemsize) for x, by in self._matrices.items()],
            is_online=group.shift is not None,
        )

    @property
    def arrays(self) -> list[Labelled]:
        leaves = [x.array for x in self._inputs.values() if isinstance(x, Array)]
        factors = [x for product in self._products for x in product]
        masks = [x.array for gate in self._gates.values() for x in gate.conditions]
        masks += ranges.arrays_of(self._logits)
        return [*leaves, *factors, *self._matrices.values(), *masks]

    def _graph(self, terms: Sequence[Value], true: Sequence[Value]) -> Graph:
        leaves = [*self._inputs, self._group.shift or Value(Type((), F32))]

        def copy(*parameters: Value) -> list[Value]:
            given = dict(zip(leaves, parameters, strict=True))
            return [*map(copier(given | dict.fromkeys(true, full((), True, BOOL))), terms)]

        return trace(copy, [x.type for x in leaves])

    def _check(self, reader: TermReader) -> None:
        if len(self._terms.ops) > _MOST_OPERATIONS or not 0 < len(self._products) <= _MOST_PRODUCTS:
            raise UnknownFormError("it is too intricate for one kernel")
        for x in self.arrays:
            if _width(x) > _WIDEST_HEAD:
                raise UnknownFormError(f"its heads are wider than {_WIDEST_HEAD}")
        for leaf in self._inputs.values():
            if isinstance(leaf, Array) and leaf.array.name in ELEMENTWISE:
                size, is_shared = (
                    leaf.array.value.bytes,
                    len(leaf.array.labels) < len(reader.labels),
                )
                most = self._target.memory_bytes * MASK_SHARE if is_shared else BLOCK_BYTES
                if reader.spans_scores(leaf.array) and size > most:
                    raise UnknownFormError("its mask, bias or dropout would take too much memory")

    def emit(self, values: Mapping[Value, Value]) -> dict[Reduction, Labelled]:
        """Equal launches merge as they are traced, so each result may call this."""
        kept, rows = self._kept, self._rows
        table = ranges.emit_ranges(self._logits, self._region, values, kept, rows, self._skips)
        tiles, outer = table.shape[1], ranges.outer_labels(self._logits, self._region)
        operands = [table]
        table_strides = self._strides([*outer, kept], [*(x.size for x in outer), tiles, 4])

        def add(x: Labelled) -> ir.Strides:
            operands.append(x.value)
            return self._strides(x.labels, [label.size for label in x.labels])

        inputs: list[ir.SweptProduct | ir.Strides] = []
        for term, leaf in self._inputs.items():
            if isinstance(leaf, ProductLeaf):
                factors = leaf if kept == self._region.query else leaf[::-1]
                inputs.append(
                    ir.SweptProduct(*(add(self._in_rows(x, values, leaf.dtype)) for x in factors))
                )
            else:
                inputs.append(add(self._input(leaf, term.dtype, values)))
        reductions = tuple(
            x.by if isinstance(x.by, str) else add(self._in_rows(x.by, values, x.dtype))
            for x in self._group.reductions
        )
        sweep = ir.Sweep(
            outer=tuple(x.size for x in self._outer),
            kept=kept.size,
            swept=self._swept.size,
            rows=rows,
            longest_step=self._step,
            ranges=table_strides,
            inputs=tuple(inputs),
            terms=self._terms,
            unmasked_terms=self._unmasked_terms,
            reductions=reductions,
            is_online=self._group.shift is not None,
            likely_steps=likely_steps(
                kept.size, self._swept.size, (rows, self._step), self._reach()
            ),
        )
        widths = [1 if isinstance(x, str) else x.width for x in reductions]
        types = [Type((size_of(self._outer), tiles * rows, n), F32) for n in widths]
        types += self._scratch(sweep)
        if sweep.is_online:
            size = CUBE_SIDE * _WIDEST_HEAD
            operands += (full((size,), 0, x.dtype) for x in self._matrices)
        results = ops.call_kernel(SweepKernel(sweep=sweep), operands, types)
        totals = {
            x: self._total(x, y) for x, y in zip(self._group.reductions, results, strict=False)
        }
        peak = totals[self._group.reductions[0]]
        for x, gate in self._gates.items():
            # The kernel gives 0 where the maximum is minus infinity, and the program gives NaN.
            total, axes = totals[x]
            total = ops.select(arranged(peak, axes).eq(-math.inf), math.nan, total)
            totals[x] = Labelled(self.gated(Labelled(total, axes), gate, values), axes)
        return totals

    def gated(self, total: Labelled, gate: Mask, values: Mapping[Value, Value]) -> Value:
        """Gives 0 wherever the `gate` let nothing into the `total`."""
        query, key = self._region.query, self._region.key
        if gate == Mask() or (self._kept == query and gate.leaves_no_row_empty(query, key)):
            return total.value

        def get(x: Labelled, axes: Axes) -> Value:
            return arranged(x._replace(value=values[x.value]), axes)

        is_open = arranged(gate.shows_any(get, query, key, self._swept), total.axes)
        return ops.select(is_open, total.value, 0)

    def _reach(self) -> tuple[float, float]:
        """The band that it is known to keep to, as places on the swept axis less the kept one."""
        mask = self._logits.mask if self._skips else Mask()
        is_by_queries = self._kept == self._region.query
        return (mask.lowest, mask.highest) if is_by_queries else (-mask.highest, -mask.lowest)

    def _strides(self, labels: Sequence[Label], sizes: Sequence[int]) -> ir.Strides:
        strides = dict(zip(labels, row_major_strides(sizes), strict=False))
        outer = tuple(strides.get(x, 0) for x in self._outer)
        width = next((x.size for x in labels if x.axis == OTHER), 0)
        return ir.Strides(outer, strides.get(self._kept, 0), strides.get(self._swept, 0), width)

    def _input(
        self, leaf: Array | Position, dtype: DType, values: Mapping[Value, Value]
    ) -> Labelled:
        """With the swept axis last, or if it lacks that, the kept one."""
        if isinstance(leaf, Position):
            x = Labelled(ops.iota([leaf.label.size], 0, dtype), ((leaf.label,),))
        elif dtype == F32:
            x = _floats(leaf, values)
        else:
            x = leaf.array._replace(value=values[leaf.array.value])
        last = [label for label in (self._kept, self._swept) if label in x.labels] or [self._kept]
        axes = tuple((label,) for label in (*(y for y in x.labels if y not in last), *last))
        return Labelled(arranged(x, axes), axes)

    def _in_rows(self, x: Labelled, values: Mapping[Value, Value], dtype: DType) -> Labelled:
        """A matrix whose tiles are contiguous, since each is read many times, and whole blocks."""
        along = self._kept if self._kept in x.labels else self._swept
        rows, width = [(y,) for y in (*self._outer, along) if y in x.labels], _width(x)
        value = arranged(x._replace(value=values[x.value]), (*rows, (Label(OTHER, width),)))
        zeros = [0] * len(rows)
        value = ops.pad(ops.convert(value, dtype), 0, [*zeros, 0], [*zeros, -width % CUBE_SIDE])
        return Labelled(value, (*rows, (Label(OTHER, value.shape[-1]),)))

    def _scratch(self, sweep: ir.Sweep) -> list[Type]:
        tiles = [
            (self._step, x.dtype) for x, y in self._inputs.items() if isinstance(y, ProductLeaf)
        ]
        tiles += [(self._step, x.dtype) for x in self._matrices]
        tiles += [(x.width, F32) for x in sweep.matrices if sweep.is_online]
        rows = self._target.cube_cores * CHANNEL_DEPTH * self._rows
        return [Type((rows, width), dtype) for width, dtype in tiles]

    def _total(self, reduction: Reduction, result: Value) -> Labelled:
        """Drops the rows that the last tile repeats, and the columns that pad a head."""
        length, stored = self._kept.size, result.shape[1]
        labels = [*self._outer, self._kept]
        if stored > length:
            whole = stored - self._rows
            parts = (0, whole), (stored - (length - whole), stored)
            result = ops.concatenate([ops.slice_axis(result, 1, *x) for x in parts], 1)
        if isinstance(reduction.by, Labelled):
            labels.append(Label(OTHER, _width(reduction.by)))
            result = ops.slice_axis(result, 2, 0, labels[-1].size)
        return Labelled(ops.reshape(result, [x.size for x in labels]), tuple((x,) for x in labels))


def _width(x: Labelled) -> int:
    return next((label.size for label in x.labels if label.axis == OTHER), 0)
