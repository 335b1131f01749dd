"""Decides the order in which arrays lie in memory, and shapes the work that depends on it."""

from stablehlo_lowering.graph import Graph, rewrite
from stablehlo_lowering.layout import splitting, transposes
from stablehlo_lowering.simplify import SIMPLIFY
from stablehlo_lowering.target import Target


def assign_layouts(graph: Graph, target: Target) -> Graph:
    rules = SIMPLIFY.then(transposes.RULES).then(splitting.rules_for(target))
    return rewrite(graph, rules)
