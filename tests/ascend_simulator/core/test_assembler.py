"""The assembler's errors and views, and its agreement with the vendor's library."""

import numpy as np
import pytest
from buffer_bench import assert_same
from final_ir_writer import KernelWriter, Ssa, memref
from kernel_launcher import launch

from ascend_simulator import AssemblyError, assemble
from ascend_simulator.assembler import cube
from ascend_simulator.assembler.library import symbols
from stablehlo_lowering.toolchain import final_ir


def test_every_routine_is_the_vendors_and_only_known_families_are_missing():
    prefix = b"_mlir_ciface_"
    vendors = {
        name[len(prefix) :].decode() for name in final_ir._library() if name.startswith(prefix)
    }
    newer = {name for name in symbols() if name.endswith("_by_scalar")}
    assert {*symbols(), *cube.symbols()} - newer <= vendors
    families = ("v", "reduce", "enable", "broadcast", "transpose", "cum", "load_gm_to_ub", "store")
    missing = {name for name in vendors - set(symbols()) if name.startswith(families)}
    assert all(name.startswith("vpow") or "specified" in name for name in missing)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda k: k.op("math.tanh", k.constant(1, "f32"), result="f32"), "cannot run math.tanh"),
        (lambda k: k.call("vtanh_1d_float"), "no library routine vtanh_1d_float"),
        (lambda k: k.call("vadd_1d_float", k.tile(0, "f32", [8])), "takes 4 arguments, not 1"),
        (lambda k: k.tile(0, "f64", [8]), "no type f64"),
        (lambda k: k.flag("set", "MTE4", "V"), "has no PIPE_MTE4"),
        (
            lambda k: k.op("arith.addi", Ssa("%x", "i32"), result="i32"),
            "'%x', which is not defined",
        ),
        (lambda k: k.lines.append("%0 = arith.constant 0 : i32"), "generic form"),
    ],
)
def test_what_cannot_run_is_refused_by_name(write, message):
    kernel = KernelWriter()
    write(kernel)
    with pytest.raises(AssemblyError, match=message):
        kernel.binary()


@pytest.mark.parametrize(("lines", "message"), [(0, "found 0"), (4, "ends inside func.func")])
def test_truncated_text_is_refused(lines, message):
    with pytest.raises(AssemblyError, match=message):
        assemble("\n".join(KernelWriter().text().splitlines()[:lines]))


def test_a_chain_of_run_time_views():
    kernel = KernelWriter("*i32", "*i32", "index", "index")
    x, y, row, length = kernel.arguments
    dynamic = -(2**63)

    def view(name, *operands, sizes, strides, **attributes):
        text = ", ".join(
            f"{key} = {value if key == 'reassociation' else f'array<i64: {str(value)[1:-1]}>'}"
            for key, value in attributes.items()
        )
        result = memref("i32", "gm", sizes, strides, "?")
        return kernel.op(f"memref.{name}", *operands, attributes=text, result=result)

    flat = kernel.window(x, [96], offset=row)
    cube = view(
        "expand_shape",
        flat,
        sizes=[4, 3, 8],
        strides=["?", "?", "?"],
        reassociation=[[0, 1, 2]],
        static_output_shape=[4, 3, 8],
    )
    plane = view(
        "subview",
        *(cube, row, length),
        sizes=["?", 8],
        strides=["?", "?"],
        static_offsets=[dynamic, 1, 0],
        static_sizes=[1, dynamic, 8],
        static_strides=[1, 1, 1],
    )
    run = view("collapse_shape", plane, sizes=["?"], strides=["?"], reassociation=[[0, 1]])
    tile = kernel.tile(0, "i32", [16])
    kernel.load(run, tile, "i32")
    kernel.barrier()
    kernel.store(tile, kernel.window(y, [16]), "i32")

    source, out = np.arange(100, dtype=np.int32), np.zeros(16, np.int32)
    launch(kernel.binary(), source, out, np.int64(3), np.int64(2))
    assert_same(out, source[3:99].reshape(4, 3, 8)[3, 1:].ravel())


def test_arguments_are_packed_as_the_vendor_packs_them():
    scalars = {"i8": np.int8(-3), "i32": np.int32(-4), "i16": np.int16(5), "i64": np.int64(2**40)}
    kernel = KernelWriter(*scalars, "*i64")
    target = kernel.window(kernel.arguments[-1], [4])
    for i, argument in enumerate(kernel.arguments[:-1]):
        wide = kernel.op("arith.extsi", argument, result="i64")
        kernel.op("memref.store", wide, target, kernel.constant(i))
    out = np.zeros(4, np.int64)
    launch(kernel.binary(), *scalars.values(), out)
    assert out.tolist() == list(scalars.values())
