"""The vendor's device library: each symbol that it defines, and the routine that stands in for it.

Many symbols differ only in rank, in type, or in how they walk their operands. Those share one
routine here, and the walk becomes the operands' strides.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ascend_simulator.assembler.code import Call, Code, Operand
from ascend_simulator.assembler.ir import AssemblyError

# Rewrites a call whose operands are still as the vendor's routine takes them.
Adapter = Callable[[Code, Call], list[Call]]


def _as_is(code: Code, call: Call) -> list[Call]:
    return [call]


@dataclass(frozen=True)
class _Symbol:
    routine: str
    # A letter for each argument: Input, Output, Scratch, or "-" for one that has no effect.
    roles: str
    adapt: Adapter = _as_is


def lower_call(code: Code, symbol: str, arguments: list[Operand]) -> list[Call]:
    entry = symbols().get(symbol)
    if entry is None:
        raise AssemblyError(f"the simulator has no library routine {symbol}")
    roles = entry.roles
    if len(arguments) not in (len(roles), len(roles.rstrip("S-"))):
        raise AssemblyError(f"{symbol} takes {len(roles)} arguments, not {len(arguments)}")
    outputs, inputs, scratch = (
        [argument for argument, its in zip(arguments, roles, strict=False) if its == role]
        for role in "OIS"
    )
    scratch = [buffer for buffer in scratch if 0 not in buffer.sizes]
    return entry.adapt(code, Call(entry.routine, symbol, outputs, inputs, scratch))


def _pop_mode(call: Call, position: int, choices: dict[int, str]) -> str:
    mode = call.inputs.pop(position).base
    if not isinstance(mode, int) or mode not in choices:
        raise AssemblyError(f"{call.symbol} is called with a mode that the simulator lacks")
    return choices[mode]


def _permute(view: Operand, *order: int) -> Operand:
    sizes = tuple(view.sizes[axis] for axis in order)
    return replace(view, sizes=sizes, strides=tuple(view.strides[axis] for axis in order))


def _reverse_last_axis(code: Code, view: Operand) -> Operand:
    backwards = code.multiply_add(view.strides[-1], -1)
    end = code.multiply_add(view.sizes[-1], view.strides[-1], view.offset)
    offset = code.multiply_add(backwards, 1, end)
    return replace(view, offset=offset, strides=(*view.strides[:-1], backwards))


def _every_other(code: Code, view: Operand, first: int, like: Operand) -> Operand:
    (stride,) = view.strides
    offset = code.multiply_add(stride, first, view.offset)
    return replace(view, offset=offset, sizes=like.sizes, strides=(code.multiply_add(stride, 2),))


def _load(code: Code, call: Call) -> list[Call]:
    if _pop_mode(call, 1, {0: "zero", 2: "value"}) == "zero":
        call.inputs[1] = replace(call.inputs[1], base=0)
    return [call]


def _store(code: Code, call: Call) -> list[Call]:
    call.routine += _pop_mode(call, 1, {0: "", 1: "_add", 2: "_max", 3: "_min"})
    return [call]


def _cast(code: Code, call: Call) -> list[Call]:
    modes = ["nearest", "away", "floor", "ceil", "truncate", "odd"]
    call.routine += "_" + _pop_mode(call, 1, dict(enumerate(modes)))
    if "uint8_t" in call.symbol:
        for group in (call.inputs, call.outputs):
            group[:] = [replace(x, element="u8") if x.element == "i8" else x for x in group]
    return [call]


def _packed_condition(code: Code, call: Call) -> list[Call]:
    """These routines read bytes as packed bits."""
    source = call.inputs[0]
    offset = code.multiply_add(source.offset, 8)
    call.inputs[0] = replace(source, element="i1", offset=offset, sizes=call.outputs[0].sizes)
    return [call]


def _transpose(*order: int) -> Adapter:
    return lambda code, call: [replace(call, inputs=[_permute(call.inputs[0], *order)])]


def _flip(code: Code, call: Call) -> list[Call]:
    return [replace(call, inputs=[_reverse_last_axis(code, call.inputs[0])])]


def _interleave(code: Code, call: Call) -> list[Call]:
    return [
        replace(call, outputs=[_every_other(code, call.outputs[0], i, source)], inputs=[source])
        for i, source in enumerate(call.inputs)
    ]


def _deinterleave(channel: int) -> Adapter:
    return lambda code, call: [
        replace(call, inputs=[_every_other(code, call.inputs[0], channel, call.outputs[0])])
    ]


def _first_channel(code: Code, call: Call) -> list[Call]:
    """The channel count is the source's last stride, or else the ratio of the rows' lengths."""
    (source,), (result,) = call.inputs, call.outputs
    if source.sizes[-1] == result.sizes[-1]:
        return [call]
    step = code.compute("divide", source.sizes[-1], code.compute("max", result.sizes[-1], 1))
    strides = (*source.strides[:-1], code.multiply_add(source.strides[-1], step))
    return [replace(call, inputs=[replace(source, sizes=result.sizes, strides=strides)])]


def _arange(code: Code, call: Call) -> list[Call]:
    start, *steps = call.inputs
    return [replace(call, inputs=[start, *[replace(start, base=0)] * (3 - len(steps)), *steps])]


def _descending(code: Code, call: Call) -> list[Call]:
    _pop_mode(call, 1, {1: "descending"})
    return [call]


def _along(axes: str, backwards: bool = False) -> Adapter:
    """Moves the axis that the vendor calls "r", among the "a"s, to the end."""
    letters = [letter for letter in axes if letter.isalpha()]
    order = sorted(range(len(letters)), key=lambda axis: letters[axis])

    def adapt(code: Code, call: Call) -> list[Call]:
        for group in (call.inputs, call.outputs):
            group[:] = [_permute(view, *order) for view in group]
            if backwards:
                group[:] = [_reverse_last_axis(code, view) for view in group]
        return [call]

    return adapt


_FLOATS = ["float", "half"]
_INTEGERS = ["int16_t", "int32_t"]
_ARITHMETIC = _FLOATS + _INTEGERS
_SHIFTABLE = [*_INTEGERS, "uint16_t", "uint32_t"]
_SHUFFLED = [*_FLOATS, "bfloat16_t", *_SHIFTABLE]
_MULTIBYTE = [*_SHUFFLED, "int64_t", "uint64_t"]
_STORED = [*_MULTIBYTE, "int8_t", "uint8_t"]
_ANY = [*_STORED, "bool"]
_SIGNED = ["int8_t", *_INTEGERS, "int64_t"]
_BITWISE = _SIGNED + [f"u{name}" for name in _SIGNED]
_CASTS = {
    "float": ["float", "half", "bfloat16_t", "int16_t", "int32_t", "int64_t"],
    "half": ["float", "int8_t", "uint8_t", "int16_t", "int32_t"],
    "bfloat16_t": ["float", "int32_t"],
    "int8_t": ["half"],
    "uint8_t": ["half"],
    "int16_t": ["float", "half"],
    "int32_t": ["float", "int16_t", "int64_t"],
    "int64_t": ["float", "int32_t"],
}

# A name with {n} for the rank and {t} for the type; the ranks; the types; what it stands for.
_Family = tuple[str, str, list[str], _Symbol]


def _arithmetic() -> Iterator[_Family]:
    for name, types in [
        *((name, _ARITHMETIC) for name in ("add", "sub", "mul", "max", "min")),
        ("div", _FLOATS),
    ]:
        entry = _Symbol(name, "IIOS")
        forms = ["", "_vs", "_sv"] if name in ("sub", "div") else ["", "s_vs"]
        yield from ((f"v{name}{form}_{{n}}d_{{t}}", "123", types, entry) for form in forms)
    for name in ("abs", "exp", "ln", "rec", "rsqrt", "sqrt"):
        yield f"v{name}_{{n}}d_{{t}}", "123", _FLOATS, _Symbol(name, "IOS")
    yield "vrelu_{n}d_{t}", "123", [*_FLOATS, "int32_t"], _Symbol("relu", "IOS")
    for name, roles in [("and", "IIOS"), ("or", "IIOS"), ("not", "IOS")]:
        yield f"v{name}_{{n}}d_{{t}}", "13", _ANY, _Symbol(name, roles)
        yield f"v{name}_2d_{{t}}", "2", [t for t in _ANY if t != "uint8_t"], _Symbol(name, roles)
    yield "vxor_{n}d_{t}", "12", [*_BITWISE, "bool"], _Symbol("xor", "IIOS")
    yield "vshls_vs_{n}d_{t}", "123", _SHIFTABLE, _Symbol("shift_left", "IIOS")
    yield "vshrs_vs_{n}d_{t}", "123", _INTEGERS, _Symbol("shift_right", "IIOS")
    yield "vshrs_vs_{n}d_u{t}", "123", _INTEGERS, _Symbol("shift_right_unsigned", "IIOS")


def _choices() -> Iterator[_Family]:
    for name, form in itertools.product(["eq", "ne", "lt", "le", "gt", "ge"], ["", "s"]):
        types = _FLOATS + ["int32_t"] * (name in ("eq", "ne"))
        yield f"vcmp{form}_{name}_1d_{{t}}", "1", types, _Symbol(name, "IIO")
    select = _Symbol("select", "IIIOS")
    for form in ("vv_1d_bool", "vs_1d", "sv_1d", "ss_1d"):
        yield f"vsel_{form}_{{t}}", "1", [*_SHUFFLED, "int64_t"], select
    yield "vsel_vv_1d_int8_t_{t}", "1", ["int64_t"], select
    yield "vsel_vv_1d_int8_t_{t}", "1", _SHUFFLED, replace(select, adapt=_packed_condition)


def _casts() -> Iterator[_Family]:
    for source, results in _CASTS.items():
        yield (
            f"vcast_{source}_to_{{t}}_{{n}}d_with_mode",
            "12",
            results,
            _Symbol("cast", "IOI", _cast),
        )
    from_bits = _Symbol("cast_nearest", "IOS-")
    yield "vcast_bool_to_{t}_{n}d_with_temp", "12", _SHUFFLED, from_bits
    from_bytes = replace(from_bits, adapt=_packed_condition)
    yield "vcast_uint8_t_to_{t}_{n}d_with_temp", "1", _SHUFFLED, from_bytes
    narrowings = [f"int{a}_t_to_int{b}_t" for a, b in [(16, 8), (32, 8), (32, 16), (64, 32)]]
    for suffix in ("", "_no_size_align"):
        yield "vcast_{t}_{n}d_with_overflow" + suffix, "12", narrowings, _Symbol("wrap", "IOS-")


def _moves() -> Iterator[_Family]:
    yield "load_gm_to_ubuf_{n}d_{t}", "123", _STORED, _Symbol("load", "IOIII", _load)
    yield "store_ubuf_to_gm_{n}d_{t}", "123", _STORED, _Symbol("store", "IOI", _store)
    yield "copy_ubuf_to_ubuf_{n}d_{t}", "123", _ANY, _Symbol("copy", "IO--")
    # Only newer compilers call these. They wait for the vector pipe, and it waits for them.
    yield "copy_ubuf_to_ubuf_{n}d_{t}_by_scalar", "123", _ANY, _Symbol("copy", "IO")
    broadcast = _Symbol("broadcast", "IOS")
    yield "broadcast_scalar_{t}_to_{n}d", "12", _ANY, broadcast
    yield "broadcast_1d_{t}", "1", _ANY, broadcast
    yield "broadcast_first_axis_align_{n}d_{t}", "23", _ANY, broadcast
    yield "broadcast_middle_axis_align_3d_{t}", "3", _ANY, broadcast
    yield "broadcast_last_axis_align_2d_{t}", "2", [*_MULTIBYTE, "bool"], broadcast
    for form in ("unalign", "unknown_align"):
        yield f"broadcast_first_axis_{form}_{{n}}d_{{t}}", "23", _MULTIBYTE, broadcast
        yield f"broadcast_last_axis_{form}_2d_{{t}}", "2", _MULTIBYTE, broadcast
    for form, routine, order in [
        ("2d_with", "transpose", (1, 0)),
        ("3d_with", "transpose", (2, 1, 0)),
        ("3d_without", "copy", (1, 0, 2)),
    ]:
        entry = _Symbol(routine, "IOS", _transpose(*order))
        yield f"transpose_{form}_last_axis_{{t}}", "1", _STORED, entry
    yield "flip_1d_{t}", "1", _STORED, _Symbol("copy", "IO", _flip)
    yield "interleave_1d_{t}", "1", _SHUFFLED, _Symbol("shuffle", "IIOS", _interleave)
    for channel in (0, 1):
        entry = _Symbol("shuffle", "IO", _deinterleave(channel))
        yield f"deinterleave_channel_{channel}_from_2_channels_1d_{{t}}", "1", _SHUFFLED, entry
    entry = _Symbol("shuffle", "IO", _first_channel)
    yield "deinterleave_channel_0_from_n_channels_{n}d_{t}", "12", _SHUFFLED, entry
    yield "gather_1d_{t}", "1", _SHUFFLED, _Symbol("gather", "IIOS")
    for rank in (1, 2, 3):
        entry = _Symbol("arange", "OI" + "I" * rank, _arange)
        yield f"arange_{rank}d_{{t}}", "1", [*_ARITHMETIC, "int64_t"], entry


def _reductions() -> Iterator[_Family]:
    for axes in ("r", "ar", "aar", "ra", "ara", "ra0a1"):
        for name, routine, types in [
            ("sum", "add", _ARITHMETIC),
            ("max", "max", _ARITHMETIC),
            ("min", "min", _ARITHMETIC),
            ("prod", "mul", _ARITHMETIC),
            ("andi", "and", _BITWISE),
            ("ori", "or", _BITWISE),
            ("xori", "xor", _SIGNED),
        ]:
            # The initial value is always the identity, and the result replaces the destination.
            entry = _Symbol(f"reduce_{routine}", "IOS-", _along(axes))
            pattern = f"reduce_{name}_{axes}_{{t}}"
            if axes.endswith("r") and name in ("sum", "max", "min"):
                yield from ((p + pattern, "1", _FLOATS, entry) for p in ("enablevc_", "enablevcg_"))
                yield pattern, "1", _INTEGERS, entry
            else:
                yield pattern, "1", types, entry
    for name, side, axes in itertools.product(["max", "min"], ["left", "right"], ["r", "ar", "ra"]):
        entry = _Symbol(f"arg{name}_{side}", "IOOS" + "-" * (axes != "ra"), _along(axes))
        yield f"reduce_{name}_with_index_{side}_{axes}_{{t}}", "1", _FLOATS, entry
    for (name, routine), axes, suffix in itertools.product(
        [("sum", "add"), ("prod", "mul")], ["ra", "ara"], ["", "_reverse"]
    ):
        entry = _Symbol(f"scan_{routine}", "IO", _along(axes, backwards=bool(suffix)))
        yield f"cum{name}_{axes}{suffix}_{{t}}", "1", _ARITHMETIC, entry


def _selections() -> Iterator[_Family]:
    yield "sort_with_index_1d_{t}", "1", ["float"], _Symbol("sort", "IOOSI", _descending)
    yield "vgathermask_1d_{t}", "1", _SHUFFLED, _Symbol("compress", "IIOO")


@functools.cache
def symbols() -> dict[str, _Symbol]:
    families = itertools.chain(
        _arithmetic(), _choices(), _casts(), _moves(), _reductions(), _selections()
    )
    return {
        pattern.format(n=rank, t=element): entry
        for pattern, ranks, elements, entry in families
        for rank in ranks
        for element in elements
    }
