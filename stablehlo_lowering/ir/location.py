"""Where an operation came from in the user's program. Read only when it is needed."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxlib.mlir import ir

_Frame = tuple[str, str]  # A file and a line.

_FRAME = re.compile(r'"([^"]*)":(\d+):\d+')
_INSTALLED = re.compile(r".*/(?:site|dist)-packages/([^/]+)")  # With the package's name.
_OURS = re.compile(r"/jax_npu/(_|losses/)")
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

    def statement(self) -> Hashable:
        """Equal for the operations of one run of a source line, such as all those of a `gelu`."""
        here, outer = self.mlir, None
        while isinstance(here, ir.NameLoc | ir.CallSiteLoc):
            if isinstance(here, ir.NameLoc):
                here = here.child_loc
            else:
                outer, here = here.caller, here.callee
        line = here.start_line if isinstance(here, ir.FileLineColLoc) else None
        return line, outer, self.caller and self.caller.statement()

    def _frames(self) -> list[_Frame]:
        """Innermost first. JAX has left out its own, and those of packages that ask it to."""
        return [frame for x in self._chain() for frame in _FRAME.findall(str(x.mlir))]

    def line(self) -> _Frame | None:
        """The innermost file and line outside installed libraries, or else the innermost of all."""
        frames = self._frames()
        own = (x for x in frames if not _OURS.search(x[0]) and not _package(x[0]))
        return next(own, frames[0] if frames else None)

    def describe(self) -> str:
        """For an error: the source line, and the operation's scope."""
        line = ":".join(self.line() or ["an unknown source line"])
        return f"{line} ({self.scope()})" if self.scope() else line

    def label(self) -> str:
        """For a table: the scope, and the source line without its folder."""
        lines, scope = " from ".join(self._lines()), _PLUMBING.sub("", self.scope())
        return f"{scope} ({lines})".strip() if lines else scope

    def _lines(self) -> list[str]:
        """The user's innermost line, after the innermost one of any library that it calls.

        That library may build on others, as a collection of models does on Flax. Their lines would
        be the same for every layer, and so would say less.
        """
        frames = [x for x in self._frames() if not _OURS.search(x[0])]
        called = [*itertools.takewhile(lambda x: _package(x[0]), frames)]
        lines = [_short(x) for x in frames[len(called) : len(called) + 1]]
        if called:
            package = _package(called[-1][0])
            innermost = next(x for x in called if _package(x[0]) == package)
            folder = "" if package.endswith(".py") else f"{package}/"
            lines.insert(0, folder + _short(innermost))
        return lines


@functools.cache
def _package(file: str) -> str:
    """The installed package that holds a file, if any."""
    return found[1] if (found := _INSTALLED.match(file)) else ""


def _short(frame: _Frame) -> str:
    return f"{frame[0].rpartition('/')[2]}:{frame[1]}"


class CallSite(Location):
    """The location of a call, which the inlined operations are placed under."""


class Remark(NamedTuple):
    """Tells the user what became of something in the program."""

    subject: str
    location: Location
    outcome: str

    def __str__(self) -> str:
        return f"{self.subject} at {self.location.describe()}: {self.outcome}"
