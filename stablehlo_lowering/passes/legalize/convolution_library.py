"""The library's convolution and its two gradients, within the limits that CANN documents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Type, Value
from stablehlo_lowering.ir.windows import Window
from stablehlo_lowering.program import Convolution

TYPES = (dtypes.F32, dtypes.F16, dtypes.BF16)

_MAX_AXIS = 1_000_000
_MAX_GROUPS = 65_535
_MAX_PADDING = 255
_MAX_DILATION = 255
_MAX_GRADIENT_WINDOW = 255
_MAX_3D_WINDOW = 511
_MAX_3D_STRIDE = 63

Shape = tuple[int, ...]
_ROLES: tuple[Literal["input", "weight", "output"], ...] = ("input", "weight", "output")


def call(
    x: Value | Shape,
    weight: Value | Shape,
    output: Value | Shape,
    windows: Sequence[Window],
    groups: int,
    allow_hf32: bool,
) -> Value | None:
    """Computes the one tensor that is given as a shape, or returns None if the library cannot.

    All are channels-first. For a gradient, `output` is the gradient of the convolution's output.
    The windows have no spacing, and their high padding is whatever gives the output's shape.
    """
    tensors = (x, weight, output)
    operands = [tensor for tensor in tensors if isinstance(tensor, Value)]
    computed = next(i for i, tensor in enumerate(tensors) if not isinstance(tensor, Value))
    x_shape, weight_shape, output_shape = (t.shape if isinstance(t, Value) else t for t in tensors)

    # The library pads what it can. The rest is added to the input, or cropped from its gradient.
    padding, lows, highs = [], [0, 0], [0, 0]
    for window, *lengths in zip(windows, x_shape[2:], output_shape[2:], strict=True):
        low, high, extra_high = _padding(window, *lengths, symmetric=len(windows) != 2)
        padding += [low, high]
        lows.append(window.low - low)
        highs.append(extra_high)
    shapes = (tuple(map(sum, zip(lows, x_shape, highs, strict=True))), weight_shape, output_shape)

    dtype, addresses = operands[0].dtype, [ops.operand_address(0), ops.operand_address(1)]
    addresses.insert(computed, ops.result_address(0))
    dense = [ops.dense_tensor(a, Type(s, dtype)) for a, s in zip(addresses, shapes, strict=True)]
    step = Convolution(
        label="",
        computes=_ROLES[computed],
        input=dense[0],
        weight=dense[1],
        output=dense[2],
        stride=tuple(window.stride for window in windows),
        padding=tuple(padding[::2] if padding[::2] == padding[1::2] else padding),
        dilation=tuple(window.dilation if window.taps > 1 else 1 for window in windows),
        groups=groups,
        allow_hf32=allow_hf32,
    )
    if not _is_within_limits(step):
        return None
    if isinstance(x, Value):
        operands[0] = ops.pad(x, 0, lows, highs)
    (result,) = ops.call_step(step, operands, [Type(shapes[computed], dtype)])
    if isinstance(x, Value):
        return result
    return ops.pad(result, 0, [-n for n in lows], [-n for n in highs])


def _is_within_limits(step: Convolution) -> bool:
    rank, window = len(step.stride), step.weight.shape[2:]
    sizes = *step.input.shape, *step.weight.shape, *step.output.shape, *step.stride
    return (
        1 <= rank <= 3
        and all(1 <= n <= _MAX_AXIS for n in sizes)
        and step.groups <= _MAX_GROUPS
        and max(step.dilation) <= _MAX_DILATION
        and (step.computes == "output" or max(window) <= _MAX_GRADIENT_WINDOW)
        and (rank < 3 or (max(window) <= _MAX_3D_WINDOW and max(step.stride) <= _MAX_3D_STRIDE))
    )


def _padding(window: Window, inputs: int, outputs: int, *, symmetric: bool) -> tuple[int, int, int]:
    """The library's low and high padding for one axis, and the high padding that is left to us."""
    least = window.least_high(inputs, outputs)
    most = least + window.stride - 1
    limit = min(window.reach - 1, _MAX_PADDING)  # No window is all padding.
    low = _clamp(min(window.low, most) if symmetric else window.low, 0, limit)
    high = low if symmetric else _clamp(_clamp(low, least, most), 0, limit)
    return low, high, _clamp(high, least, most) - high


def _clamp(value: int, least: int, most: int) -> int:
    return max(least, min(value, most))
