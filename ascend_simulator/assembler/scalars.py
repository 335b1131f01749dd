"""Scalar operations: the `arith`, `math` and `affine` dialects."""

import ast
import functools
import re
import struct
from collections.abc import Callable

from ascend_simulator.assembler.code import Code, Value, wrap
from ascend_simulator.assembler.ir import AssemblyError, Operation, Type

Rule = Callable[..., Value | tuple[Value, ...]]  # (code, operation, *operands) to its results.
RULES: dict[str, Rule] = {}

_SIGNED = {
    "addi": "add",
    "subi": "subtract",
    "muli": "multiply",
    "divsi": "divide",
    "remsi": "remainder",
    "floordivsi": "floor_divide",
    "andi": "and",
    "ori": "or",
    "xori": "xor",
    "shli": "shift_left",
    "shrsi": "shift_right",
    "minsi": "min",
    "maxsi": "max",
}
_UNSIGNED = {
    "divui": "divide_unsigned",
    "remui": "remainder_unsigned",
    "shrui": "shift_right_unsigned",
    "minui": "min_unsigned",
    "maxui": "max_unsigned",
}
_FLOAT = {
    "arith.addf": "float_add",
    "arith.subf": "float_subtract",
    "arith.mulf": "float_multiply",
    "arith.divf": "float_divide",
    "arith.maximumf": "float_max",
    "arith.minimumf": "float_min",
    "math.sqrt": "float_sqrt",
}
# By `arith.cmpi` predicate: the opcode, and whether the operands swap. Sign extension keeps the
# unsigned order, so unsigned comparisons need no masks.
_INTEGER_PREDICATES = [("equal", False), ("not_equal", False)] + [
    (opcode + suffix, swap)
    for suffix in ("", "_unsigned")
    for swap in (False, True)
    for opcode in ("less", "less_equal")
]
# By `arith.cmpf` predicate: the outcomes for which it holds.
_LESS, _EQUAL, _GREATER, _UNORDERED = 1, 2, 4, 8
_ORDERED = [_EQUAL, _GREATER, _GREATER | _EQUAL, _LESS, _LESS | _EQUAL, _LESS | _GREATER]
_FLOAT_PREDICATES = [0, *_ORDERED, 7, *(p | _UNORDERED for p in _ORDERED), _UNORDERED, 15]


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


def _mnemonic(op: Operation) -> str:
    return op.name.partition(".")[2]


def _result_bits(op: Operation) -> int:
    return op.result_types[0].bits


def _zero_extend(code: Code, x: Value, bits: int) -> Value:
    if bits == 64:
        return x
    mask = (1 << bits) - 1
    return x & mask if isinstance(x, int) else code.compute("and", x, mask)


def _widen(code: Code, x: Value, source: Type) -> Value:
    return x if source.element == "f32" else code.compute(f"from_{source.element}", x)


def _narrow(code: Code, x: Value, result: Type) -> Value:
    return x if result.element == "f32" else code.compute(f"to_{result.element}", x)


@_rule("arith.constant")
def _constant(code: Code, op: Operation) -> Value:
    text = op.attribute("value", r"([^ }]+)")
    (result,) = op.result_types
    if text in ("true", "false"):
        return -(text == "true")
    if result.element.startswith("i") or text.startswith("0x"):
        return wrap(int(text, 0), result.bits)
    if result.element == "f16":
        return struct.unpack("<h", struct.pack("<e", float(text)))[0]
    single = struct.unpack("<i", struct.pack("<f", float(text)))[0]
    return single if result.element == "f32" else (single + 0x8000) >> 16


@_rule(*(f"arith.{name}" for name in _SIGNED))
def _signed(code: Code, op: Operation, a: Value, b: Value) -> Value:
    return code.compute(_SIGNED[_mnemonic(op)], a, b, bits=_result_bits(op))


@_rule(*(f"arith.{name}" for name in _UNSIGNED))
def _unsigned(code: Code, op: Operation, a: Value, b: Value) -> Value:
    bits = _result_bits(op)
    a, b = _zero_extend(code, a, bits), _zero_extend(code, b, bits)
    return code.compute(_UNSIGNED[_mnemonic(op)], a, b, bits=bits)


@_rule("arith.ceildivsi")
def _ceil_divide(code: Code, op: Operation, a: Value, b: Value) -> Value:
    bits = _result_bits(op)
    inexact = code.compute("not_equal", code.compute("remainder", a, b, bits=bits), 0)
    return code.compute("subtract", code.compute("floor_divide", a, b), inexact, bits=bits)


@_rule("arith.mului_extended", "arith.mulsi_extended")
def _multiply_extended(code: Code, op: Operation, a: Value, b: Value) -> tuple[Value, Value]:
    bits = _result_bits(op)
    low = code.compute("multiply", a, b, bits=bits)
    unsigned = op.name == "arith.mului_extended"
    if unsigned:
        a, b = _zero_extend(code, a, bits), _zero_extend(code, b, bits)
    if bits == 64:
        return low, code.compute("multiply_high_unsigned" if unsigned else "multiply_high", a, b)
    high = code.compute("shift_right", code.multiply_add(a, b), bits)
    return low, code.compute("add", high, 0, bits=bits) if unsigned else high


@_rule("math.absi")
def _absolute(code: Code, op: Operation, x: Value) -> Value:
    return code.compute("max", x, code.compute("subtract", 0, x, bits=_result_bits(op)))


@_rule("arith.cmpi")
def _compare(code: Code, op: Operation, a: Value, b: Value) -> Value:
    opcode, swap = _INTEGER_PREDICATES[int(op.attribute("predicate", r"(\d+)"))]
    return code.compute(opcode, *((b, a) if swap else (a, b)))


