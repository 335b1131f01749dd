"""Writes final IR directly, to reach what Huawei's compiler is slow or unable to produce."""

import contextlib
import re
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from ascend_simulator import assemble

BUFFER_BYTES = 192 * 1024
DTYPES = {
    "i1": np.bool_,
    "i8": np.int8,
    "i16": np.int16,
    "i32": np.int32,
    "i64": np.int64,
    "index": np.int64,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "f32": np.float32,
}
VENDOR_NAMES = {"i1": "bool", "f16": "half", "bf16": "bfloat16_t", "f32": "float"} | {
    f"i{bits}": f"int{bits}_t" for bits in (8, 16, 32, 64)
}


@dataclass(frozen=True)
class Ssa:
    name: str
    type: str


def memref(element, space, sizes, strides=None, offset=0):
    layout = "" if strides is None else f", strided<[{_joined(strides)}], offset: {offset}>"
    shape = "".join(f"{size}x" for size in sizes)
    return f"memref<{shape}{element}{layout}, #hivm.address_space<{space}>>"


def _joined(items):
    return ", ".join(map(str, items))


class KernelWriter:
    """A kernel whose arguments have the given types; "*f32" is a buffer."""

    def __init__(self, *types):
        types = [memref(t[1:], "gm", ["?"]) if t[0] == "*" else t for t in types]
        self.arguments = [Ssa(f"%arg{i}", t) for i, t in enumerate(types)]
        self.lines = []

    def op(self, name, *operands, attributes="", result=None):
        value = Ssa(f"%{len(self.lines)}", result)
        self.lines.append(
            f'{f"{value.name} = " if result else ""}"{name}"({_joined(x.name for x in operands)})'
            f" <{{{attributes}}}> : ({_joined(x.type for x in operands)}) -> {result or '()'}"
        )
        return value

    def constant(self, value, element="index"):
        bits = np.array(value).astype(DTYPES[element])
        text = hex(bits.view(f"u{bits.itemsize}")) if "f" in element else int(bits)
        return self.op("arith.constant", attributes=f"value = {text} : {element}", result=element)

    def tile(self, address, element, sizes, strides=None, offset=0):
        return self.op(
            "hivm.hir.pointer_cast",
            self.constant(address, "i64"),
            attributes="operandSegmentSizes = array<i32: 1, 0>",
            result=memref(element, "ub", sizes, strides, offset),
        )

    def window(self, buffer, sizes, strides=(1,), offset=0):
        """Each of the numbers may instead be a run-time value."""
        parts = {"offsets": [offset], "sizes": sizes, "strides": strides}
        dynamic = [x for part in parts.values() for x in part if isinstance(x, Ssa)]

        def static(part, otherwise):
            return [otherwise if isinstance(x, Ssa) else x for x in part]

        attributes = _joined(
            f"static_{name} = array<i64: {_joined(static(part, -(2**63)))}>"
            for name, part in parts.items()
        )
        element = re.match(r"memref<(?:[\d?]+x)*(\w+)", buffer.type)[1]
        space = buffer.type[-4:-2]
        shape = static(sizes, "?"), static(strides, "?"), *static([offset], "?")
        result = memref(element, space, *shape)
        return self.op(
            "memref.reinterpret_cast", buffer, *dynamic, attributes=attributes, result=result
        )

    def call(self, symbol, *operands):
        self.op("func.call", *operands, attributes=f"callee = @{symbol}")

    def load(self, source, tile, element, rank=1, pad=0, left=0):
        padding = self.constant(2, "i32"), self.constant(pad, element), self.constant(left)
        self.call(f"load_gm_to_ubuf_{rank}d_{VENDOR_NAMES[element]}", source, tile, *padding)

    def store(self, tile, target, element, rank=1, atomic=0):
        symbol = f"store_ubuf_to_gm_{rank}d_{VENDOR_NAMES[element]}"
        self.call(symbol, tile, target, self.constant(atomic, "i32"))

    def flag(self, verb, source, target):
        pipes = f"set_pipe = #hivm.pipe<PIPE_{source}>, wait_pipe = #hivm.pipe<PIPE_{target}>"
        event = "static_event_id = #hivm.event<EVENT_ID0>"
        self.op(f"hivm.hir.{verb}_flag", attributes=f"{pipes}, {event}")

    def order(self, source, target):
        self.flag("set", source, target)
        self.flag("wait", source, target)

    def barrier(self):
        self.op("hivm.hir.pipe_barrier", attributes="pipe = #hivm.pipe<PIPE_ALL>")

    @contextlib.contextmanager
    def loop(self, stop):
        bounds = self.constant(0), stop, self.constant(1)
        index = Ssa(f"%i{len(self.lines)}", "index")
        self.lines += [f'"scf.for"({_joined(x.name for x in bounds)}) ({{']
        self.lines += [f"^bb0({index.name}: index):"]
        yield index
        self.op("scf.yield")
        self.lines += ["}) : (index, index, index) -> ()"]

    def text(self, affine_maps=""):
        return "\n".join(
            [
                affine_maps,
                '"builtin.module"() ({',
                '"func.func"() <{sym_name = "example"}> ({',
                f"^bb0({_joined(f'{x.name}: {x.type}' for x in self.arguments)}):",
                *self.lines,
                '"func.return"() : () -> ()',
                "}) {hacc.entry} : () -> ()",
                "}) : () -> ()",
            ]
        )

    def binary(self, affine_maps=""):
        return assemble(self.text(affine_maps))
