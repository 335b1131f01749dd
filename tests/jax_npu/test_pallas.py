"""Pallas kernels on the NPU, against the same kernels in `interpret=True` on the CPU."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.sharding import PartitionSpec as P

import jax_npu
from ascend_simulator.profile import profile
from stablehlo_lowering import program
from tests import random_kernels
from tests.compiled_programs import normal, program_of
from tests.cpu_oracle import run_on


def like(*shape, dtype=np.float32):
    return jax.ShapeDtypeStruct(shape, dtype)


def rows(*block):
    """Blocks that move down the first axis with the grid's first index."""
    return pl.BlockSpec(block, lambda i, *_: (i, *[0] * (len(block) - 1)))


def check(kernel, out_shape, *arguments, tolerance=1e-5, wrap=lambda f: f, **options):
    """Gives the simulator's counters."""

    def call(interpret):
        return wrap(pl.pallas_call(kernel, out_shape, interpret=interpret, **options))

    with profile() as report:
        results = run_on("npu", call(False), *arguments)
    for actual, expected in zip(results, run_on("cpu", call(True), *arguments), strict=True):
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(np.float64(actual), np.float64(expected), tolerance, tolerance)
    return report.total


def refusal_of(kernel, out_shape, *arguments, **options):
    with pytest.raises((NotImplementedError, jax.errors.JaxRuntimeError)) as caught:
        run_on("npu", pl.pallas_call(kernel, out_shape, **options), *arguments)
    return str(caught.value)


# Grids and blocks.


def softmax_kernel(x, out):
    e = jnp.exp(x[...] - x[...].max(1, keepdims=True))
    out[...] = e / e.sum(1, keepdims=True)


def softmax(x):
    grid, block = (pl.cdiv(len(x), 8),), rows(8, x.shape[1])
    return pl.pallas_call(softmax_kernel, x, grid=grid, in_specs=[block], out_specs=block)(x)


def test_ragged_blocks_are_one_launch_on_many_cores():
    block = pl.BlockSpec((8, 20), lambda i, j: (i, j))

    def kernel(x, out):
        out[...] = x[...] * (10 * pl.program_id(0) + pl.program_id(1) + pl.num_programs(1))

    options = {"grid": (3, 3), "in_specs": [block], "out_specs": block}
    total = check(kernel, like(21, 45), normal(21, 45), **options)
    assert (total.launches, total.blocks) == (1, 9)


def test_an_output_accumulates_along_the_axis_that_it_ignores():
    def kernel(x, out):
        @pl.when(pl.program_id(1) == 0)
        def _():
            out[...] = jnp.ones_like(out)

        out[...] = out[...] / 2 + x[...].sum(1)

    specs = {"in_specs": [pl.BlockSpec((5, 12), lambda i, j: (i, j))], "out_specs": rows(5)}
    total = check(kernel, like(18), normal(18, 48), grid=(4, 4), **specs)
    assert (total.blocks, total.bytes_written) == (4, 18 * 4)


@pytest.mark.parametrize(("starts_anew", "cores"), [(True, 3), (False, 1)])
def test_scratch_keeps_the_steps_that_share_it_in_order(starts_anew, cores):
    def kernel(x, out, total):
        @pl.when((pl.program_id(1) == 0) & (starts_anew or pl.program_id(0) == 0))
        def _():
            total[...] = jnp.zeros_like(total)

        out[...] = jnp.cumsum(x[...], 1) + total[:, :1]
        total[...] += x[...].sum(1, keepdims=True)

    block = pl.BlockSpec((2, 16), lambda i, j: (i, j))
    options = {"grid": (3, 4), "scratch_shapes": [pltpu.VMEM((2, 8), np.float32)]}
    total = check(kernel, like(6, 64), normal(6, 64), in_specs=[block], out_specs=block, **options)
    assert total.blocks == cores


