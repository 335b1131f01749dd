import pytest

from stablehlo_lowering.ir import ops
from stablehlo_lowering.ir.dtypes import F32, I32
from stablehlo_lowering.ir.graph import Graph, Rules, Type, emit, trace
from stablehlo_lowering.ir.verifier import InvalidGraph, verify

MATRIX = Type((4, 6), F32)
MISTAKES = {
    "not a core operation": lambda x: emit("stablehlo.sort", [x], MATRIX),
    "it lacks": lambda x: emit("reduction", [x], Type((4,), F32), kind="add"),
    "unknown attributes": lambda x: emit("negate", [x], MATRIX, fast=True),
    "takes 2 operands": lambda x: emit("add", [x], MATRIX),
    "shapes differ": lambda x: emit("add", [x, ops.reshape(x, (6, 4))], MATRIX),
    "types differ": lambda x: emit("add", [x, ops.convert(x, I32)], MATRIX),
    "no rule for this type": lambda x: ops.apply("popcnt", x),
    "leaves the array": lambda x: ops.slice_axis(x, 0, 2, 5),
    "wrong shape": lambda x: emit("reduction", [x], MATRIX, kind="add", axes=(0,)),
    "do not make a product": lambda x: ops.matmul(x, x, F32),
    "gives other types": lambda x: ops.repeat(3, lambda _, y: [ops.convert(y, I32)], [x])[0],
}


@pytest.mark.parametrize("problem", MISTAKES)
def test_a_mistake_is_named(problem):
    graph = trace(lambda x: [MISTAKES[problem](x)], [MATRIX], Rules())
    with pytest.raises(InvalidGraph, match=problem):
        verify(graph)


def test_a_use_before_the_definition_is_found():
    graph = trace(lambda x: [-(x * x)], [MATRIX], Rules())
    verify(graph)
    with pytest.raises(InvalidGraph, match="not defined before"):
        verify(Graph(graph.parameters, graph.ops[::-1], graph.results))
