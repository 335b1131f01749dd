"""Builds code for the simulator's register machine (see core/binary.h).

Every register holds 64 bits. A narrower value, integer or float, is kept sign-extended, so true is
-1. Pure instructions are shared and lifted out of loops as they are added, as hivmc would do.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, field

_QUEUED = {"call", "set_flag", "wait_flag", "barrier"}  # These neither set a register nor jump.

# In the order of core/view.h.
PIPES = [f"PIPE_{name}" for name in ("S", "V", "MTE2", "MTE3", "MTE1", "M", "FIX")]


class Register:
    """A run-time value, available in the scopes from `depth` inward."""

    __slots__ = ("depth",)

    def __init__(self, depth: int) -> None:
        self.depth = depth


class Label:
    """A place in the code."""


Value = int | Register


@dataclass(frozen=True)
class Operand:
    """A routine's argument. `offset` and `strides` count elements; a scalar is just its `base`."""

    element: str
    space: str
    base: Value
    offset: Value = 0
    sizes: tuple[Value, ...] = ()
    strides: tuple[Value, ...] = ()


@dataclass
class Call:
    routine: str
    symbol: str  # The vendor's name, for error messages.
    outputs: list[Operand]
    inputs: list[Operand]
    scratch: list[Operand]


@dataclass
class Instruction:
    opcode: str
    result: Register | None = None
    inputs: tuple[Value, ...] = ()
    bits: int = 64
    target: Label | Call | None = None
    pure: bool = False


@dataclass
class _Scope:
    conditional: bool
    body: list[Instruction | Label] = field(default_factory=list)
    # Pure instructions go here, ahead of any calls at the end, which run faster back to back.
    last_definition: int = 0
    known: dict[tuple[str, tuple[Value, ...], int], Register] = field(default_factory=dict)


def wrap(number: int, bits: int) -> int:
    """`number`'s low bits, sign-extended."""
    half = 1 << (bits - 1)
    return (number + half) % (2 * half) - half


def _may_fault(opcode: str, inputs: tuple[Value, ...], bits: int) -> bool:
    """Whether hivmc leaves the result undefined for some values of the registers."""
    if opcode.startswith("shift"):
        return not (isinstance(inputs[1], int) and 0 <= inputs[1] < bits)
    if "divide" in opcode or "remainder" in opcode:
        return not (isinstance(inputs[1], int) and inputs[1] > 0)
    return opcode in ("to_signed", "to_unsigned")


class Code:
    def __init__(self) -> None:
        self._scopes = [_Scope(conditional=True)]

    def register(self) -> Register:
        return Register(len(self._scopes) - 1)

    def append(self, item: Instruction | Label) -> None:
        scope = self._scopes[-1]
        scope.body.append(item)
        if not (isinstance(item, Instruction) and item.opcode in _QUEUED):
            scope.last_definition = len(scope.body)

    @contextlib.contextmanager
    def scope(self, *, conditional: bool) -> Iterator[None]:
        """A loop's body, or a branch, out of which nothing is lifted."""
        self._scopes.append(_Scope(conditional))
        yield
        inner, outer = self._scopes.pop(), self._scopes[-1]
        outer.body += inner.body
        outer.last_definition = len(outer.body)

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        if condition == 1:
            yield
            return
        end = Label()
        self.append(Instruction("jump_unless", None, (condition,), target=end))
        with self.scope(conditional=True):
            yield
        self.append(end)

    @contextlib.contextmanager
    def repeat(self, count: Value) -> Iterator[Register]:
        """A loop that runs at least once. Gives its counter."""
        counter, top = self.register(), Label()
        self.assign([counter], [0])
        with self.scope(conditional=False):
            counter.depth += 1
            self.append(top)
            yield counter
            self.append(Instruction("loop", counter, (count, 1), target=top))

    def compute(self, opcode: str, *inputs: Value, bits: int = 64) -> Value:
        """The result of a pure instruction."""
        key = (opcode, inputs, bits)
        for scope in self._scopes:
            if key in scope.known:
                return scope.known[key]
        needed = max((x.depth for x in inputs if isinstance(x, Register)), default=0)
        depth = len(self._scopes) - 1
        may_fault = _may_fault(opcode, inputs, bits)  # Then a loop with no trips must spare it.
        while depth > needed and not self._scopes[depth].conditional and not may_fault:
            depth -= 1
        scope = self._scopes[depth]
        result = scope.known[key] = Register(depth)
        scope.body.insert(
            scope.last_definition, Instruction(opcode, result, inputs, bits, pure=True)
        )
        scope.last_definition += 1
        return result

    def multiply_add(self, a: Value, b: Value, c: Value = 0) -> Value:
        """a * b + c on indices: all the arithmetic that views need, folded where it is static."""
        if isinstance(a, int) and isinstance(b, int):
            a, b = wrap(a * b, 64), 1
            if isinstance(c, int):
                return wrap(a + c, 64)
        if a == 0 or b == 0:
            return c
        if c == 0 and 1 in (a, b):
            return a if b == 1 else b
        return self.compute("multiply_add", a, b, c)

    def select(self, condition: Value, if_true: Value, if_false: Value) -> Value:
        if if_true == if_false:
            return if_true
        return self.compute("select", condition, if_true, if_false)

    def assign(self, targets: list[Register], values: list[Value]) -> None:
        """Sets all targets at once, so that loop-carried values may swap."""
        moves = [(t, v) for t, v in zip(targets, values, strict=True) if t is not v]
        overwritten = {target for target, _ in moves}
        staged = [(t, self._copy(v) if v in overwritten else v) for t, v in moves]
        for target, value in staged:
            self.append(Instruction("move", target, (value,)))

    def finish(self) -> list[Instruction | Label]:
        """The code, less the pure instructions whose results nothing uses."""
        used: set[Value] = set()
        kept: list[Instruction | Label] = []
        for item in reversed(self._scopes[0].body):
            if isinstance(item, Instruction):
                if item.pure and item.result not in used:
                    continue
                used.update(item.inputs)
                if isinstance(call := item.target, Call):
                    for operand in call.outputs + call.inputs + call.scratch:
                        used.update((operand.base, operand.offset), operand.sizes, operand.strides)
            kept.append(item)
        return kept[::-1]

    def _copy(self, value: Value) -> Register:
        copy = self.register()
        self.append(Instruction("move", copy, (value,)))
        return copy


@dataclass
class Argument:
    offset: int  # In the packed arguments.
    bits: int
    register: Register


@dataclass
class Function:
    core: str  # "vector" or "cube".
    arguments: list[Argument]
    argument_bytes: int
    block_index: Register
    block_count: Register
    core_index: Register  # Which of a block's two vector cores runs it.
    body: list[Instruction | Label]


@dataclass
class Kernel:
    name: str
    functions: list[Function]