def test_scratch_passes_from_one_row_of_the_grid_to_the_next():
    def kernel(x, out, last):
        @pl.when(pl.program_id(0) == 0)
        def _():
            last[...] = x[...]

        out[...] = last[...]

    block, scratch = pl.BlockSpec((8,), lambda _, j: j), [pltpu.VMEM((8,), np.float32)]
    options = {"grid": (2, 3), "in_specs": [block], "out_specs": block, "scratch_shapes": scratch}
    check(kernel, like(24), normal(24), **options)


def test_scratch_that_is_written_in_parts_is_each_cores_own():
    def kernel(x, out, table):
        @pl.loop(0, 4)
        def _(i):
            table[3 - i] = x[i] * 2

        table[1, 2] += 1
        out[...] = table[...]

    total = check(
        kernel,
        like(20, 9),
        normal(20, 9),
        grid=(5,),
        in_specs=[rows(4, 9)],
        out_specs=rows(4, 9),
        scratch_shapes=[pltpu.VMEM((4, 9), np.float32)],
        compiler_params=pltpu.CompilerParams(dimension_semantics=["parallel"]),
    )
    assert total.blocks == 5


@pytest.mark.parametrize(("width", "cores"), [(8, 6), (9, 1)])
def test_slices_are_shared_out_only_if_they_do_not_overlap(width, cores):
    def kernel(out):
        out[pl.ds(8 * pl.program_id(0), width)] = jnp.full(width, pl.program_id(0))

    assert check(kernel, like(40 + width, dtype=np.int32), grid=(6,)).blocks == cores


def test_prefetched_scalars_choose_blocks_under_a_dynamic_grid():
    def kernel(order, x, out):
        out[...] = x[...] + order[pl.program_id(0)]

    def gather(count, order, x):
        picked = pl.BlockSpec((None, 10), lambda i, order: (order[i], 0))
        spec = pltpu.PrefetchScalarGridSpec(1, (count,), [picked], rows(None, 10))
        return pl.pallas_call(kernel, like(5, 10), grid_spec=spec)(order, x)

    order, x = np.int32([6, 0, 3, 3, 1]), normal(7, 10)
    (result,) = run_on("npu", gather, np.int32(4), order, x)
    np.testing.assert_allclose(result[:4], (x[order] + order[:, None])[:4], 1e-6)


def test_blocks_indexed_by_element_may_overlap_and_start_in_padding():
    def kernel(x, out):
        position = 4 * pl.program_id(0) - 1 + jnp.arange(6)
        halo = jnp.where((position >= 0) & (position < 16), x[...], 0)
        out[...] = halo[:-2] + halo[1:-1] + halo[2:]

    halo = pl.BlockSpec((pl.Element(6, (1, 1)),), lambda i: 4 * i)
    check(kernel, like(16), normal(16), grid=(4,), in_specs=[halo], out_specs=rows(4))


# Aliasing.


def test_an_aliased_output_is_updated_in_place():
    def kernel(_, update, out):
        out[2, 3:8] = update[...]

    call = pl.pallas_call(kernel, like(4, 10), input_output_aliases={0: 0})
    arguments = normal(4, 10), normal(5)
    check(kernel, like(4, 10), *arguments, input_output_aliases={0: 0})
    steps = program_of(call, *arguments, donate_argnums=0).steps
    assert [type(x) for x in steps] == [program.Launch]


def test_an_aliased_input_never_shows_what_was_written():
    def kernel(x, out):
        @pl.loop(0, 6)
        def _(i):
            out[i] = x[5 - i]

    def wrap(call):
        return lambda x: call(x * 2)

    check(kernel, like(6, 8), normal(6, 8), input_output_aliases={0: 0}, wrap=wrap)


def test_writing_to_an_input_leaves_the_callers_array():
    def kernel(x, out):
        x[1] = x[0] + 1
        out[...] = x[...]

    check(kernel, like(3, 8), normal(3, 8), wrap=lambda call: lambda x: (call(x), x + 1))


