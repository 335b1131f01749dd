"""The vendor's routines for the cube core, broken into steps that each run on one pipe.

A matrix in L1 or L0C is a memref of column blocks, row blocks, rows and a block's columns. The
simulator takes it with the two middle axes merged.
"""

import functools
import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

from ascend_simulator.assembler.code import PIPES, Call, Code, Instruction, Operand, Value
from ascend_simulator.assembler.ir import AssemblyError, Type

_BLOCK_BYTES, _L0_BYTES, _CUBE_SIDE = 32, 64 * 1024, 16
_LOAD, _STAGE, _PRODUCT = (PIPES.index(f"PIPE_{name}") for name in ("MTE2", "MTE1", "M"))
_NO_EVENT = -1
_QUANTISATIONS = {"f32": 0, "i32": 0, "f16": 1, "bf16": 16}  # The modes that only convert.


@dataclass(frozen=True)
class _Steps:
    """Writes what one call of the vendor's routine `symbol` does."""

    code: Code
    symbol: str

    def call(self, routine: str, output: Operand, *inputs: Operand) -> None:
        call = Call(routine, self.symbol, [output], list(inputs), [])
        self.code.append(Instruction("call", target=call))

    def flag(self, verb: str, source: int, target: int, event: Value, when: Value = 1) -> None:
        if event != _NO_EVENT:
            with self.code.when(when):
                self.code.append(Instruction(f"{verb}_flag", None, (source, target, event)))

    def require(self, is_simulated: bool) -> None:
        if not is_simulated:
            raise AssemblyError(f"{self.symbol} is called with a mode that the simulator lacks")

    def static(self, value: Value) -> int:
        self.require(isinstance(value, int))
        assert isinstance(value, int)
        return value

    def ceil_divide(self, value: Value, divisor: int) -> Value:
        if isinstance(value, int):
            return -(-value // divisor)
        return self.code.compute("divide", self.code.multiply_add(value, 1, divisor - 1), divisor)

    def blocked(self, matrix: Operand, rows: Value, columns: Value) -> Operand:
        """So many rows and columns, from the matrix's corner."""
        width = self.static(matrix.sizes[3])
        sizes = (self.ceil_divide(columns, width), rows, width)
        return replace(matrix, sizes=sizes, strides=(matrix.strides[0], width, 1))


def lower_call(code: Code, symbol: str, arguments: list[Operand]) -> None:
    count, lower = symbols()[symbol]
    if len(arguments) > count and symbol.startswith(("mma_tile", "fixpipe")):
        # Newer compilers end with the group of the unit flag, which is off. They also pass a
        # counter that picks the first half of L0 to use, which changes no result.
        arguments = [x for x in arguments[:-1] if x.space != "stack"]
    if len(arguments) != count:
        raise AssemblyError(f"{symbol} takes {count} arguments, not {len(arguments)}")
    lower(_Steps(code, symbol), *arguments)


def _rows_only(plain: Operand) -> Operand:
    """The vendor's routines never read the last stride."""
    return replace(plain, strides=(plain.strides[0], 1))


def _load(steps: _Steps, source: Operand, matrix: Operand) -> None:
    steps.call("load_matrix", steps.blocked(matrix, *source.sizes), _rows_only(source))


def _fill(steps: _Steps, value: Operand, run: Operand) -> None:
    width = 8 * _BLOCK_BYTES // Type(run.element).bits
    whole_blocks = replace(run, sizes=(steps.ceil_divide(run.sizes[0], width), width))
    steps.call("fill_matrix", replace(whole_blocks, strides=(width, 1)), value)


def _store(steps: _Steps, sums: Operand, target: Operand, *modes: Operand) -> None:
    quantisation, relu, splits_channels, unit_flag = (mode.base for mode in modes)
    steps.require(quantisation == _QUANTISATIONS[target.element] and relu in (0, 1))
    steps.require(splits_channels == 0 and unit_flag == 0)
    routine = "store_product_relu" if relu else "store_product"
    steps.call(routine, _rows_only(target), steps.blocked(sums, *target.sizes))


@dataclass(frozen=True)
class _Factor:
    """An operand of a product, in L1. Its `side` is the axis that is not contracted."""

    matrix: Operand
    space: str  # L0A or L0B.
    side_is_rows: bool
    loaded: Value  # The event that says that it is in L1.
    released: Value  # The event that says that it may be replaced.

    def capacity(self, steps: _Steps) -> int:
        """The length of its tile's side."""
        column_blocks, row_blocks, rows, width = map(steps.static, self.matrix.sizes)
        return row_blocks * rows if self.side_is_rows else column_blocks * width

    def stage(
        self, steps: _Steps, side: Value, start: Value, depth: Value, address: Value
    ) -> Operand:
        """Moves `depth` of the contracted axis into L0, and gives that as side x depth."""
        code, matrix = steps.code, self.matrix
        width = steps.static(matrix.sizes[3])
        if self.side_is_rows:
            sizes = (side, depth)
            offset = code.multiply_add(
                steps.ceil_divide(start, width), matrix.strides[0], matrix.offset
            )
        else:
            sizes, offset = (depth, side), code.multiply_add(start, width, matrix.offset)
        staged = Operand(matrix.element, self.space, address, 0, sizes, (sizes[1], 1))
        steps.call("stage_matrix", staged, steps.blocked(replace(matrix, offset=offset), *sizes))
        return staged if self.side_is_rows else _transposed(staged)


def _transposed(plain: Operand) -> Operand:
    return replace(plain, sizes=plain.sizes[::-1], strides=plain.strides[::-1])


def _part_depth(steps: _Steps, left: _Factor, right: _Factor) -> tuple[int, int]:
    """How much of the contracted axis L0 takes at a time, and whether one such part or two."""
    size = Type(left.matrix.element).bits // 8
    unit = max(_BLOCK_BYTES // size, _CUBE_SIDE)
    side = -(-max(left.capacity(steps), right.capacity(steps)) // unit) * unit
    for halves in (2, 1):
        if depth := _L0_BYTES // halves // size // side // unit * unit:
            return depth, halves
    raise AssemblyError(f"{steps.symbol} has a side of {side}, which L0 cannot hold")


def _multiply(steps: _Steps, a: Operand, b: Operand, *arguments: Operand) -> None:
    """Stages a part of each factor in one half of L0 while the cube works on the other half."""
    code, sums, suffixes = steps.code, arguments[4], steps.symbol.split("_")
    clears, m, k, n, _, *events, turn, free_0, free_1, unit_flag = (x.base for x in arguments)
    steps.require(unit_flag == 0)
    left = _Factor(a, "ca", "ta" not in suffixes, events[0], events[2])
    right = _Factor(b, "cb", "tb" in suffixes, events[1], events[3])
    rows = code.multiply_add(sums.sizes[1], sums.sizes[2])  # All of them, whatever m is.
    part_depth, halves = _part_depth(steps, left, right)

    # An empty product still passes its flags on, but leaves the sums as they were.
    k = code.select(code.compute("less", 0, code.compute("min", m, n)), k, 0)
    parts = code.compute("max", steps.ceil_divide(k, part_depth), 1)
    free_events = [i if x == _NO_EVENT else x for i, x in enumerate((free_0, free_1))]
    private_events = [i for i, x in enumerate((free_0, free_1)) if x == _NO_EVENT]
    for event in private_events:
        steps.flag("set", _PRODUCT, _STAGE, event)
    with code.repeat(parts) as part:
        is_first = code.compute("equal", part, 0)
        is_last = code.compute("equal", code.multiply_add(part, 1, 1), parts)
        count = part if turn == _NO_EVENT else code.multiply_add(turn, parts, part)
        half = code.compute("and", count, halves - 1)
        address = code.multiply_add(half, _L0_BYTES // 2)
        free = code.select(half, free_events[1], free_events[0])
        start = code.multiply_add(part, part_depth)
        depth = code.compute("min", code.multiply_add(start, -1, k), part_depth)

        steps.flag("wait", _PRODUCT, _STAGE, free)
        staged = []
        for factor, side in (left, rows), (right, n):
            steps.flag("wait", _LOAD, _STAGE, factor.loaded, is_first)
            staged.append(factor.stage(steps, side, start, depth, address))
            steps.flag("set", _STAGE, _LOAD, factor.released, is_last)
        steps.flag("set", _STAGE, _PRODUCT, free)
        steps.flag("wait", _STAGE, _PRODUCT, free)
        steps.call(
            "product_hf32" if "hf32" in suffixes else "product",
            steps.blocked(sums, rows, n),
            staged[0],
            _transposed(staged[1]),
            Operand("i64", "register", code.compute("and", clears, is_first)),
        )
        steps.flag("set", _PRODUCT, _STAGE, free)
    for event in private_events:
        steps.flag("wait", _PRODUCT, _STAGE, event)


@functools.cache
def symbols() -> dict[str, tuple[int, Callable[..., None]]]:
    """Each symbol's number of arguments, and what writes its steps."""
    sums = {"half": "float", "bfloat16_t": "float", "float": "float", "int8_t": "int32_t"}
    table: dict[str, tuple[int, Callable[..., None]]] = {}
    for element, total in sums.items():
        table[f"nd2nz_{element}"] = 2, _load
        table[f"set_l1_2d_{element}"] = 2, _fill
        result = total if element == "int8_t" else element
        table[f"fixpipe_nz2nd_{total}_to_{result}_4d_to_2d"] = 6, _store
        precisions = ["", "_hf32"] if element == "float" else [""]
        for form in itertools.product(["", "_ta"], ["", "_tb"], precisions):
            table[f"mma_tile_{element}_to_{total}{''.join(form)}"] = 15, _multiply
    return table
