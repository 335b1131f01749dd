"""Refuses the convolutions that the partitioner of jaxlib 0.10 gets wrong, if they reach it.

When it splits a convolution's window among devices, it adds up the results of all of them, even of
those that hold copies of the same piece. That shows as a sum with more terms than there are pieces.
`mending` keeps such convolutions from it, but only under Shardy, which is JAX's default.
"""

from __future__ import annotations

import math
import re

import jaxlib.version
from jaxlib.mlir import ir

from stablehlo_lowering.frontend.operations import attribute, find
from stablehlo_lowering.ir.errors import UnsupportedError
from stablehlo_lowering.ir.location import Location
from stablehlo_lowering.ir.sizes import ceil_divide

_IS_AFFECTED = jaxlib.version.__version_info__ < (0, 12)
_CONVOLUTION, _ALL_REDUCE = "stablehlo.convolution", "stablehlo.all_reduce"
_BETWEEN_SUMS = (_ALL_REDUCE, "stablehlo.dynamic_slice", "stablehlo.slice", "stablehlo.convert")
# The partitioner keeps an operation's name, so that carries the window's whole shape.
_NOTE = re.compile(r"<window ([\d,]+)>")


def note_windows(module: ir.Module) -> None:
    """Writes each convolution's whole window into its name, before the module is partitioned."""
    for op in find(module, _CONVOLUTION) if _IS_AFFECTED else ():
        note = f"<window {','.join(map(str, _window(op)))}>"
        named = op.location if isinstance(op.location, ir.NameLoc) else None
        name, child = (named.name_str, named.child_loc) if named else ("", op.location)
        op.location = ir.Location.name(name + note, child)


def refuse_miscounted(module: ir.Module) -> None:
    """Raises if the partitioned module counts a piece of some convolution twice."""
    for op in find(module) if _IS_AFFECTED else ():
        if isinstance(op.location, ir.NameLoc) and (note := _NOTE.search(op.location.name_str)):
            name = op.location.name_str.replace(note[0], "")
            op.location = ir.Location.name(name, op.location.child_loc)
            if op.name == _CONVOLUTION and _is_miscounted(op, list(map(int, note[1].split(",")))):
                raise UnsupportedError(
                    f"jax-npu cannot compile this convolution: jaxlib {jaxlib.version.__version__}"
                    " gives a wrong sum when it is split along a spatial axis and replicated over"
                    " another mesh axis. Leave jax_use_shardy_partitioner on, or use JAX 0.12\n"
                    f"  from {Location(op.location).describe()}"
                )


def _window(op: ir.Operation) -> list[int]:
    """The lengths of the axes that are summed: the features, and then the spatial ones."""
    numbers = attribute(op, "dimension_numbers")
    axes = (numbers["kernel_input_feature_dimension"], *numbers["kernel_spatial_dimensions"])
    return [ir.ShapedType(op.operands[1].type).shape[axis] for axis in axes]


def _is_miscounted(op: ir.Operation, whole: list[int]) -> bool:
    own, terms = _window(op), _terms_summed(op.result)
    if own == whole:  # Any sum is then the user's own, within `shard_map`.
        return False
    counts = [count for count in range(1, terms + 1) if terms % count == 0]
    pieces = (
        next((count for count in counts if ceil_divide(length, count) <= part), terms)
        for length, part in zip(whole, own, strict=True)
    )
    return math.prod(pieces) < terms


def _terms_summed(value: ir.Value) -> int:
    """How many devices' copies of the value are added up."""
    for use in value.uses:
        user = use.owner.operation
        if user.name in _BETWEEN_SUMS and len(user.results) == 1:
            ranks = len(attribute(user, "replica_groups")[0]) if user.name == _ALL_REDUCE else 1
            return ranks * _terms_summed(user.result)
    return 1
