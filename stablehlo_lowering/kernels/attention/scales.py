"""Moves a scale on the queries, where Flax and Equinox put it, into the operator's own.

That saves a pass over the queries, and another over their gradient.
"""

from __future__ import annotations

from dataclasses import replace

from stablehlo_lowering.kernels.attention.axes import is_view, source
from stablehlo_lowering.kernels.attention.precision import as_scaling, sole_user
from stablehlo_lowering.kernels.attention.regions import Users
from stablehlo_lowering.kernels.attention.softmax import Attention, Output, Role

# The usual scale is one over the root of a head's width. Others may be what keeps scores in range.
_SMALLEST_SCALE = 1 / 32


def with_scales_folded(attention: Attention, users: Users) -> Attention:
    scaling = as_scaling(attention.query)
    # Statistics from elsewhere belong to the queries as the program rounded them.
    if scaling is None or not _SMALLEST_SCALE <= scaling[1] <= 1 or attention.shares_statistics:
        return attention
    query, factor = scaling

    def adjusted(output: Output) -> Output:
        if output.role is Role.KEY_GRADIENT:
            return replace(output, coefficient=output.coefficient * factor)
        return _with_next_scaling(output, users) if output.role is Role.QUERY_GRADIENT else output

    logits = replace(attention.logits, scale=attention.logits.scale * factor)
    outputs = tuple(map(adjusted, attention.outputs))
    return replace(attention, query=source(query), logits=logits, outputs=outputs)


def _with_next_scaling(output: Output, users: Users) -> Output:
    x = sole_user(output.array, users)
    while x is not None and is_view(x.op):
        x = sole_user(x, users)
    if x is None or set(x.labels) != set(output.array.labels) or not (scaling := as_scaling(x)):
        return output
    return replace(output, array=x, coefficient=output.coefficient * scaling[1])