@_rule("arith.extsi", "arith.trunci", "arith.index_cast", "arith.bitcast")
def _resize(code: Code, op: Operation, x: Value) -> Value:
    bits = _result_bits(op)
    return x if bits >= op.operand_types[0].bits else code.compute("add", x, 0, bits=bits)


@_rule("arith.extui", "arith.index_castui")
def _resize_unsigned(code: Code, op: Operation, x: Value) -> Value | tuple[Value, ...]:
    bits = op.operand_types[0].bits
    return _zero_extend(code, x, bits) if _result_bits(op) > bits else _resize(code, op, x)


@_rule(*_FLOAT)
def _float(code: Code, op: Operation, *operands: Value) -> Value:
    (result,) = op.result_types
    widened = (_widen(code, x, result) for x in operands)
    return _narrow(code, code.compute(_FLOAT[op.name], *widened), result)


@_rule("arith.maxnumf", "arith.minnumf")
def _extremum_ignoring_nan(code: Code, op: Operation, a: Value, b: Value) -> Value:
    (result,) = op.result_types
    a, b = _widen(code, a, result), _widen(code, b, result)
    a, b = (
        code.select(code.compute("float_compare", x, x, _UNORDERED), other, x)
        for x, other in ((a, b), (b, a))
    )
    return _narrow(code, code.compute(f"float_{_mnemonic(op)[:3]}", a, b), result)


@_rule("arith.negf")
def _negate(code: Code, op: Operation, x: Value) -> Value:
    return code.compute("xor", x, -1 << (_result_bits(op) - 1))


@_rule("math.absf")
def _clear_sign(code: Code, op: Operation, x: Value) -> Value:
    return _zero_extend(code, x, _result_bits(op) - 1)


@_rule("arith.cmpf")
def _compare_floats(code: Code, op: Operation, a: Value, b: Value) -> Value:
    source = op.operand_types[0]
    outcomes = _FLOAT_PREDICATES[int(op.attribute("predicate", r"(\d+)"))]
    return code.compute("float_compare", _widen(code, a, source), _widen(code, b, source), outcomes)


@_rule("arith.extf", "arith.truncf")
def _resize_float(code: Code, op: Operation, x: Value) -> Value:
    return _narrow(code, _widen(code, x, op.operand_types[0]), op.result_types[0])


@_rule("arith.sitofp")
def _from_signed(code: Code, op: Operation, x: Value) -> Value:
    return _narrow(code, code.compute("from_signed", x), op.result_types[0])


@_rule("arith.uitofp")
def _from_unsigned(code: Code, op: Operation, x: Value) -> Value:
    x = _zero_extend(code, x, op.operand_types[0].bits)
    return _narrow(code, code.compute("from_unsigned", x), op.result_types[0])


@_rule("arith.fptosi", "arith.fptoui")
def _to_integer(code: Code, op: Operation, x: Value) -> Value:
    opcode = "to_signed" if op.name == "arith.fptosi" else "to_unsigned"
    return code.compute(opcode, _widen(code, x, op.operand_types[0]), bits=_result_bits(op))


def apply_affine_map(code: Code, definition: str, operands: list[Value]) -> list[Value]:
    names, results = _parse_affine_map(definition)
    values = dict(zip(names, operands, strict=True))

    def evaluate(node: ast.expr, scale: int = 1, addend: Value = 0) -> Value:
        """node * scale + addend, so that a sum of products is one instruction a term."""
        term: Value
        match node:
            case ast.Constant(int(number)):
                term = number
            case ast.Name(name):
                term = values[name]
            case ast.UnaryOp(ast.USub(), inner):
                return evaluate(inner, -scale, addend)
            case ast.BinOp(left, ast.Add() | ast.Sub() as operator, right):
                sign = 1 if isinstance(operator, ast.Add) else -1
                return evaluate(left, scale, evaluate(right, sign * scale, addend))
            case ast.BinOp(left, ast.Mult(), right):
                factor = evaluate(right, scale)
                if isinstance(factor, int):
                    return evaluate(left, factor, addend)
                return code.multiply_add(evaluate(left), factor, addend)
            case ast.BinOp(left, ast.FloorDiv(), right):
                term = _floor_divide(code, evaluate(left), evaluate(right))
            case ast.BinOp(left, ast.MatMult(), right):
                term, scale = _floor_divide(code, evaluate(left, -1), evaluate(right)), -scale
            case ast.BinOp(left, ast.Mod(), right):
                term = _modulo(code, evaluate(left), evaluate(right))
            case _:
                raise AssemblyError(f"cannot read {definition}")
        return code.multiply_add(term, scale, addend)

    return [evaluate(result) for result in results]


def _floor_divide(code: Code, a: Value, b: Value) -> Value:
    if isinstance(b, int) and b > 0 and b.bit_count() == 1:
        return code.compute("shift_right", a, b.bit_length() - 1)
    return code.compute("floor_divide", a, b)


def _modulo(code: Code, a: Value, b: Value) -> Value:
    if isinstance(b, int) and b > 0 and b.bit_count() == 1:
        return code.compute("and", a, b - 1)
    return code.multiply_add(_floor_divide(code, a, b), code.multiply_add(b, -1), a)


@functools.lru_cache(maxsize=1024)
def _parse_affine_map(definition: str) -> tuple[list[str], list[ast.expr]]:
    """Affine expressions are Python's, once three operators of one precedence are respelled."""
    parameters, _, results = definition.removeprefix("affine_map<").partition(" -> ")
    results = results.replace("floordiv", "//").replace("ceildiv", "@").replace("mod", "%")
    tree = ast.parse(f"[{results[1:-2]}]", mode="eval").body
    assert isinstance(tree, ast.List)
    return re.findall(r"\w+", parameters), tree.elts
