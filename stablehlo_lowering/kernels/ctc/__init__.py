"""The custom calls of the CTC loss."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.definitions import Effort
from stablehlo_lowering.ir.graph import Op, Type, Value
from stablehlo_lowering.ir.sizes import bucket, ceil_divide
from stablehlo_lowering.kernels.ctc.lattice import Backward, ByClass, Forward

_STRIP = 256  # The most positions of a target in one tile.
_CALLS_PER_FRAME = 30


def forward(op: Op) -> Sequence[Value]:
    """(log_probs, labels, frame_counts, label_counts) to (losses, closing_odds, staying_odds)."""
    sizes = _sizes(*op.operands[:2])
    return _launch(Forward, op.operands, [*op.types, _borders(sizes)], sizes)[:-1]


def backward(op: Op) -> Sequence[Value]:
    """(seeds, both odds, labels, frame_counts, label_counts) to the gradient in log_probs."""
    lattice, targets = op.operands[1].type, op.operands[3:]
    sizes = _sizes(op.result, targets[0])
    types = [lattice, lattice, _borders(sizes)]
    *occupancies, _ = _launch(Backward, op.operands, types, sizes)
    return _launch(ByClass, [*occupancies, *targets], op.types, sizes)


def _sizes(log_probs: Value, labels: Value) -> dict[str, Any]:
    *batch, frames, samples, classes = log_probs.shape
    width = labels.shape[-1]
    sizes = {"batch": math.prod(batch), "frames": frames, "samples": samples, "classes": classes}
    return sizes | {"width": width, "lanes": bucket(width, 64, _STRIP)}


def _borders(sizes: dict[str, Any]) -> Type:
    """Scratch memory for what the strips of a long target pass each other."""
    strips = ceil_divide(sizes["width"], sizes["lanes"])
    return Type((sizes["batch"] * sizes["samples"], strips + 1, sizes["frames"] + 1), dtypes.F32)


def _launch(
    design: type[Forward | Backward | ByClass],
    operands: Sequence[Value],
    types: Sequence[Type],
    sizes: dict[str, Any],
) -> Sequence[Value]:
    samples = sizes["batch"] * sizes["samples"]
    steps = samples * sizes["frames"] * ceil_divide(sizes["width"], sizes["lanes"])
    calls = _CALLS_PER_FRAME * steps
    effort = Effort(samples, calls * sizes["lanes"], calls, waits=steps)
    return ops.call_kernel(design(**sizes), operands, types, effort)
