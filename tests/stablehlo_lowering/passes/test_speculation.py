"""What the program does not run, the compiled program does not run."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl

from ascend_simulator.profile import profile
from stablehlo_lowering.ir.graph import Op
from stablehlo_lowering.program import Repeat
from tests.compiled_programs import normal, program_of, steps_of
from tests.cpu_oracle import assert_like_cpu, run_on


def halvings(x):
    """Hundreds of trips, which stand for a loop that never ends but cannot hang a test."""
    return lax.while_loop(lambda s: s[0] > 0, lambda s: (s[0] / 2, s[1] + 1), (x[0, 0], 0.0))[1]


def halvings_in_a_kernel(x):
    def kernel(x, out):
        out[...] = jnp.full(8, halvings(x[...]))

    return pl.pallas_call(kernel, jax.ShapeDtypeStruct((8,), x.dtype))(x[:1, :8])[0]


def on_the_host(x):
    def fail(_):
        raise AssertionError("this was not to run")

    return jax.pure_callback(fail, jax.ShapeDtypeStruct((), x.dtype), x[0, 0])


RISKS = {
    "a loop": halvings,
    "a kernel's loop": halvings_in_a_kernel,
    "a callback": on_the_host,
    "a product": lambda x: (x @ x).max(),
    "a sort": lambda x: jnp.sort(x)[3, 5],
}


def under_cond(risk, n, x):
    def step(total, y):
        return total + y + lax.cond(n > 0, risk, lambda _: 0.0, x), None

    return lax.scan(step, 0.0, jnp.arange(5.0))[0]


def under_switch(risk, n, x):
    def step(i, total):
        return lax.switch(jnp.minimum(i, n + 1), [lambda: total, lambda: total + 2, inner]) + i

    def inner():
        return lax.fori_loop(0, 2, lambda _, y: y + risk(x), 0.0)

    return lax.fori_loop(0, 5, step, 0.0)


def in_a_loop_of_no_trips(risk, n, x):
    return lax.fori_loop(0, n, lambda _, total: total + risk(x), 10.0)


@pytest.mark.parametrize("place", [under_cond, under_switch, in_a_loop_of_no_trips])
@pytest.mark.parametrize("name", RISKS)
def test_work_that_is_not_reached_does_not_run(place, name):
    def function(n, x):
        return place(RISKS[name], n, x)

    x = np.full((256, 256), 3e38, np.float32)
    with profile() as report:
        (result,) = run_on("npu", function, np.int32(0), x)
    assert result == run_on("cpu", lambda n, x: place(jnp.sum, n, x), np.int32(0), x)[0]
    assert report.total.launches < 40 and report.total.bytes_read < 1000
    assert report.total.modelled_seconds < 1e-3


@pytest.mark.parametrize("place", [under_cond, under_switch, in_a_loop_of_no_trips])
def test_the_same_work_runs_when_it_is_reached(place):
    x = np.float32(np.arange(256 * 256).reshape(256, 256) % 3)
    assert_like_cpu(lambda n, x: place(RISKS["a product"], n, x), np.int32(2), x)


def test_a_loop_that_runs_does_its_invariant_product_once():
    def bytes_read(trips):
        with profile() as report:
            run_on("npu", function, np.int32(trips), normal(256, 256))
        return report.total.bytes_read

    def function(n, x):
        return in_a_loop_of_no_trips(RISKS["a product"], n, x)

    assert bytes_read(4) - 1000 < bytes_read(1) > 256 * 256 * 4


def test_a_cheap_branch_is_still_part_of_one_kernel():
    def function(n, x):
        return under_cond(lambda x: jnp.sin(x @ x).sum(), n, x)

    assert not steps_of(program_of(function, np.int32(1), normal(3, 3)), Repeat)
    assert_like_cpu(function, np.int32(1), normal(3, 3))


def test_nested_branches_take_work_in_proportion_to_their_number():
    def nested(depth, x):
        if not depth:
            return x
        return lax.cond(x[0] > depth, lambda: nested(depth - 1, x * 1.5) + 1, lambda: x - 1)

    def operations_made(depth):
        with mock.patch.object(Op, "__init__", autospec=True, side_effect=Op.__init__) as made:
            program_of(lambda x: nested(depth, x), normal(8))
        return made.call_count

    assert operations_made(24) < 3.3 * operations_made(8)
    assert_like_cpu(lambda x: nested(8, x), np.full(8, 9, np.float32))