# Indexing.


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int8])
def test_slices_rows_and_elements_are_read_and_written(dtype):
    def kernel(x, picks, out):
        out[...] = jnp.zeros_like(out)
        out[0:6:2, 1:4] = x[1:4, 0:9:3]
        out[:, 5] = x[3, pl.ds(picks[0], 9)]
        out[picks[...], 8:12] = x[picks[...] - 5, 2:6]
        out[picks[...], 19 - picks[...]] = x[picks[...], picks[...]]

    x = (20 * normal(10, 13)).astype(dtype)
    check(kernel, like(9, 20, dtype=dtype), x, np.int32([2, 7, 0, 4]))


@pytest.mark.parametrize("params", [None, pltpu.CompilerParams(dimension_semantics=["parallel"])])
def test_masks_keep_lanes_outside_the_array_from_moving(params):
    def kernel(x, start, out, odd):
        at = 16 * pl.program_id(0) + jnp.arange(16)
        before = pltpu.load(x.at[at - 1], mask=(at > 0) & (at <= 37))
        own = pltpu.load(x.at[at], mask=at < 37)
        pltpu.store(out.at[at], own - before, mask=at < 37)
        pltpu.store(odd.at[at], own, mask=(at % 2 == 1) & (at < 37))

    x, start = normal(37), normal(37, seed=1)
    options = {"grid": (4,), "input_output_aliases": {1: 1}, "compiler_params": params}
    out, odd = run_on("npu", pl.pallas_call(kernel, [x, x], **options), x, start)
    np.testing.assert_array_equal(out, np.diff(x, prepend=np.float32(0)))
    np.testing.assert_array_equal(odd, np.where(np.arange(37) % 2, x, start))


def test_a_window_that_is_wholly_outside_writes_nothing_back():
    def kernel(x, out):
        at = pl.ds(16 * pl.program_id(0), 16)
        pltpu.store(out.at[at], jnp.zeros(16), mask=jnp.arange(16) % 3 == 0)

    x = normal(32)
    call = pl.pallas_call(kernel, x, grid=(4,), input_output_aliases={0: 0})
    np.testing.assert_array_equal(run_on("npu", call, x)[0], np.where(np.arange(32) % 16 % 3, x, 0))


def test_a_slice_outside_its_block_is_moved_back_in():
    def kernel(x, starts, out):
        out[...] = jnp.zeros_like(out)
        out[pl.ds(starts[0], 3)] = x[pl.ds(starts[1], 3)]

    check(kernel, like(10), normal(10), np.int32([1000, 2**30]))


@pytest.mark.parametrize("starts", [(-3, -7), (-1, -10), (-100, 8), (9, -4)])
def test_a_negative_start_counts_from_the_end(starts):
    def kernel(x, starts, out):
        out[...] = jnp.zeros_like(out)
        out[0, pl.ds(starts[0], 3)] = x[pl.ds(starts[1], 3)]
        out[1, :3] = x[pl.ds(starts[0] % 3 - 8, 3, 2)]

    def nested(x, starts, out):
        out[...] = x.at[pl.ds(starts[0], 6)][pl.ds(starts[1], 2)]

    x, starts = normal(10), np.int32(starts)
    check(kernel, like(2, 10), x, starts)
    # One slice at a time, since XLA:CPU would merge the two and lose the first one's clamping.
    expected = lax.dynamic_slice(lax.dynamic_slice(x, starts[:1], [6]), starts[1:], [2])
    (result,) = run_on("npu", pl.pallas_call(nested, like(2)), x, starts)
    np.testing.assert_array_equal(result, expected)


