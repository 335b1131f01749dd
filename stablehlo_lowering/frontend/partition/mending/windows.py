"""Windows that slide along sharded axes, as those of pooling and of convolutions do."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxlib.mlir import ir

from stablehlo_lowering.frontend.partition.mending.arrays import Array, integers
from stablehlo_lowering.frontend.partition.mending.moves import Padding, padded
from stablehlo_lowering.ir.windows import Window


def placement(windows: Sequence[Window]) -> dict[str, ir.Attribute]:
    """The attributes that all operations with windows share."""
    padding = np.array([(x.low, x.high) for x in windows], np.int64).reshape(-1, 2)
    return {
        "window_strides": integers([x.stride for x in windows]),
        "padding": ir.DenseElementsAttr.get(padding.data),
    }


def tamed(
    x: Array, fill: Array, windows: Sequence[Window], keeps_spacing: Sequence[int] = ()
) -> tuple[Array, list[Window]]:
    """The array and the windows in a form whose halos the partitioner counts rightly.

    Along sharded axes, no padding is negative, the array is not dilated, and there is a window for
    every shard. So there may be more windows than before, at the end.
    """
    paddings, simpler = [], []
    for axis, (window, length) in enumerate(zip(windows, x.shape, strict=True)):
        shards, padding = x.sharding.count(axis), Padding()
        if window != Window() and shards > 1:
            missing = max(shards - window.count(length), 0)
            window = window._replace(high=window.high + missing * window.stride)
            is_dilated = window.spacing > 1 and axis not in keeps_spacing
            if is_dilated or min(window.low, window.high) < 0:
                padding = Padding(window.low, window.high, window.spacing - 1)
                window = window.unpadded()
        paddings.append(padding)
        simpler.append(window)
    if any(map(any, paddings)):
        x = padded(x, fill, paddings, x.sharding)
    return x.own_copy(), simpler
