"""Each kind of step, in hand-made programs."""

import jax
import numpy as np
import pytest
from msgspec import structs
from numpy.testing import assert_allclose, assert_array_equal

from ascend_simulator import control
from stablehlo_lowering import program as p
from tests.hand_made import (
    ARENA,
    BYTE,
    BYTES,
    CONSTANTS,
    argument,
    dense,
    floats,
    matmul,
    normal,
    result,
    set_byte,
)

PRODUCT = p.Program(
    "product",
    (floats(4, 8), floats(8, 5)),
    (floats(4, 5),),
    (matmul(dense(result(0), 4, 5), dense(argument(0), 4, 8), dense(argument(1), 8, 5)),),
)


def test_copies_and_constants(load):
    table = np.arange(16, dtype=np.float32)
    steps = (
        p.Copy(argument(0), ARENA, 64),
        p.Copy(CONSTANTS, result(0), 64),
        p.Copy(argument(0), result(0, 64), 64),
        p.Copy(ARENA, result(0, 128), 64),
    )
    program = p.Program("f", (floats(16),), (floats(3, 16),), steps, (), table.tobytes(), 64)
    assert_array_equal(load(program)(-table)[0], [table, -table, -table])


def test_matmul_with_a_transposed_operand_and_a_bias(load):
    transposed = p.Tensor(argument(1), "float32", (8, 5), (1, 8))
    step = matmul(
        dense(result(0), 4, 5), dense(argument(0), 4, 8), transposed, dense(argument(2), 5)
    )
    program = p.Program("f", (floats(4, 8), floats(5, 8), floats(5)), (floats(4, 5),), (step,))
    x, w, b = normal(4, 8), normal(5, 8), normal(5)
    assert_allclose(load(program)(x, w, b)[0], x @ w.T + b, atol=1e-5)


@pytest.mark.parametrize("computes", ["output", "input", "weight"])
def test_convolution_and_its_gradients(load, computes):
    values = {
        "input": normal(2, 4, 7, 6),
        "weight": normal(6, 2, 3, 3),
        "output": normal(2, 6, 4, 6),
    }
    torch = pytest.importorskip("torch")
    x, w = (torch.tensor(values[name], requires_grad=True) for name in ("input", "weight"))
    y = torch.nn.functional.conv2d(x, w, stride=(2, 1), padding=1, groups=2)
    y.backward(torch.tensor(values["output"]))
    expected = {"output": y.detach(), "input": x.grad, "weight": w.grad}[computes]

    read = [name for name in values if name != computes]
    places = {computes: result(0), read[0]: argument(0), read[1]: argument(1)}
    tensors = [dense(places[name], *value.shape) for name, value in values.items()]
    step = p.Convolution("conv", computes, *tensors, (2, 1), (1, 1), (1, 1), 2, False)
    arguments = tuple(floats(*values[name].shape) for name in read)
    run = load(p.Program("f", arguments, (floats(*expected.shape),), (step,)))
    first, second = (run(scale * values[read[0]], values[read[1]])[0] for scale in (1, 2))
    assert_allclose(first, expected, atol=1e-4)
    assert_allclose(second, 2 * expected, atol=1e-4)


@pytest.mark.parametrize("refusals, plans", [(0, 1), (1, 3)])
def test_an_executor_is_reused_unless_the_library_refuses(load, refusals, plans):
    run, x, w = load(PRODUCT), normal(4, 8), normal(8, 5)
    run.memory_analysis()  # This plans it once, to size the workspace.
    before = control.call_count("aclnnMatmulGetWorkspaceSize")
    control.inject_fault("executor_reuse", count=refusals)
    results = [run(scale * x, w)[0] for scale in range(3)]
    assert_allclose(results, [scale * x @ w for scale in range(3)], atol=1e-5)
    assert control.call_count("aclnnMatmulGetWorkspaceSize") - before == plans