@pytest.mark.parametrize("block", [4, 5, None, pl.Element(5), pl.Element(4, (1, 1))])
def test_a_negative_block_index_counts_from_the_end(block):
    def pick(x, out):
        out[...] = x[...].reshape(-1, 8)[0]

    def fill(_, out):
        out[...] = jnp.full(out.shape, pl.program_id(0) + 100.0)

    spec = pl.BlockSpec((block, 8), lambda i: (4 * i - 9, 0))
    check(pick, like(3, 8), normal(12, 8), grid=(3,), in_specs=[spec], out_specs=rows(None, 8))
    if block in (4, None):  # The interpreter cannot alias an array that it has to pad.
        options = {"grid": (3,), "out_specs": spec, "input_output_aliases": {0: 0}}
        check(fill, like(12, 8), normal(12, 8), **options)


@pytest.mark.parametrize("limit", [-(2**31), 5, 2**31 - 1])
def test_a_mask_may_have_any_limit(limit):
    def kernel(x, limit, out):
        out[...] = pltpu.load(x, mask=jnp.arange(16) - 2 <= limit[0])

    x = normal(16)
    (result,) = run_on("npu", pl.pallas_call(kernel, x), x, np.int32([limit]))
    np.testing.assert_array_equal(result, np.where(np.arange(16) - 2 <= limit, x, 0))


# Values.

VALUES = {
    "transposes": lambda x: (x.T, x.reshape(2, 3, 10).transpose(2, 0, 1), x[::-1, 1::2]),
    "reshapes": lambda x: (x.reshape(4, 15), x.ravel(), x[:, None, :] + x[None, :, :]),
    "assemblies": lambda x: (
        jnp.concatenate([x, -x], 0),
        jnp.concatenate([x[:, :3], x], 1),
        lax.pad(x, 7.0, [(1, 0, 1), (-1, 2, 0)]),
    ),
    "reductions": lambda x: (x.sum(), x.min(0), x.argmax(1), (x > 1).any(1), x @ x[0]),
    "lookups": lambda x: (
        jnp.take_along_axis(x, x.argmin(1, keepdims=True), 1),
        lax.dynamic_update_slice(x, x[:2, :3], (x[0].argmax(), 4)),
    ),
}


@pytest.mark.parametrize("name", VALUES)
def test_values_move_on_chip(name):
    def kernel(x, *outs):
        for out, value in zip(outs, VALUES[name](x[...] * 2), strict=True):
            out[...] = value

    x = normal(6, 10)
    check(kernel, jax.eval_shape(VALUES[name], x), x)


@pytest.mark.parametrize(("n", "dtype"), [(8, np.float32), (11, jnp.bfloat16)])
def test_rows_of_a_carry_are_read_and_replaced_where_data_says(n, dtype):
    def kernel(x, places, out):
        def step(i, a):
            a = lax.fori_loop(0, places[i] % 3, lambda _, b: b - b[i][None, :], a)
            row = lax.dynamic_index_in_dim(a, places[i], keepdims=False)
            return lax.dynamic_update_index_in_dim(a, -row, places[i + 1], 0)

        a = lax.fori_loop(0, 3, step, x[...].T)
        out[...] = a * lax.dynamic_index_in_dim(a, places[0], keepdims=False)[:, None]

    x = np.sign(normal(n, n)).astype(dtype)
    check(kernel, x, x, np.int32([1, n + 5, -2, 4]), tolerance=0)


@pytest.mark.parametrize("length", [10, 300])
def test_products_stay_in_range(length):
    def kernel(x, running, total):
        running[...], total[...] = jnp.cumprod(x[...], 1), x[...].prod(1)

    x = np.full((4, length), 1e30, np.float32)
    x[0, 0], x[1, 0::4], x[1, 3::4], x[2] = 0, 1e-30, 1e-30, 1 + normal(length) / 9
    running, total = run_on("npu", pl.pallas_call(kernel, (x, x[:, 0])), x)
    with np.errstate(over="ignore"):
        np.testing.assert_allclose(running, np.cumprod(x, 1), 2e-5)
        np.testing.assert_allclose(total, np.cumprod(x, 1)[:, -1], 2e-5)


def test_a_row_is_repeated_over_a_slice_of_four_axes():
    def kernel(x, out):
        doubled = x[...] * 2
        out[...] = doubled[:, :3, :3, :8] + doubled[0, :3, :3, :8]

    check(kernel, like(3, 3, 3, 8), normal(3, 4, 5, 16))


