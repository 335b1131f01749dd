"""Sliding windows, as pooling and convolutions have them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.graph import Op, Value


class Window(NamedTuple):
    """How windows move along one axis. `spacing` dilates the array, and `dilation` the window."""

    taps: int = 1
    stride: int = 1
    low: int = 0
    high: int = 0
    spacing: int = 1
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def count(self, length: int) -> int:
        """How many windows there are on an axis that has yet to be padded and dilated."""
        padded = self.low + length + max(length - 1, 0) * (self.spacing - 1) + self.high
        return (padded - self.reach) // self.stride + 1

    def least_high(self, length: int, count: int) -> int:
        """The least high padding that gives so many windows on an axis that is already dilated.

        Up to `stride - 1` more gives as many.
        """
        return (count - 1) * self.stride + self.reach - self.low - length

    def is_cumulative(self, length: int) -> bool:
        return self in (Window(length, low=length - 1), Window(length, high=length - 1))

    def unpadded(self) -> Window:
        return self._replace(low=0, high=0, spacing=1)


def windowed(x: Value, fill: Value | float, axes: Sequence[Window]) -> Value:
    """An array with the axes of the result, and then one for the taps along each of those."""
    gaps = [a.spacing - 1 for a in axes]
    shape = [*map(Window.count, axes, x.shape), *(a.taps for a in axes)]
    x = ops.pad(x, fill, [a.low for a in axes], [a.high for a in axes], gaps)
    steps = [*enumerate(a.stride for a in axes), *enumerate(a.dilation for a in axes)]
    return ops.view(x, shape, [0] * x.rank, steps)


def read_windows(
    attribute: Callable[[str], Any],
    taps: Sequence[int],
    spacings: str = "base_dilations",
    dilations: str = "window_dilations",
) -> list[Window]:
    """The windows of a StableHLO operation. A convolution has other names for its dilations."""
    ones, padding = [1] * len(taps), attribute("padding") or [(0, 0)] * len(taps)
    lows, highs = ([pair[side] for pair in padding] for side in (0, 1))
    strides, *dilated = (attribute(x) or ones for x in ("window_strides", spacings, dilations))
    return list(map(Window, taps, strides, lows, highs, *dilated))


def windows_of(op: Op) -> list[Window]:
    """One for each axis of a `reduce_window` or a `select_and_scatter`."""
    taps = op.attrs.get("window_dimensions") or [1] * op.operands[0].rank
    return read_windows(op.attrs.get, taps)
