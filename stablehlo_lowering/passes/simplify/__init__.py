"""Folds constants, composes views and tidies loops. Tracing drops repeated and dead code."""

from functools import reduce

from stablehlo_lowering.ir.folding import algebra, reductions
from stablehlo_lowering.ir.graph import Graph, Rules, rewrite
from stablehlo_lowering.passes.simplify import (
    branches,
    counting,
    float64,
    loops,
    matmul,
    negation,
    views,
)

_TABLES = (views, counting, algebra, float64, negation, matmul, reductions, loops, branches)
SIMPLIFY = reduce(Rules.then, (x.RULES for x in _TABLES))


def simplify(graph: Graph, further_rules: Rules | None = None) -> Graph:
    return rewrite(graph, SIMPLIFY.then(further_rules) if further_rules else SIMPLIFY)
