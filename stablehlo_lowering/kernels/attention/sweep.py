"""A *sweep*: one launch that reduces attention's scores along an axis, and never stores them.

Each task takes `rows` places of the *kept* axis, and goes along the *swept* axis a tile at a time.
The cube makes tiles of products, the vector cores compute *terms* from them lane by lane, and each
term is reduced, or multiplied by a matrix. Keys are swept for the output and the queries' gradient,
and queries for the gradients of the keys and the values.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from stablehlo_lowering.ir.graph import Graph
from stablehlo_lowering.ir.sizes import ceil_divide

SHORTEST_STEP = 32  # Along the swept axis.


class Strides(NamedTuple):
    """How an operand lies in memory. It has a stride of 0 along an axis that it lacks.

    A matrix has one of the two axes, and contiguous rows of `width`.
    """

    outer: tuple[int, ...]
    kept: int
    swept: int
    width: int = 0


class SweptProduct(NamedTuple):
    """The inner product of each row of one matrix with each row of another."""

    kept: Strides
    swept: Strides


@dataclass(frozen=True)
class Sweep:
    """The kernel's operands are the ranges, the inputs' arrays and the reductions' matrices.
    If it is online, there follows an array of zeros for each matrix.

    Its results are one for each reduction, [*outer, tiles * rows, width] in f32, and then scratch
    memory: for each product, for each term with a matrix, and if online for its product too. Where
    an axis does not divide into tiles, the last tile steps back to overlap the one before.

    Both graphs take the inputs and then the running maximum, and give the terms. For each task the
    ranges have four places on the swept axis: the terms count only between the first two, and
    between the other two nothing is masked, so that `unmasked_terms` will do.

    In an *online* sweep the first reduction is that maximum, and all other terms are proportional
    to exp(-maximum). Their sums are rescaled as it grows.
    """

    outer: tuple[int, ...]
    kept: int
    swept: int
    rows: int
    longest_step: int
    ranges: Strides
    inputs: tuple[SweptProduct | Strides, ...]
    terms: Graph
    unmasked_terms: Graph
    reductions: tuple[str | Strides, ...]
    is_online: bool
    likely_steps: float  # Of the longest, in an average task.

    @property
    def tiles(self) -> int:
        return ceil_divide(self.kept, self.rows)

    @property
    def products(self) -> list[SweptProduct]:
        return [x for x in self.inputs if isinstance(x, SweptProduct)]

    @property
    def matrices(self) -> list[Strides]:
        return [x for x in self.reductions if isinstance(x, Strides)]