def test_loops_and_branches_carry_tiles():
    def kernel(x, count, out):
        def step(i, carry):
            branches = [lambda y: y + x[i], lambda y: y, lambda y: y * 2]
            return lax.switch(i % 3, branches, carry[0]), ~carry[1]

        y, flags = lax.fori_loop(1, count[0], step, (x[0], x[1] > 0))
        y, halvings = lax.while_loop(
            lambda c: abs(c[0]).max() > 1e-3, lambda c: (c[0] / 2, c[1] + 1), (y, 0)
        )
        out[...] = jnp.where(flags, y * 1000, halvings)

    for count in 0, 7:
        check(kernel, like(12), normal(8, 12), np.int32([count]))


def test_a_carry_may_equal_another_and_be_stored():
    def kernel(x, history, out):
        def step(i, carry):
            history[i] = difference = carry[0] - carry[2]
            return difference, difference, x[i]

        a, b, c = lax.fori_loop(0, 5, step, (x[0], x[1], x[2]))
        out[...] = a + 10 * b + 100 * c

    check(kernel, (like(5, 64), like(64)), normal(5, 64), tolerance=1e-4)


# Products.


@pytest.mark.parametrize(
    ("dtype", "m", "k", "n"), [(jnp.bfloat16, 64, 96, 64), (np.int8, 50, 96, 40)]
)
def test_a_product_accumulates_over_the_grid_on_the_cube(dtype, m, k, n):
    wide = np.int32 if dtype == np.int8 else np.float32

    def kernel(a, b, out):
        @pl.when(pl.program_id(2) == 0)
        def _():
            out[...] = jnp.zeros_like(out)

        out[...] += jnp.dot(a[...], b[...].T, preferred_element_type=wide)

    total = check(
        kernel,
        like(m, n, dtype=wide),
        *((8 * normal(length, k, seed=length)).astype(dtype) for length in (m, n)),
        grid=(2, 2, 3),
        in_specs=[
            pl.BlockSpec((32, 32), lambda i, j, k: (i, k)),
            pl.BlockSpec((32, 32), lambda i, j, k: (j, k)),
        ],
        out_specs=pl.BlockSpec((32, 32), lambda i, j, k: (i, j)),
        tolerance=1e-4,
    )
    assert (total.launches, total.blocks) == (1, 4) and total.cube_cycles


@pytest.mark.parametrize("height", [2, 16])
def test_a_loop_before_a_product_reads_any_row_of_its_carry(height):
    def kernel(x, out):
        place = pl.program_id(0) % 2

        def step(i, y):
            row = lax.dynamic_index_in_dim(y, place)
            column = lax.dynamic_index_in_dim(y[:, :height], place).T
            y = jnp.clip(y + jnp.where(column > 0, row, column), -5, 5)
            return jnp.clip(y + i, -5, 5).astype(y.dtype)

        y = lax.fori_loop(0, pl.program_id(0), step, x[...])
        out[...] = jnp.dot(y, jnp.eye(16, dtype=y.dtype), preferred_element_type=np.float32)

    x, block = np.sign(normal(4 * height, 16)).astype(np.float16), rows(height, 16)
    check(kernel, like(4 * height, 16), x, grid=(4,), in_specs=[block], out_specs=block)


def test_products_of_awkward_shapes_and_batches():
    def kernel(a, b, out):
        out[...] = jnp.einsum("bkm,bkn->bmn", a[...], jnp.tanh(b[...]))

    check(kernel, like(2, 5, 11), normal(2, 13, 5), normal(2, 13, 11))


