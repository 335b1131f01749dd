"""Round figures for one vector core, by which rules choose between ways to launch kernels.

They only rank the ways. What is launched is timed by `schedule/cost/`, from its `Effort`.
"""

from stablehlo_lowering.cost.lanes import elementwise_cost
from stablehlo_lowering.ir.definitions import ELEMENTWISE
from stablehlo_lowering.ir.graph import Graph

LAUNCH = 7000  # With the first load and the last store of a small kernel.
WAIT = 230  # For a DMA to start, or for a scalar read of device memory.
BYTE = 1 / 60  # That is loaded.
CALL = 34  # Of the vector unit, on a short row.
SCALAR_UPDATE = 7
# For each lane.
SEARCH = 0.5  # To pick out the slots that a core owns.
MASKED_REDUCTION = 0.13
SHUFFLE = 0.35  # With its bounds and its select.
TRANSPOSE = 0.5  # Through device memory.
SORT = 7.5


def float64_operations(body: Graph) -> int:
    """The scalar instructions that a region's float64 arithmetic takes for each element."""
    return sum(
        elementwise_cost(
            op.name, op.operands[-1].dtype, op.result.dtype, None, True
        ).float64_operations
        for op in body.ops
        if op.name in ELEMENTWISE
    )
