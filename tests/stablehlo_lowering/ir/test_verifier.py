import functools
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from stablehlo_lowering.ir import in_kernel, ops
from stablehlo_lowering.ir.dtypes import F32, I32
from stablehlo_lowering.ir.graph import Graph, Rules, Type, emit, trace
from stablehlo_lowering.ir.verifier import InvalidGraph, verify
from tests.compiled_programs import program_of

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
    "outside a kernel": lambda x: in_kernel.product(x, ops.swap_last_axes(x)),
}


def load(x, strides=(6, 1), offset=0):
    extent = [ops.full((), n, I32) for n in x.shape]
    return in_kernel.load(
        in_kernel.Addresses(0, ops.full((), offset, I32), extent, strides), x.type
    )


MISTAKES_IN_A_KERNEL = {
    "inside a kernel": lambda x: ops.repeat(3, lambda _, y: [-y], [x])[0],
    "not a core operation": lambda x: emit("take", [x], MATRIX),
    "a stride for each axis": lambda x: load(x, strides=(1,)),
    "is not an integer": lambda x: load(x, offset=ops.full((), 0, F32)),
    "do not make a product": lambda x: in_kernel.product(x, x),
    "not an int32 scalar": lambda x: in_kernel.loop((0, largest(x), 1), lambda _, y: [-y], [x])[0],
    "gives other types": lambda x: in_kernel.loop((0, 3, 1), lambda i, _: [i], [x])[0],
    "leaves the array": lambda x: in_kernel.loop((0, 3, 1), beyond_the_last_row, [x])[0],
}


def largest(x):
    return ops.reduce(x, "maximum", (0, 1))


def beyond_the_last_row(i, x):
    return [ops.lookup(x, x.shape, [None, (1, 1)], {0: (i, 4)})]


class Holder(NamedTuple):
    graphs: tuple


def launching(function):
    design = Holder((trace(lambda x: [function(x)], [MATRIX], Rules()),))
    return trace(lambda x: ops.call_kernel(design, [x], [MATRIX]), [MATRIX], Rules())


@pytest.mark.parametrize("problem", MISTAKES_IN_A_KERNEL)
def test_a_mistake_in_a_kernels_graph_is_named(problem):
    verify(launching(load))
    with pytest.raises(InvalidGraph, match=problem):
        verify(launching(MISTAKES_IN_A_KERNEL[problem]))


def looping(x, out):
    out[...] = lax.fori_loop(0, 5, lambda _, y: y * y, x[...])


@pytest.mark.parametrize(
    "function",
    [
        jnp.linalg.cholesky,
        lambda x: lax.fori_loop(0, 50, lambda _, y: y * y, x),
        lambda x: pl.pallas_call(looping, x)(x),
    ],
    ids=["routine", "recurrence", "pallas"],
)
def test_the_graph_of_each_kind_of_kernel_is_checked(function, monkeypatch):
    monkeypatch.setattr(in_kernel, "loop", functools.partial(in_kernel.loop, planted=True))
    with pytest.raises(Exception, match="unknown attributes"):
        program_of(function, np.eye(5, dtype=np.float32))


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
