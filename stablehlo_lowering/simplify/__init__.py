"""Folds constants, composes views and tidies loops. Tracing drops repeated and dead code."""

from stablehlo_lowering.graph import Graph, rewrite
from stablehlo_lowering.simplify import algebra, counting, loops, reductions, views

SIMPLIFY = (
    views.RULES.then(counting.RULES).then(algebra.RULES).then(reductions.RULES).then(loops.RULES)
)


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, SIMPLIFY)
