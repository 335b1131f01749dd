"""`ragged_dot` against XLA:CPU, on small integers, whose sums are exact in any order."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled_programs import program_of, steps_of
from cpu_oracle import assert_like_cpu, run_on
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from ascend_simulator import control
from stablehlo_lowering import pipeline
from stablehlo_lowering.program import LibraryCall

SIZES = np.int32([0, 8, 0, 9, 0])  # Three of 20 rows are in no group.


def integers(*shape, dtype=np.float32):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(jnp.dtype(dtype))


def with_gradients(x, w, sizes, product=lax.ragged_dot):
    y, pull_back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
    return y, pull_back(jnp.sign(y) + 1)


def library_calls():
    return control.call_count("aclnnGroupedMatmulV5")


def check(function, *arguments, calls):
    before = library_calls()
    assert_like_cpu(function, *arguments, tolerance=0)
    assert library_calls() - before == calls


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        ("float32", "float32", None),
        ("bfloat16", "bfloat16", None),
        ("float16", "float16", None),
        ("bfloat16", "bfloat16", "float32"),
    ],
)
def test_the_product_and_both_gradients_are_one_call_each(left, right, result):
    product = partial(lax.ragged_dot, preferred_element_type=result)
    operands = integers(20, 9, dtype=left), integers(5, 9, 7, dtype=right), SIZES
    check(partial(with_gradients, product=product), *operands, calls=3)


@pytest.mark.parametrize("sizes", [[0] * 5, [0, 0, 20, 0, 0], [7, 7, 7, 7, 0], [1, 2**30, 0, 0, 3]])
def test_groups_may_be_empty_or_overrun_the_rows(sizes):
    check(with_gradients, integers(20, 9), integers(5, 9, 7), np.int32(sizes), calls=3)


def test_no_weights_are_copied_to_transpose_them():
    def product(x, w, sizes):
        return lax.ragged_dot(x, w.mT, sizes)

    operands = integers(20, 9), integers(5, 7, 9), SIZES
    check(partial(with_gradients, product=product), *operands, calls=3)
    found = program_of(partial(with_gradients, product=product), *operands)
    weights = [call.arguments[1][0] for call in steps_of(found, LibraryCall)]
    assert [w.address.space for w in weights if len(w.shape) == 3] == ["argument"] * 2


@pytest.mark.parametrize(
    ("left", "right", "sizes", "numbers", "calls"),
    [
        ((3, 20, 4), (4, 6, 5, 3, 2), SIZES, ((([0, 2], [3, 0]), ([], [])), [1], [2]), 1),
        ((3, 20, 4), (6, 20), SIZES, ((([1], [1]), ([], [])), [1], []), 1),
        ((20, 2, 9), (5, 9, 2, 7), [SIZES, SIZES[::-1]], ((([2], [1]), ([1], [2])), [0], [0]), 2),
        ((2, 20, 9), (2, 20, 7), SIZES, ((([1], [1]), ([0], [0])), [1], []), 2),
        ((2, 20, 9), (5, 9, 7), [SIZES, SIZES[::-1]], ((([2], [1]), ([], [])), [1], [0]), 0),
        ((20, 3, 9), (20, 9, 7), SIZES, ((([2], [1]), ([0], [0])), [0], []), 0),
    ],
    ids=["many_axes", "ragged_depth", "batch", "batch_depth", "two_free_axes", "ragged_batch"],
)
def test_general_forms(left, right, sizes, numbers, calls):
    numbers = lax.RaggedDotDimensionNumbers(*numbers)
    product = partial(lax.ragged_dot_general, ragged_dot_dimension_numbers=numbers)
    check(product, integers(*left), integers(*right), np.int32(sizes), calls=calls)


@pytest.mark.parametrize(
    ("left", "right"),
    [((20, 1), (5, 1, 7)), ((0, 9), (5, 9, 7)), ((20, 2), (1025, 2, 2))],
    ids=["vector", "empty", "many_groups"],
)
def test_shapes_that_the_library_cannot_take(left, right):
    sizes = np.pad(SIZES, (right[0] - len(SIZES), 0))
    check(with_gradients, integers(*left), integers(*right), sizes, calls=0)


def test_integers():
    operands = integers(20, 9, dtype="int32"), integers(5, 9, 7, dtype="int32"), SIZES
    check(lax.ragged_dot, *operands, calls=0)


def test_under_vmap():
    operands = integers(2, 20, 9), integers(2, 5, 9, 7), np.stack([SIZES, SIZES[::-1]])
    check(jax.vmap(lax.ragged_dot), *operands, calls=2)


def test_the_library_can_be_disabled(monkeypatch):
    def without_library(graph, target, legalize=pipeline.legalize):
        return legalize(graph, dataclasses.replace(target, disabled=frozenset({"grouped_matmul"})))

    monkeypatch.setattr(pipeline, "legalize", without_library)
    check(lambda *xs: with_gradients(*xs), integers(20, 9), integers(5, 9, 7), SIZES, calls=0)


def test_a_sharded_program_is_partitioned():
    operands = integers(20, 9), integers(5, 9, 7), SIZES
    mesh = Mesh(jax.devices("npu")[:2], ("rows",))
    placed = jax.device_put(operands, tuple(NamedSharding(mesh, x) for x in (P("rows"), P(), P())))
    actual = jax.tree.leaves(jax.device_get(jax.jit(with_gradients)(*placed)))
    np.testing.assert_equal(actual, run_on("cpu", with_gradients, *operands))


def test_each_shard_of_a_shard_map_calls_the_library():
    def run(platform):
        mesh, spec = Mesh(jax.devices(platform)[:2], ("experts",)), P("experts")
        mapped = jax.shard_map(with_gradients, mesh=mesh, in_specs=spec, out_specs=spec)
        operands = integers(40, 9), integers(10, 9, 7), np.append(SIZES, SIZES[::-1])
        return jax.device_get(jax.jit(mapped)(*operands))

    before = library_calls()
    np.testing.assert_equal(run("npu"), run("cpu"))
    assert library_calls() - before == 6


def test_an_exported_program_may_have_any_number_of_rows():
    operands = integers(20, 9), integers(5, 9, 7), SIZES
    shapes = jax.export.symbolic_args_specs(operands, ("rows, _", "...", "..."))
    exported = jax.export.export(jax.jit(lax.ragged_dot), platforms=["cpu", "npu"])(*shapes)
    np.testing.assert_equal(
        run_on("npu", exported.call, *operands), run_on("cpu", lax.ragged_dot, *operands)
    )


def test_sizes_whose_sum_wraps_around_still_end_at_the_last_row():
    from jax_npu._jax_internals.ragged_dot import _group_ends

    sizes = np.full(600, 2**22 - 1, np.int32)
    (ends,) = run_on("npu", lambda sizes: _group_ends(sizes, 2**22), sizes)
    np.testing.assert_array_equal(ends, np.minimum(np.cumsum(sizes, dtype=np.int64), 2**22))
