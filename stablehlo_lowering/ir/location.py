"""Where an operation came from in the user's program. Read only when it is needed."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import NamedTuple

from jaxlib.mlir import ir

_FRAME = re.compile(r'"([^"]*)":(\d+):\d+')
_LIBRARY = re.compile(r"/((site|dist)-packages/|jax_npu/(_|losses/))")
_PLUMBING = re.compile(r"(while/body|closed_call)/")  # JAX's own scopes, which tell users nothing.


@dataclass(slots=True, eq=False)
class Location:
    """An MLIR location, and that of the call through which its function was inlined."""

    mlir: ir.Location | None = None
    caller: Location | None = None
    _label: str | None = field(default=None, init=False)

    def called_from(self, caller: Location) -> Location:
        """This location in a function that is being inlined. Other copies keep their own."""
        if not isinstance(caller, CallSite):
            return self
        return Location(self.mlir, self.caller.called_from(caller) if self.caller else caller)

    def _chain(self) -> list[Location]:
        return [self, *(self.caller._chain() if self.caller else ())]

    def scope(self) -> str:
        """JAX's name for the operation, under the user's `named_scope`s."""
        names = (x.mlir.name_str for x in self._chain()[::-1] if isinstance(x.mlir, ir.NameLoc))
        return "/".join(names)

    def line(self) -> tuple[str, str] | None:
        """The innermost file and line outside installed libraries, or else the innermost of all."""
        frames = [frame for x in self._chain() for frame in _FRAME.findall(str(x.mlir))]
        own = (frame for frame in frames if not _LIBRARY.search(frame[0]))
        return next(own, frames[0] if frames else None)

    def describe(self) -> str:
        """For an error: the source line, and the operation's scope."""
        line = ":".join(self.line() or ["an unknown source line"])
        return f"{line} ({self.scope()})" if self.scope() else line

    def label(self) -> str:
        """For a table: the scope, and the source line without its folder."""
        if self._label is None:
            line, scope = self.line(), _PLUMBING.sub("", self.scope())
            place = f"({PurePath(line[0]).name}:{line[1]})" if line else ""
            self._label = f"{scope} {place}".strip()
        return self._label


class CallSite(Location):
    """The location of a call, which the inlined operations are placed under."""


class Remark(NamedTuple):
    """Tells the user what became of something in the program."""

    subject: str
    location: Location
    outcome: str

    def __str__(self) -> str:
        return f"{self.subject} at {self.location.describe()}: {self.outcome}"
