"""Runs a region as launches of our own kernel, which takes any arithmetic on the scores."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.addressing.domain import row_major_strides
from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.dtypes import F16, F32, DType
from stablehlo_lowering.ir.graph import Graph, Rules, Type, Value, full, rewrite
from stablehlo_lowering.kernels.attention.algebra import Factors, ancestors
from stablehlo_lowering.kernels.attention.axes import (
    FLOATS,
    OTHER,
    Label,
    Labelled,
    arranged,
    size_of,
)
from stablehlo_lowering.kernels.attention.blocks import most_mask_bytes
from stablehlo_lowering.kernels.attention.masks import Mask
from stablehlo_lowering.kernels.attention.regions import UnknownFormError
from stablehlo_lowering.kernels.attention.substitution import Substitute, Values
from stablehlo_lowering.kernels.attention.sweeps import ranges
from stablehlo_lowering.kernels.attention.sweeps.body import SweepKernel
from stablehlo_lowering.kernels.attention.sweeps.hiding import Hiding
from stablehlo_lowering.kernels.attention.sweeps.lowering import Input, Lowering, Scaled
from stablehlo_lowering.kernels.attention.sweeps.sweep import (
    SHORTEST_STEP,
    Strides,
    Sweep,
    SweptProduct,
    choose_tile,
)
from stablehlo_lowering.kernels.attention.sweeps.totals import (
    Group,
    Result,
    Total,
    grouped,
    read_results,
)
from stablehlo_lowering.kernels.attention.terms import InnerProduct, Terms
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import CUBE_SIDE
from stablehlo_lowering.tiles.channels import CHANNEL_DEPTH

_WIDEST_HEAD = 256
_LONGEST = 1 << 24  # Positions are floats.
# Beyond these, a kernel's tiles would be tiny.
_MOST_OPERATIONS, _MOST_PRODUCTS = 120, 4


def in_sweeps(terms: Terms, stages: Mapping[Value, int], target: Target) -> list[Substitute]:
    """Raises `UnknownFormError` if the kernel cannot take the region."""
    shorter, longer = sorted((terms.region.query.size, terms.region.key.size))
    if shorter <= SHORTEST_STEP or longer >= _LONGEST:
        raise UnknownFormError("it is too short or too long for one kernel")
    results, hiding = read_results(terms), Hiding(terms)
    groups = grouped(results, terms, stages)
    launch = functools.cache(lambda group: _Launch(group, terms, hiding, target))
    return [_substitute(x, launch(groups[x.total])) for x in results]


def _substitute(result: Result, launch: _Launch) -> Substitute:
    def emit(values: Values) -> list[Value]:
        value, axes = launch.emit(values)[result.total]
        for factor in result.factors:
            value *= arranged(_emit_input(factor, values), axes)
        value = Scaled(value, result.scale * launch.scales[result.total]).emit()
        value = launch.gated(Labelled(value, axes), result.gate, values)
        wanted, kind = result.array, "maximum" if result.total.reduction.by == "maximum" else "add"
        if dropped := [i for i, (label,) in enumerate(axes) if label not in wanted.labels]:
            value = ops.reduce(value, kind, dropped)
        axes = tuple(x for x in axes if x[0] in wanted.labels)
        return [ops.convert(arranged(Labelled(value, axes), wanted.axes), wanted.value.dtype)]

    arrays = [x for factor in result.factors for x in factor.arrays]
    needs = [x.value for x in (*launch.arrays, *arrays, *(x.array for x in result.gate.conditions))]
    return Substitute(needs, [result.array.value], emit, result.array.op.location)


def _emit_input(x: Input, values: Values) -> Labelled:
    if isinstance(x.source, Label):
        return Labelled(ops.iota([x.source.size], 0, x.dtype), ((x.source,),))
    (array,) = x.arrays
    value = ops.convert(values[array.value], x.dtype)
    return Labelled(1 / value if x.is_inverted else value, array.axes)


def _lowered(total: Total, lowering: Lowering) -> Scaled:
    """The term of a total, less any scale that can be applied after the sweep."""
    if total.reduction.by == "maximum":
        return Scaled(lowering.exact(total.reduction.term))
    term = lowering.scaled(total.reduction.term)
    return Scaled(term.emit()) if total.dtype == F16 else term


def _graph_of(parameters: Sequence[Value], results: Sequence[Value]) -> Graph:
    steps = tuple(x.op for x in ancestors(*results) if x.op)
    return rewrite(Graph(tuple(parameters), steps, tuple(results)), Rules())


class _Launch:
    def __init__(self, group: Group, terms: Terms, hiding: Hiding, target: Target) -> None:
        region, reductions = terms.region, [x.reduction for x in group.totals]
        self._group, self._region, self._target = group, region, target
        self._kept, self._swept = reductions[0].kept, region.across(reductions[0].kept)
        self._outer = tuple(x for x in region.scores.labels if x not in (region.query, region.key))
        self._logits, self._skips = hiding.logits, all(map(hiding.hides, reductions))
        self._gates = {
            x: terms.mask_of(*Factors.of(x.reduction.term).gates) or Mask()
            for x in (group.totals[1:] if group.shift else ())
        }
        self._matrices = {x: by for x in group.totals if isinstance(by := x.reduction.by, Labelled)}
        self._lower(terms)
        self._products = [x.source for x in self._inputs if isinstance(x.source, InnerProduct)]
        self._check()
        self._rows, self._step = choose_tile(
            self._kept.size,
            self._swept.size,
            [x.width * x.dtype.itemsize for x in self._products],
            [(by.width, x.dtype.itemsize) for x, by in self._matrices.items()],
            target.chip.cube,
            is_online=group.shift is not None,
        )

    def _lower(self, terms: Terms) -> None:
        """Makes the graphs for any tile and for one that needs no mask, and finds their inputs."""
        totals, shift = self._group
        inputs: dict[Input, Value] = {}
        lowerings = (Lowering(terms, inputs, shown) for shown in (Mask(), self._logits.mask))
        masked, unmasked = ([_lowered(x, lowering) for x in totals] for lowering in lowerings)
        self.scales = {total: x.scale for total, x in zip(totals, masked, strict=True)}
        results = [x.value for x in masked]
        pairs = zip(unmasked, masked, strict=True)
        plain = [Scaled(x.value, x.scale / y.scale).emit() for x, y in pairs]

        maximum = inputs.pop(Input(shift)) if shift else Value(Type((), F32))
        used = ancestors(*results)
        self._inputs = [x for x, value in inputs.items() if value in used]
        parameters = [*(inputs[x] for x in self._inputs), maximum]
        self._terms = _graph_of(parameters, results)
        self._unmasked_terms = self._terms if plain == results else _graph_of(parameters, plain)

    @property
    def arrays(self) -> list[Labelled]:
        inputs = [array for x in self._inputs for array in x.arrays]
        masks = [x.array for gate in self._gates.values() for x in gate.conditions]
        return [*inputs, *self._matrices.values(), *masks, *ranges.arrays_of(self._logits)]

    def _check(self) -> None:
        region = self._region
        if len(self._terms.ops) > _MOST_OPERATIONS or not 0 < len(self._products) <= _MOST_PRODUCTS:
            raise UnknownFormError("it is too intricate for one kernel")
        factors = [x for product in self._products for x in (product.queries, product.keys)]
        for x in (*factors, *self._matrices.values()):
            outer = x.outer
            if not x.is_matrix or not outer <= set(region.scores.labels):
                raise UnknownFormError("its heads are not vectors")
            if (region.query in outer) == (region.key in outer) or x.value.dtype not in FLOATS:
                raise UnknownFormError("it multiplies other than floats along the queries or keys")
            if x.width > _WIDEST_HEAD:
                raise UnknownFormError(f"its heads are wider than {_WIDEST_HEAD}")
        for x in (y for given in self._inputs for y in given.arrays if y.name in ELEMENTWISE):
            is_shared = len(x.labels) < len(region.scores.labels)
            most = most_mask_bytes(self._target, is_shared=is_shared)
            if region.spans(x) and x.value.bytes > most:
                raise UnknownFormError("its mask, bias or dropout would take too much memory")

    def emit(self, values: Values) -> dict[Total, Labelled]:
        """Emits the launch. Equal ones merge as they are traced, so each result may call this."""
        kept, rows = self._kept, self._rows
        table = ranges.emit_ranges(self._logits, self._region, values, kept, rows, self._skips)
        tiles, outer = table.shape[1], ranges.outer_labels(self._logits, self._region)
        operands = [table]
        table_strides = self._strides([*outer, kept], [*(x.size for x in outer), tiles, 4])

        def add(x: Labelled) -> Strides:
            operands.append(x.value)
            return self._strides(x.labels, [label.size for label in x.labels])

        inputs: list[SweptProduct | Strides] = []
        for given in self._inputs:
            if isinstance(product := given.source, InnerProduct):
                factors = given.arrays if kept == self._region.query else given.arrays[::-1]
                pair = (add(self._in_rows(x, values, product.dtype)) for x in factors)
                inputs.append(SweptProduct(*pair))
            else:
                inputs.append(add(self._in_lanes(_emit_input(given, values))))
        reductions = tuple(
            by if isinstance(by := x.reduction.by, str) else add(self._in_rows(by, values, x.dtype))
            for x in self._group.totals
        )
        sweep = Sweep(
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
            reach=self._reach(),
        )
        widths = [1 if isinstance(x, str) else x.width for x in reductions]
        types = [Type((size_of(self._outer), tiles * rows, n), F32) for n in widths]
        types += self._scratch(sweep)
        if sweep.is_online:
            size = CUBE_SIDE * _WIDEST_HEAD
            operands += (full((size,), 0, x.dtype) for x in self._matrices)
        results = ops.call_kernel(SweepKernel(sweep=sweep), operands, types)
        totals = {x: self._total(x, y) for x, y in zip(self._group.totals, results, strict=False)}
        peak = totals[self._group.totals[0]]
        for x, gate in self._gates.items():
            # The kernel gives 0 where the maximum is minus infinity, and the program gives NaN.
            total, axes = totals[x]
            total = ops.select(arranged(peak, axes).eq(-math.inf), math.nan, total)
            totals[x] = Labelled(self.gated(Labelled(total, axes), gate, values), axes)
        return totals

    def gated(self, total: Labelled, gate: Mask, values: Values) -> Value:
        """Gives 0 wherever the `gate` let nothing into the `total`."""
        query, key = self._region.query, self._region.key
        if gate == Mask() or (self._kept == query and gate.leaves_no_row_empty(query, key)):
            return total.value
        is_open = arranged(gate.shows_any(values.arranged, query, key, self._swept), total.axes)
        return ops.select(is_open, total.value, 0)

    def _reach(self) -> tuple[float, float]:
        mask = self._logits.mask if self._skips else Mask()
        is_by_queries = self._kept == self._region.query
        return (mask.lowest, mask.highest) if is_by_queries else (-mask.highest, -mask.lowest)

    def _strides(self, labels: Sequence[Label], sizes: Sequence[int]) -> Strides:
        strides = dict(zip(labels, row_major_strides(sizes), strict=False))
        outer = tuple(strides.get(x, 0) for x in self._outer)
        width = next((x.size for x in labels if x.axis == OTHER), 0)
        return Strides(outer, strides.get(self._kept, 0), strides.get(self._swept, 0), width)

    def _in_lanes(self, x: Labelled) -> Labelled:
        """An input with the swept axis last, or if it lacks that, the kept one."""
        last = [label for label in (self._kept, self._swept) if label in x.labels] or [self._kept]
        axes = tuple((label,) for label in (*(y for y in x.labels if y not in last), *last))
        return Labelled(arranged(x, axes), axes)

    def _in_rows(self, x: Labelled, values: Values, dtype: DType) -> Labelled:
        """A matrix whose tiles are contiguous, since each is read many times, and whole blocks."""
        along = self._kept if self._kept in x.labels else self._swept
        rows, width = [(y,) for y in (*self._outer, along) if y in x.labels], x.width
        value = values.arranged(x, (*rows, (Label(OTHER, width),)))
        zeros = [0] * len(rows)
        value = ops.pad(ops.convert(value, dtype), 0, [*zeros, 0], [*zeros, -width % CUBE_SIDE])
        return Labelled(value, (*rows, (Label(OTHER, value.shape[-1]),)))

    def _scratch(self, sweep: Sweep) -> list[Type]:
        tiles = [(self._step, x.dtype) for x in self._inputs if isinstance(x.source, InnerProduct)]
        tiles += [(self._step, x.dtype) for x in self._matrices]
        tiles += [(x.width, F32) for x in sweep.matrices if sweep.is_online]
        rows = self._target.cube_cores * CHANNEL_DEPTH * self._rows
        return [Type((rows, width), dtype) for width, dtype in tiles]

    def _total(self, total: Total, result: Value) -> Labelled:
        """Drops the rows that the last tile repeats, and the columns that pad a head."""
        length, stored = self._kept.size, result.shape[1]
        labels = [*self._outer, self._kept]
        if stored > length:
            whole = stored - self._rows
            parts = (0, whole), (stored - (length - whole), stored)
            result = ops.concatenate([ops.slice_axis(result, 1, *x) for x in parts], 1)
        if total in self._matrices:
            labels.append(Label(OTHER, self._matrices[total].width))
            result = ops.slice_axis(result, 2, 0, labels[-1].size)
        return Labelled(ops.reshape(result, [x.size for x in labels]), tuple((x,) for x in labels))
