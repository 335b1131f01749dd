"""The source reads in one direction: no module imports one that imports it, or a later stage."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PACKAGES = ("jax_npu", "stablehlo_lowering", "ascend_simulator")
STAGES = (
    "target",
    "program",
    "ir",
    "tiles",
    "cost",
    "frontend",
    "kernels",
    "passes",
    "schedule",
    "codegen",
    "toolchain",
)
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for package in PACKAGES
    for path in (ROOT / package).rglob("*.py")
}


def imports_of(module):
    """Wherever they stand, so those in functions and those for type checkers too."""
    names = set()
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            inner = (f"{node.module}.{alias.name}" for alias in node.names)
            names.update(name if name in MODULES else node.module for name in inner)
        elif isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
    return names & MODULES.keys() - {module}


def test_no_imports_run_in_a_circle():
    graphlib.TopologicalSorter({module: imports_of(module) for module in MODULES}).prepare()


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_imports_only_earlier_ones(stage):
    allowed = tuple(f"stablehlo_lowering.{x}" for x in STAGES[: STAGES.index(stage) + 1])
    inside = [x for x in MODULES if x.startswith(f"stablehlo_lowering.{stage}")]
    assert inside
    assert not [(x, y) for x in inside for y in imports_of(x) if not y.startswith(allowed)]
