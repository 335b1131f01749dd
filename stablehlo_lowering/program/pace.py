"""How long the device stands idle because the host has yet to launch its next step.

The host only queues steps, so it runs ahead while the device works, until it waits for a result.
"""

from __future__ import annotations

from typing import NamedTuple


class _Race(NamedTuple):
    """Steps with no wait among them.

    The device never runs dry if the host starts with the `needed` lead. By the last step, that lead
    has grown by `gained`, which is the device's time less the host's.
    """

    needed: float = 0.0
    gained: float = 0.0

    def then(self, other: _Race) -> _Race:
        return _Race(max(self.needed, other.needed - self.gained), self.gained + other.gained)


class Pace(NamedTuple):
    """Any steps: those before the first wait and, if there is one, those after the last.

    A wait ends the host's lead, so the `idle` time between waits depends on nothing around them.
    """

    first: _Race = _Race()
    idle: float = 0.0
    last: _Race | None = None

    @staticmethod
    def of_step(launch_seconds: float, device_seconds: float) -> Pace:
        return Pace(_Race(launch_seconds, device_seconds - launch_seconds))

    def then(self, other: Pace) -> Pace:
        if self.last is None:
            return Pace(self.first.then(other.first), other.idle, other.last)
        joined = self.last.then(other.first)
        if other.last is None:
            return Pace(self.first, self.idle, joined)
        return Pace(self.first, self.idle + joined.needed + other.idle, other.last)

    def repeated(self, count: int) -> Pace:
        if count == 0:
            return Pace()
        later = (count - 1) * self.idle_in_each_repeat
        if self.last is None:
            return Pace(_Race(self.first.needed + later, count * self.first.gained))
        return self._replace(idle=self.idle + later)

    @property
    def idle_in_each_repeat(self) -> float:
        """The device's idle time when the steps follow a run of themselves."""
        if self.last is None:
            return max(-self.first.gained, 0)
        return self.last.then(self.first).needed + self.idle


WAIT = Pace(last=_Race())
