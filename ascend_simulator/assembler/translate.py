"""Walks each entry function: its arguments, control flow, memory accesses, flags and calls."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from ascend_simulator.assembler import cube, library, scalars, views
from ascend_simulator.assembler.code import (
    PIPES,
    Argument,
    Code,
    Function,
    Instruction,
    Kernel,
    Label,
    Operand,
    Register,
    Value,
)
from ascend_simulator.assembler.ir import AssemblyError, Module, Operation, Region, Type

_PURE_RULES: dict[str, Callable[..., Any]] = scalars.RULES | views.RULES
# The simulator has no mask register or scalar cache, and keeps the cores' flags itself.
_IGNORED = {
    "annotation.mark",
    "hivm.hir.dcci",
    "hivm.hir.set_ffts_base_addr",
    "hivm.hir.set_mask_norm",
}

Item = Operand | Value  # What an SSA value stands for.


def translate(module: Module) -> Kernel:
    name = module.entries[0].attribute("sym_name", r'"([^"]*?)(?:_mix_ai[cv])?"')
    return Kernel(name, [_Translator(module).function(entry) for entry in module.entries])


def _flatten(items: Sequence[Item], types: Sequence[Type]) -> list[Value]:
    fields: list[Value] = []
    for item, of in zip(items, types, strict=True):
        fields += views.dynamic_fields(item, of) if isinstance(item, Operand) else [item]
    return fields


def _unflatten(fields: Iterator[Value], types: Sequence[Type]) -> list[Item]:
    return [views.from_dynamic_fields(fields, of) if of.space else next(fields) for of in types]


def _pipe(op: Operation, attribute: str) -> int:
    name = op.attribute(attribute, r"#hivm.pipe<(\w+)>")
    if name not in PIPES:
        raise AssemblyError(f"the simulator has no {name}")
    return PIPES.index(name)


class _Translator:
    def __init__(self, module: Module) -> None:
        self._module = module
        self._code = Code()
        self._items: dict[str, Item] = {}
        self._block_index = self._code.register()
        self._block_count = self._code.register()
        self._core_index = self._code.register()
        self._rules: dict[str, Callable[..., Any]] = {
            "affine.apply": self._affine,
            "affine.max": self._affine,
            "affine.min": self._affine,
            "arith.select": self._select,
            "func.call": self._call,
            "hivm.hir.get_block_idx": lambda op: self._block_index,
            "hivm.hir.get_block_num": lambda op: self._block_count,
            "hivm.hir.get_sub_block_idx": lambda op: self._core_index,
            "hivm.hir.pipe_barrier": self._barrier,
            "hivm.hir.set_flag": self._flag,
            "hivm.hir.sync_block_set": self._core_flag,
            "hivm.hir.sync_block_wait": self._core_flag,
            "hivm.hir.wait_flag": self._flag,
            "memref.alloca": self._alloca,
            "memref.load": self._load,
            "memref.store": self._store,
            "scf.for": self._for,
            "scf.if": self._if,
            "scf.while": self._while,
        }

    def function(self, entry: Operation) -> Function:
        (body,) = entry.regions
        arguments, items, end = [], [], 0
        for of in body.argument_types:
            # A buffer is one bare pointer. Every argument is aligned to at least four bytes.
            bits = 64 if of.space else of.bits
            size = max(bits // 8, 4)
            offset = -(-end // size) * size
            end = offset + size
            register = self._code.register()
            arguments.append(Argument(offset, bits, register))
            items += _unflatten(itertools.chain([register], itertools.repeat(0)), [of])
        self._region(body, items)
        self._code.append(Instruction("return"))
        core = "cube" if "func_core_type<AIC>" in entry.attributes else "vector"
        places_in_grid = self._block_index, self._block_count, self._core_index
        return Function(core, arguments, end, *places_in_grid, self._code.finish())

    def _region(self, region: Region, arguments: Sequence[Item] = ()) -> list[Item]:
        """Translates a region, and returns its terminator's operands."""
        if not region.operations:
            return []
        self._items.update(zip(region.arguments, arguments, strict=True))
        *body, terminator = region.operations
        for op in body:
            if op.name in _IGNORED:
                continue
            if op.name in _PURE_RULES:
                results = _PURE_RULES[op.name](self._code, op, *self._operands(op))
            elif op.name in self._rules:
                results = self._rules[op.name](op, *self._operands(op))
            else:
                raise AssemblyError(f"the simulator cannot run {op.name}")
            if op.results:
                many = isinstance(results, tuple | list)
                self._items.update(zip(op.results, results if many else [results], strict=True))
        return self._operands(terminator)

    def _operands(self, op: Operation) -> list[Item]:
        try:
            return [self._items[name] for name in op.operands]
        except KeyError as error:
            raise AssemblyError(f"{op.name} uses {error}, which is not defined") from None

    def _affine(self, op: Operation, *operands: Value) -> Value:
        definition = self._module.affine_maps[op.attribute("map", r"(#\w+)")]
        results = scalars.apply_affine_map(self._code, definition, list(operands))
        return functools.reduce(functools.partial(self._code.compute, op.name[-3:]), results)

    def _select(self, op: Operation, condition: Value, if_true: Any, if_false: Any) -> Item:
        if isinstance(if_true, Operand):  # hivmc takes all but the address from the first view.
            return replace(if_true, base=self._code.select(condition, if_true.base, if_false.base))
        return self._code.select(condition, if_true, if_false)

    def _alloca(self, op: Operation) -> Operand:
        """Newer compilers keep counters on the stack. Each becomes a register."""
        (of,) = op.result_types
        if of.space != "stack" or any(size != 1 for size in of.sizes):
            raise AssemblyError("the simulator's stack holds only single numbers")
        return Operand(of.element, of.space, self._code.register())

    def _load(self, op: Operation, view: Operand, *indices: Value) -> Value:
        result = self._code.register()
        if view.space == "stack":
            self._code.assign([result], [view.base])
            return result
        address = (view.base, views.element_offset(self._code, view, indices))
        bits = op.result_types[0].bits
        self._code.append(Instruction(f"load_{view.space}", result, address, bits))
        return result

    def _store(self, op: Operation, value: Value, view: Operand, *indices: Value) -> None:
        if view.space == "stack":
            assert isinstance(view.base, Register)
            return self._code.assign([view.base], [value])
        inputs = (view.base, views.element_offset(self._code, view, indices), value)
        bits = op.operand_types[0].bits
        self._code.append(Instruction(f"store_{view.space}", None, inputs, bits))

    def _call(self, op: Operation, *items: Item) -> None:
        arguments = [
            item if isinstance(item, Operand) else Operand(of.element, "register", item)
            for item, of in zip(items, op.operand_types, strict=True)
        ]
        symbol = op.attribute("callee", r"@(\w+)")
        if symbol in cube.symbols():
            return cube.lower_call(self._code, symbol, arguments)
        for call in library.lower_call(self._code, symbol, arguments):
            self._code.append(Instruction("call", target=call))

    def _flag(self, op: Operation, event: Value | None = None) -> None:
        if event is None:
            event = int(op.attribute("static_event_id", r"#hivm.event<EVENT_ID(\d+)>"))
        inputs = (_pipe(op, "set_pipe"), _pipe(op, "wait_pipe"), event)
        self._code.append(Instruction(op.name.removeprefix("hivm.hir."), None, inputs))

    def _core_flag(self, op: Operation, *operands: Value) -> None:
        is_static = "static_flag_id" in op.attributes
        flag = int(op.attribute("static_flag_id", r"(\d+)")) if is_static else operands[0]
        if "tsync_instr_mode" in op.attributes:
            raise AssemblyError("the simulator has flags only between the cores of one block")
        if op.name.endswith("set"):
            self._code.append(Instruction("signal", None, (flag, _pipe(op, "tpipe"))))
        else:
            self._code.append(Instruction("await", None, (flag,)))

    def _barrier(self, op: Operation) -> None:
        # Each pipe runs in order here, so a barrier within one of them has nothing to do.
        if "PIPE_ALL" in op.attributes:
            self._code.append(Instruction("barrier"))

    def _variables(self, types: Sequence[Type]) -> list[Register]:
        """Registers for values that control flow merges."""
        unknown = sum((of.offset, *of.sizes, *of.strides).count(None) for of in types)
        return [self._code.register() for _ in range(len(types) + unknown)]

    def _loop_body(self, region: Region, carried: list[Register]) -> list[Item]:
        """Translates a region in which the `carried` registers change from one pass to the next."""
        for register in carried:
            register.depth += 1
        return self._region(region, _unflatten(iter(carried), region.argument_types))

    def _for(self, op: Operation, start: Value, stop: Value, step: Value, *initial: Item) -> Any:
        code, types = self._code, op.result_types
        index, carried = code.register(), self._variables(types)
        code.assign([index, *carried], [start, *_flatten(initial, types)])
        top, end = Label(), Label()
        with code.scope(conditional=False):
            if not (isinstance(start, int) and isinstance(stop, int) and start < stop):
                entered = code.compute("less", start, stop)
                code.append(Instruction("jump_unless", None, (entered,), target=end))
            code.append(top)
            yielded = self._loop_body(op.regions[0], [index, *carried])
            code.assign(carried, _flatten(yielded, types))
            code.append(Instruction("loop", index, (stop, step), target=top))
        code.append(end)
        for register in carried:
            register.depth -= 1
        return _unflatten(iter(carried), types)

    def _while(self, op: Operation, *initial: Item) -> list[Item]:
        code, (before, after) = self._code, op.regions
        carried, results = self._variables(op.operand_types), self._variables(op.result_types)
        code.assign(carried, _flatten(initial, op.operand_types))
        top, end = Label(), Label()
        with code.scope(conditional=False):
            code.append(top)
            condition, *forwarded = self._loop_body(before, carried)
            assert not isinstance(condition, Operand)
            code.assign(results, _flatten(forwarded, op.result_types))
            code.append(Instruction("jump_unless", None, (condition,), target=end))
            code.assign(carried, _flatten(self._region(after, forwarded), op.operand_types))
            code.append(Instruction("jump_unless", None, (0,), target=top))
        code.append(end)
        return _unflatten(iter(results), op.result_types)

    def _if(self, op: Operation, condition: Value) -> list[Item]:
        code, types = self._code, op.result_types
        results = self._variables(types)
        otherwise, end = Label(), Label()
        code.append(Instruction("jump_unless", None, (condition,), target=otherwise))
        for region, label in zip(op.regions, (otherwise, end), strict=True):
            with code.scope(conditional=True):
                code.assign(results, _flatten(self._region(region), types))
            if label is otherwise and op.regions[1].operations:
                code.append(Instruction("jump_unless", None, (0,), target=end))
            code.append(label)
        return _unflatten(iter(results), types)
