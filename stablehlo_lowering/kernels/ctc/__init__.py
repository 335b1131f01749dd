"""The custom calls of the CTC loss."""

from __future__ import annotations

import math
from collections.abc import Sequence

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.graph import Op, Type, Value
from stablehlo_lowering.ir.sizes import bucket
from stablehlo_lowering.kernels.ctc.lattice import Backward, ByClass, Forward, Lattice

_STRIP = 256  # The most positions of a target in one tile.


def forward(op: Op) -> Sequence[Value]:
    """(log_probs, labels, frame_counts, label_counts) to (losses, closing_odds, staying_odds)."""
    design = Forward(*_sizes(*op.operands[:2]))
    return ops.call_kernel(design, op.operands, [*op.types, _borders(design)])[:-1]


def backward(op: Op) -> Sequence[Value]:
    """(seeds, both odds, labels, frame_counts, label_counts) to the gradient in log_probs."""
    lattice, targets = op.operands[1].type, op.operands[3:]
    sizes = _sizes(op.result, targets[0])
    design = Backward(*sizes)
    *occupancies, _ = ops.call_kernel(design, op.operands, [lattice, lattice, _borders(design)])
    return ops.call_kernel(ByClass(*sizes), [*occupancies, *targets], op.types)


def _sizes(log_probs: Value, labels: Value) -> tuple[int, ...]:
    """The fields of a `Lattice`."""
    *batch, frames, samples, classes = log_probs.shape
    width = labels.shape[-1]
    return math.prod(batch), frames, samples, classes, width, bucket(width, 64, _STRIP)


def _borders(x: Lattice) -> Type:
    """Scratch memory for what the strips of a long target pass each other."""
    return Type((x.batch * x.samples, x.strips + 1, x.frames + 1), dtypes.F32)