def test_causal_attention():
    def kernel(q, k, v, out):
        first = 32 * pl.program_id(0)

        def step(n, carry):
            total, weight, top = carry
            keys = pl.ds(32 * n, 32)
            scores = q[...] @ k[keys].T
            seen = first + jnp.arange(32)[:, None] >= 32 * n + jnp.arange(32)
            scores = jnp.where(seen, scores, -1e30)
            new_top = jnp.maximum(top, scores.max(1, keepdims=True))
            p, fade = jnp.exp(scores - new_top), jnp.exp(top - new_top)
            return total * fade + p @ v[keys], weight * fade + p.sum(1, keepdims=True), new_top

        start = jnp.zeros((32, 16)), jnp.zeros((32, 1)), jnp.full((32, 1), -1e30)
        total, weight, _ = lax.fori_loop(0, pl.program_id(0) + 1, step, start)
        out[...] = total / weight

    specs = {"in_specs": [rows(32, 16), pl.BlockSpec(), pl.BlockSpec()], "out_specs": rows(32, 16)}
    check(kernel, like(96, 16), *(normal(96, 16, seed=n) for n in range(3)), grid=(3,), **specs)


@pytest.mark.parametrize("seed", [3, 12, 47])
def test_the_cube_and_the_vector_cores_keep_the_kernels_order(seed):
    """Huawei's compiler gets these wrong if it may overlap a loop's trips."""
    random_kernels.check(seed)


def test_a_loop_may_start_from_a_slice_of_a_reshaped_block():
    random_kernels.check(1072)


# Transformations.


def test_vmap_adds_to_the_grid():
    options = {"grid": (2,), "in_specs": [rows(8, 30)], "out_specs": rows(8, 30)}
    wrap = functools.partial(jax.vmap, in_axes=1)
    total = check(softmax_kernel, like(16, 30), normal(16, 3, 30), wrap=wrap, **options)
    assert (total.launches, total.blocks) == (1, 6)


def test_shard_map_runs_the_kernel_on_each_device():
    mesh, x = jax.sharding.Mesh(jax.devices("npu")[:4], "x"), normal(52, 30)
    sharded = jax.shard_map(softmax, mesh=mesh, in_specs=P("x"), out_specs=P("x"), check_vma=False)
    np.testing.assert_allclose(jax.jit(sharded)(x), jax.nn.softmax(x), 1e-5)


def test_an_exported_kernel_travels_in_the_module():
    x = normal(13, 30)
    stored = jax.export.export(jax.jit(softmax), platforms=["npu"])(x).serialize()
    (result,) = run_on("npu", jax.export.deserialize(stored).call, x)
    np.testing.assert_allclose(result, jax.nn.softmax(x), 1e-5)


def test_the_estimate_is_near_the_simulators_time():
    x = jax.device_put(normal(2048, 1024), jax.devices("npu")[0])
    compiled = jax.jit(softmax).lower(x).compile()
    with profile() as report:
        compiled(x).block_until_ready()
    estimate = jax_npu.estimate(compiled)
    assert (estimate.launches, estimate.bytes) == (1, 2 * x.nbytes)
    assert 0.6 < estimate.seconds / report.total.modelled_seconds < 1.5


# Refusals.


def with_a_sort(x, out):
    out[...] = jnp.sort(x[...])


def with_a_print(x, out):
    pl.debug_print("x", x[...])


@pytest.mark.parametrize(("kernel", "name"), [(with_a_sort, "sort"), (with_a_print, "debug_print")])
def test_what_is_unsupported_is_refused_by_name_at_its_line(kernel, name):
    message = refusal_of(kernel, like(64), normal(64))
    assert re.search(rf"Pallas kernel.*{name}|{name}.*Pallas kernel", message.splitlines()[0])
    assert f"test_pallas.py:{kernel.__code__.co_firstlineno + 1}" in message


def test_a_block_that_is_too_large_says_what_it_needs():
    message = refusal_of(softmax_kernel, like(512, 512), normal(512, 512))
    needed, available = map(int, re.search(r"needs (\d+) bytes.* has (\d+)", message).groups())
    assert needed >= 512 * 512 * 4 and available == 192 * 1024