def test_nested_counted_loops_update_a_donated_argument_in_place(load):
    body = (
        matmul(dense(ARENA, 4, 4), dense(result(0), 4, 4), dense(argument(1), 4, 4)),
        p.Copy(ARENA, result(0), 64),
    )
    steps = (p.Repeat(2, (p.Repeat(3, body), p.Repeat(0, body))),)
    square = floats(4, 4)
    run = load(
        p.Program("f", (square, square), (square,), steps, (), b"", 64, (0,), aliases=((0, 0),))
    )
    x = jax.device_put(np.eye(4, dtype=np.float32), jax.devices("npu")[0])
    address = x.unsafe_buffer_pointer()
    (power,) = run(x, 2 * np.eye(4, dtype=np.float32))
    assert_array_equal(power, 64 * np.eye(4))
    assert x.is_deleted() and power.unsafe_buffer_pointer() == address


def test_addresses_move_with_each_trip(load):
    weights = p.Address("argument", 1, 5 * 64, per_trip=(-3 * 64, -64))
    products = p.Address("result", 0, 0, per_trip=(3 * 64, 64))
    body = (
        matmul(dense(ARENA, 4, 4), dense(argument(0), 4, 4), dense(weights, 4, 4)),
        p.Copy(ARENA, products, 64),
    )
    steps = (p.Repeat(2, (p.Repeat(3, body),)),)
    stack = floats(6, 4, 4)
    run = load(p.Program("f", (floats(4, 4), stack), (stack,), steps, arena_size=64))
    x, w = normal(4, 4), normal(6, 4, 4)
    assert_allclose(run(x, w)[0], x @ w[::-1], atol=1e-5)


def with_library_call(name, *arguments):
    return structs.replace(PRODUCT, steps=(p.LibraryCall("call", name, arguments),))


def test_a_library_call_follows_the_operators_prototype(load):
    (step,) = PRODUCT.steps
    run = load(with_library_call("Matmul", step.lhs, step.rhs, p.Output(step.out), 0))
    x, w = normal(4, 8), normal(8, 5)
    assert_allclose([run(x, w)[0], run(-x, w)[0]], [x @ w, -x @ w], atol=1e-5)
    with pytest.raises(jax.errors.JaxRuntimeError, match="Argument 3 of aclnnMatmul"):
        load(with_library_call("Matmul", step.lhs, step.rhs, p.Output(step.out), "0"))(x, w)[
            0
        ].item(0)
    with pytest.raises(jax.errors.JaxRuntimeError, match="takes 4 arguments"):
        load(with_library_call("Matmul", step.lhs))
    with pytest.raises(jax.errors.JaxRuntimeError, match="no operator aclnnGuess"):
        load(with_library_call("Guess"))


@pytest.mark.parametrize("flag", [0, 1])
def test_while_reads_its_predicate_each_time(load, flag):
    loop = p.While((), ARENA, (set_byte(result(0), 7), set_byte(ARENA, 0)))
    steps = (p.Copy(argument(0), ARENA, 1), set_byte(result(0), 0), loop)
    run = load(p.Program("f", (BYTE,), (BYTE,), steps, constants=BYTES, arena_size=1))
    assert run(np.uint8(flag)) == [7 * flag]


def test_a_branch_index_out_of_range_picks_the_last(load):
    branch = p.Branch(argument(0), tuple((set_byte(result(0), n),) for n in range(3)))
    run = load(p.Program("f", (p.ArrayType("int32", ()),), (BYTE,), (branch,), constants=BYTES))
    assert [int(np.asarray(run(np.int32(i))[0])) for i in (0, 1, 2, 3, -1)] == [0, 1, 2, 2, 2]


def test_as_text_and_the_analyses_describe_the_program(load):
    step = PRODUCT.steps[0]
    compiled = load(
        p.Program(
            "f",
            PRODUCT.arguments,
            PRODUCT.results,
            (step,),
            arena_size=96,
            cost=p.Cost(320, 368, 1),
        )
    )
    assert "= matmul(arg0: float32[4,8]{8,1}, arg1: float32[8,5]{5,1})  # dot" in compiled.as_text()
    assert compiled.cost_analysis() == {"flops": 320, "bytes accessed": 368, "launches": 1}
    memory = compiled.memory_analysis()
    sizes = memory.argument_size_in_bytes, memory.output_size_in_bytes, memory.temp_size_in_bytes
    assert sizes == (288, 80, 512 + 512)  # The aligned arena, and the workspace.
