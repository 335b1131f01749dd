"""The operations that our own kernels take. A custom call is listed as "@" and its target.

Passes that look at more than one operation launch the others: attention, recurrences, compaction,
running totals and float64 products.
"""

from collections.abc import Sequence

from stablehlo_lowering.ir.dtypes import F64
from stablehlo_lowering.ir.graph import Op, Rule, Value
from stablehlo_lowering.kernels import cdist, ctc, gather, pallas, scatter, sort
from stablehlo_lowering.kernels.linear_algebra import rules as linear_algebra
from stablehlo_lowering.kernels.sort import top_k


def _in_float32(rule: Rule) -> Rule:
    """For a kernel that computes in float32. `jax_npu` sends plain JAX for float64 instead."""

    def checked(op: Op) -> Value | Sequence[Value] | None:
        if any(x.dtype == F64 for x in op.operands):
            raise op.unsupported("this kernel does not take float64")
        return rule(op)

    return checked


RULES = linear_algebra.RULES.joined(
    {
        "lookup": gather.lower,
        "stablehlo.scatter": scatter.lower,
        "stablehlo.sort": sort.lower,
        "chlo.top_k": top_k.exact,
        "mhlo.topk": top_k.exact,  # As XLA's partitioner leaves it.
        "@mhlo.topk": top_k.exact,
        "@ApproxTopK": top_k.approximate,
        "@npu_pallas": pallas.lower,
        "@npu_cdist": _in_float32(cdist.forward),
        "@npu_cdist_backward": _in_float32(cdist.backward),
        "@npu_ctc": _in_float32(ctc.forward),
        "@npu_ctc_backward": _in_float32(ctc.backward),
    }
)
