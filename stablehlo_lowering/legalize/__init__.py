"""Rewrites StableHLO into the core operations. Each module here registers its own rules."""

import importlib
import pkgutil

from stablehlo_lowering import custom_calls
from stablehlo_lowering.graph import Graph, rewrite
from stablehlo_lowering.legalize.rules import LEGALIZE

for _path, _package in (__path__, __name__), (custom_calls.__path__, custom_calls.__name__):
    for _module in pkgutil.iter_modules(_path, f"{_package}."):
        importlib.import_module(_module.name)


def has_rule(name: str) -> bool:
    return name in LEGALIZE


def legalize(graph: Graph) -> Graph:
    return rewrite(graph, LEGALIZE)
