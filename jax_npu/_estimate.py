"""What a compiled program would cost on the chip, without running it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

import jax

from jax_npu._backend import start_compiler
from jax_npu._jax_internals.executables import platform_of
from stablehlo_lowering.program.cost import Cost, Row

_MOST_ROWS = 30
_HEADINGS = f"{'ms':>10}{'share':>7}{'MB moved':>12}{'launches':>10}  {'bound by':11}source"


@dataclass(frozen=True, repr=False)
class Estimate:
    """The modelled cost of one run, on each of its devices. It prints as a table.

    `seconds` is device time. `launches` counts copies and fills too. A counted loop counts all its
    trips, a `while` loop one, and a `cond` its slowest branch. `peak_bytes` is device memory:
    arguments, results and temporaries. Collectives and transfers that run beside other work add
    `exposed_seconds` to `seconds`, and spend `hidden_seconds` more behind that work.
    """

    seconds: float
    bytes: int
    launches: int
    peak_bytes: int
    exposed_seconds: float
    hidden_seconds: float
    _chip: str = field(kw_only=True)
    _capacity: int = field(kw_only=True)
    _cost: Cost = field(kw_only=True)

    def __repr__(self) -> str:
        fits = "of" if self.peak_bytes <= self._capacity else "which does not fit in"
        lines = [
            f"Modelled for one {self._chip}: {1e3 * self.seconds:,.3f} ms,"
            f" {self.bytes / 1e6:,.1f} MB moved, {self.launches:,} launches",
            f"Peak memory: {_size(self.peak_bytes)}, {fits} {_size(self._capacity)}",
        ]
        if self.exposed_seconds or self.hidden_seconds:
            lines.append(
                f"Collectives and host transfers: {1e3 * self.exposed_seconds:,.3f} ms exposed,"
                f" {1e3 * self.hidden_seconds:,.3f} ms hidden behind other work"
            )
        lines += ["", _HEADINGS, *map(self._line, _first_and_rest(self._cost.rows))]
        lines += ["", self._cost.memory_report()]
        for remark, count in Counter(self._cost.remarks).items():  # Layers repeat each other's.
            lines.append(remark if count == 1 else f"{remark} [{count} times]")
        return "\n".join(lines)

    def _line(self, row: Row) -> str:
        share = row.seconds / self.seconds if self.seconds else 0
        notes = " [in a while loop, counted once]" * row.is_in_while
        if row.hidden_seconds:
            notes += f" [{1e3 * row.hidden_seconds:,.3f} ms more is hidden]"
        return (
            f"{1e3 * row.seconds:10,.3f}{share:7.1%}{row.bytes / 1e6:12,.1f}{row.launches:10,}"
            f"  {row.bound:11}{row.label}{notes}"
        )


def estimate(compiled: jax.stages.Compiled) -> Estimate:
    """Models a program from `jax.jit(f).lower(...).compile()`. Nothing runs or is allocated.

    Lower with `jax.ShapeDtypeStruct`s, and set JAX_NPU_SOC and JAX_NPU_DEVICE_COUNT, to ask about
    chips and models that are larger than the machine at hand.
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
    cost, memory = compilation.program.cost, compiled.memory_analysis()
    assert memory is not None
    given = memory.argument_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes
    return Estimate(
        seconds=sum(row.seconds for row in cost.rows),
        bytes=sum(row.bytes for row in cost.rows),
        launches=sum(row.launches for row in cost.rows),
        peak_bytes=given + memory.temp_size_in_bytes,
        exposed_seconds=sum(x.seconds for x in cost.rows if x.bound in ("links", "host link")),
        hidden_seconds=sum(row.hidden_seconds for row in cost.rows),
        _chip=compilation.runtime.soc,
        _capacity=compilation.runtime.memory_limit,
        _cost=cost,
    )


def _first_and_rest(rows: tuple[Row, ...]) -> list[Row]:
    if len(rows) <= _MOST_ROWS + 1:
        return list(rows)
    rest = rows[_MOST_ROWS:]
    others = Row(
        f"{len(rest):,} other sources",
        seconds=sum(row.seconds for row in rest),
        bytes=sum(row.bytes for row in rest),
        launches=sum(row.launches for row in rest),
        bound="",
        is_in_while=any(row.is_in_while for row in rest),
        hidden_seconds=sum(row.hidden_seconds for row in rest),
    )
    return [*rows[:_MOST_ROWS], others]


def _size(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB" if count >= 2**30 else f"{count / 2**20:,.2f} MiB"
