"""Products whose operands have rows too long for the cube to load where they lie."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from stablehlo_lowering.program import Matmul
from tests.compiled_programs import normal, program_of, steps_of
from tests.cpu_oracle import assert_like_cpu

ROWS, LONG, WIDTH = 64, 65_792, 16


def longest_row(function, *arguments):
    """Among the operands of the library's products, as they lie in memory."""
    products = steps_of(program_of(function, *arguments), Matmul)
    return max((max(x.strides) for step in products for x in (step.lhs, step.rhs)), default=0)


def whole_numbers(*shape, seed=0):
    """Their products and sums are exact in any order."""
    return np.random.default_rng(seed).integers(-2, 3, shape).astype(np.float32)


CUT = {
    "summed over": lambda x, w, _: jnp.abs(x) @ w,
    "summed over, on the right": lambda x, w, _: w.T @ jnp.abs(x).T,
    "kept as rows": lambda x, _, v: jnp.abs(x).T @ v,
    "kept as columns": lambda x, _, v: v.T @ jnp.abs(x),
    "with other users": lambda x, w, v: ((y := jnp.abs(x)) @ w, y.T @ v, y.sum(0)),
    "with positions": lambda x, w, _: (x + jnp.arange(x.size).reshape(x.shape) % 3) @ w,
    "in a loop": lambda x, w, v: lax.fori_loop(0, 2, lambda i, v: v + (x + i) @ w, v),
}
KEPT = {
    "stored": lambda x, w, _: x @ w,
    "also a result": lambda x, w, _: (y := jnp.abs(x), y @ w),
    "times itself": lambda x, *_: (y := jnp.abs(x)) @ y.T,
}


@pytest.mark.parametrize("name", CUT | KEPT)
def test_only_an_operand_that_is_computed_for_products_is_cut(name):
    function = (CUT | KEPT)[name]
    x, w, v = whole_numbers(ROWS, LONG), whole_numbers(LONG, WIDTH), whole_numbers(ROWS, WIDTH)
    x[1, -1], x[2, 0], w[-2, 3] = np.nan, np.inf, -np.inf
    assert (longest_row(function, x, w, v) <= 65_535) == (name in CUT)
    assert_like_cpu(function, x, w, v)


def test_blocks_are_not_made_where_joining_their_results_costs_more():
    assert longest_row(lambda x, w: x @ jnp.abs(w), normal(128, 32), normal(32, LONG)) == LONG


def test_the_gradient_of_logits_is_made_in_blocks_and_summed_before_it_is_rounded():
    def loss(x, table):
        logits = (x @ table.T).astype(jnp.float32)
        return jax.nn.logsumexp(logits, 1).sum() - logits[:, 7].sum() / 2

    arguments = [x.astype(jnp.bfloat16) for x in (normal(256, WIDTH), normal(LONG, WIDTH) / 4)]
    gradient = jax.grad(loss, (0, 1))
    assert longest_row(gradient, *arguments) <= 65_535
    assert_like_cpu(gradient, *arguments, tolerance=2e-2)


@pytest.mark.parametrize("function", [lambda x, v, _: v @ x, lambda x, _, v: x @ v])
def test_one_vector_meets_a_stored_matrix_in_vector_code(function):
    x, short, long = whole_numbers(WIDTH, LONG), whole_numbers(WIDTH), whole_numbers(LONG)
    x[1, -1], x[2, 0] = np.nan, np.inf
    assert longest_row(function, x, short, long) == 0
    assert_like_cpu(function, x, short, long)


@pytest.mark.parametrize("is_first", [True, False])
def test_an_operand_that_must_be_rearranged_anyway_gets_short_rows(is_first):
    def product(images, w):
        by_channel = images.swapaxes(0, 1).reshape(WIDTH, LONG)
        return by_channel.T @ w if is_first else w @ by_channel

    arguments = whole_numbers(4, WIDTH, LONG // 4), whole_numbers(WIDTH, WIDTH)
    assert longest_row(product, *arguments) == WIDTH
    assert_like_cpu(product, *arguments)
