"""What a program is expected to cost. Every time here is modelled."""

from msgspec import Struct


class Row(Struct, frozen=True):
    """All runs of the steps that have one label. Those in a `while` loop count one trip of it.

    `bound` names what takes most of the time. `seconds` leaves out the `hidden_seconds` during
    which the device does other work.
    """

    label: str
    seconds: float
    bytes: int
    launches: int
    bound: str
    is_in_while: bool = False
    hidden_seconds: float = 0.0


class Array(Struct, frozen=True):
    bytes: int
    type: str
    source: str


class Cost(Struct, frozen=True):
    """A program's totals, which count a loop's body once as XLA does, and its reports.

    Every step is a launch. `rows` are slowest first. `largest` are among the arrays alive when
    most memory is in use. `remarks` tell of choices for which users may change their program.
    """

    flops: int = 0
    bytes_accessed: int = 0
    launches: int = 0
    rows: tuple[Row, ...] = ()
    largest: tuple[Array, ...] = ()
    remarks: tuple[str, ...] = ()

    def memory_report(self) -> str:
        lines = (f"{x.bytes / 2**20:14,.1f} MiB  {x.type}  {x.source}" for x in self.largest)
        return "\n".join(["The largest arrays alive at the peak:", *lines])
