"""What a compiled program would cost on the chip, without running it."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import get_args

import jax

from jax_npu._backend import start_compiler
from jax_npu._jax_internals.executables import platform_of
from jax_npu._report import notes
from jax_npu._report.page import Page
from jax_npu._report.rows import rolled_up
from jax_npu._report.trips import Trips, trips_of_loops, while_loops
from stablehlo_lowering.program.cost import Cost, Kind, Row
from stablehlo_lowering.program.timeline import run_of, timed


@dataclass(frozen=True, repr=False)
class Estimate:
    """The modelled cost of one run, on each of its devices. It prints as a table.

    `seconds` is `device_seconds` and the time for which the device waits for the host, and
    `seconds_by_kind` adds up to it. `launches` counts copies and fills too. `peak_bytes` is device
    memory: arguments, results and temporaries. Collectives and transfers that run beside other work
    add `exposed_seconds` to `seconds`, and spend `hidden_seconds` more behind that work.
    `assumptions` say what was taken for granted, such as the trips of a `while` loop.
    """

    seconds: float
    bytes: int
    launches: int
    peak_bytes: int
    exposed_seconds: float
    hidden_seconds: float
    device_seconds: float
    seconds_by_kind: dict[str, float] = field(hash=False)
    assumptions: tuple[str, ...]
    _rows: tuple[Row, ...] = field(kw_only=True)
    _host_verdict: str = field(kw_only=True)
    _capacity: int = field(kw_only=True)
    _cost: Cost = field(kw_only=True)

    def __repr__(self) -> str:
        return self._page().text()

    def _repr_html_(self) -> str:
        return self._page().html()

    def _page(self) -> Page:
        fits = "of" if self.peak_bytes <= self._capacity else "which does not fit in"
        summary = [
            f"Modelled for one {self._cost.machine.name}: {1e3 * self.seconds:,.3f} ms,"
            f" {self.bytes / 1e6:,.1f} MB moved, {self.launches:,} launches",
            f"Peak memory: {_size(self.peak_bytes)}, {fits} {_size(self._capacity)}",
        ]
        if self.exposed_seconds or self.hidden_seconds:
            summary.append(
                f"Collectives and host transfers: {1e3 * self.exposed_seconds:,.3f} ms exposed,"
                f" {1e3 * self.hidden_seconds:,.3f} ms hidden behind other work"
            )
        if self._host_verdict:
            summary.append(self._host_verdict)
        rows, remarks = rolled_up(self._rows), [*notes.counted(self._cost.remarks)]
        return Page(summary, self.seconds_by_kind, rows, self.assumptions, remarks, self._cost)


def estimate(compiled: jax.stages.Compiled, *, trips: Trips = None) -> Estimate:
    """Models a program from `jax.jit(f).lower(...).compile()`. Nothing runs or is allocated.

    Lower with `jax.ShapeDtypeStruct`s, and set JAX_NPU_SOC and JAX_NPU_DEVICE_COUNT, to ask about
    chips and models that are larger than the machine at hand.

    `trips` are those of every `while` loop, or a dict with those of each: `{"solver": 40}`. A key
    is a named scope, a source line such as "model.py:12", or the loop's number in the report. An
    inner loop takes its trips in each trip of the outer one. A loop that is left out takes one.
    """
    if not isinstance(compiled, jax.stages.Compiled):
        raise TypeError(
            "estimate takes what jax.jit(f).lower(...).compile() gives,"
            f" not a {type(compiled).__name__}"
        )
    if (platform := platform_of(compiled._executable)) != "npu":
        raise ValueError(
            f"estimate takes a program compiled for the npu, but this one is for the {platform};"
            ' place its arguments on jax.devices("npu"), or set JAX_PLATFORMS=npu'
        )
    compilation = start_compiler().find(compiled.runtime_executable())
    memory = compiled.memory_analysis()
    assert memory is not None
    given = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes

    cost = compilation.program.cost
    steps = timed(compilation.steps, cost.steps, cost.machine)
    loops = while_loops(steps)
    known_trips = trips_of_loops(loops, trips)
    run = run_of(steps, known_trips)
    rows = (*run.device_rows(), *notes.host_rows(run))
    by_kind = {x: math.fsum(row.seconds for row in rows if row.kind == x) for x in get_args(Kind)}
    return Estimate(
        seconds=sum(by_kind.values()),
        bytes=sum(row.bytes for row in rows),
        launches=sum(row.launches for row in rows),
        peak_bytes=given + memory.temp_size_in_bytes,
        exposed_seconds=sum(x.seconds for x in rows if x.bound in ("links", "host link")),
        hidden_seconds=sum(row.hidden_seconds for row in rows),
        device_seconds=run.device_seconds,
        seconds_by_kind=by_kind,
        assumptions=(*notes.assumptions_of(run, loops, known_trips), *cost.machine.assumptions),
        _rows=rows,
        _host_verdict=notes.host_verdict(run),
        _capacity=compilation.runtime.memory_limit,
        _cost=cost,
    )


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
