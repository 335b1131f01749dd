"""The library's convolution and its two gradients, within the limits that CANN documents."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Type, Value
from stablehlo_lowering.ir.windows import Window
from stablehlo_lowering.passes.legalize.dot import product_of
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


@dataclass(frozen=True)
class _Call:
    """`computed` is the place, in `_ROLES` and in `shapes`, of the tensor that is written."""

    computed: int
    shapes: tuple[Shape, ...]
    dtype: dtypes.DType
    stride: Shape
    padding: Shape
    dilation: Shape
    groups: int
    allow_hf32: bool

    def is_within_limits(self) -> bool:
        rank, window = len(self.stride), self.shapes[1][2:]
        is_gradient = _ROLES[self.computed] != "output"
        return (
            1 <= rank <= 3
            and all(1 <= n <= _MAX_AXIS for shape in (*self.shapes, self.stride) for n in shape)
            and self.groups <= _MAX_GROUPS
            and max(self.dilation) <= _MAX_DILATION
            and (not is_gradient or max(window) <= _MAX_GRADIENT_WINDOW)
            and (rank < 3 or (max(window) <= _MAX_3D_WINDOW and max(self.stride) <= _MAX_3D_STRIDE))
        )

    def step(self) -> Convolution:
        addresses = [ops.operand_address(0), ops.operand_address(1)]
        addresses.insert(self.computed, ops.result_address(0))
        x, weight, output = (
            ops.dense_tensor(address, Type(shape, self.dtype))
            for address, shape in zip(addresses, self.shapes, strict=True)
        )
        geometry = self.stride, self.padding, self.dilation, self.groups
        role = _ROLES[self.computed]
        return Convolution("", role, x, weight, output, *geometry, self.allow_hf32)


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
    is_pointwise = all(n == 1 for n in weight_shape[2:]) and groups == 1
    reach = zip(windows, x_shape[2:], output_shape[2:], strict=True)
    if is_pointwise and all(w.low == 0 and w.least_high(n, m) <= 0 for w, n, m in reach):
        return _pointwise(x, weight, output, [window.stride for window in windows], allow_hf32)

    # The library pads what it can. The rest is added to the input, or cropped from its gradient.
    padding, lows, highs = [], [0, 0], [0, 0]
    for window, *lengths in zip(windows, x_shape[2:], output_shape[2:], strict=True):
        low, high, extra_high = _padding(window, *lengths, symmetric=len(windows) != 2)
        padding += [low, high]
        lows.append(window.low - low)
        highs.append(extra_high)
    shapes = (tuple(map(sum, zip(lows, x_shape, highs, strict=True))), weight_shape, output_shape)

    dtype = operands[0].dtype
    planned = _Call(
        computed,
        shapes,
        dtype,
        tuple(window.stride for window in windows),
        tuple(padding[::2] if padding[::2] == padding[1::2] else padding),
        tuple(window.dilation if window.taps > 1 else 1 for window in windows),
        groups,
        allow_hf32,
    )
    if not planned.is_within_limits():
        return None
    if isinstance(x, Value):
        operands[0] = ops.pad(x, 0, lows, highs)
    (result,) = ops.call_step(planned.step(), operands, [Type(shapes[computed], dtype)])
    if isinstance(x, Value):
        return result
    return ops.pad(result, 0, [-n for n in lows], [-n for n in highs])


def _pointwise(
    x: Value | Shape,
    weight: Value | Shape,
    output: Value | Shape,
    strides: Sequence[int],
    allow_hf32: bool,
) -> Value:
    """A window of one is a matrix product, which unlike a convolution converts no layouts."""
    x_shape, weight_shape, (batch, _, *places) = (
        t.shape if isinstance(t, Value) else t for t in (x, weight, output)
    )
    channels_last = (0, *range(2, len(x_shape)), 1)
    spans = [(n - 1) * stride + 1 for n, stride in zip(places, strides, strict=True)]
    if isinstance(x, Value):
        x = ops.slice_(x, [0] * x.rank, [*x.shape[:2], *spans], [1, 1, *strides])

    def rows(t: Value | Shape) -> Value:
        """The tensor as [1, places, channels]."""
        assert isinstance(t, Value)
        return ops.reshape(ops.transpose(t, channels_last), (1, t.size // t.shape[1], t.shape[1]))

    def product(lhs: Value, rhs: Value, shape: Sequence[int]) -> Value:
        return ops.reshape(
            ops.convert(product_of(lhs, rhs, lhs.dtype, allow_hf32), lhs.dtype), shape
        )

    if not isinstance(weight, Value):
        return product(ops.swap_last_axes(rows(output)), ops.swap_last_axes(rows(x)), weight_shape)
    matrix = ops.reshape(weight, (1, *weight_shape[:2]))
    if isinstance(x, Value):
        result = product(rows(x), matrix, (batch, *places, weight_shape[0]))
    else:
        result = product(rows(output), ops.swap_last_axes(matrix), (batch, *places, x_shape[1]))
        highs = [n - span for n, span in zip(x_shape[2:], spans, strict=True)]
        gaps = [0, *(stride - 1 for stride in strides), 0]
        result = ops.pad(result, 0, [0] * result.rank, [0, *highs, 0], gaps)
    return ops.transpose(result, (0, result.rank - 1, *range(1, result.rank - 1)))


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
