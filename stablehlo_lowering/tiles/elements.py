"""The element types of tiles: their sizes, and how operations on them are spelled."""

from typing import Literal

import ml_dtypes
import numpy as np

from stablehlo_lowering.ir.sizes import round_up
from stablehlo_lowering.target.chips import BLOCK_BYTES

Element = Literal["i1", "i8", "i16", "i32", "i64", "index", "f16", "bf16", "f32"]
Reduction = Literal["add", "multiply", "maximum", "minimum", "and", "or"]

BITS: dict[Element, int] = {
    "i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "index": 64, "f16": 16, "bf16": 16, "f32": 32
}  # fmt: skip
FLOATS: dict[Element, type] = {"f16": np.float16, "bf16": ml_dtypes.bfloat16, "f32": np.float32}
# Each operation's spelling for floats and for integers.
ARITHMETIC = {
    "add": ("addf", "addi"),
    "subtract": ("subf", "subi"),
    "multiply": ("mulf", "muli"),
    "divide": ("divf", None),
    "maximum": ("maximumf", "maxsi"),
    "minimum": ("minimumf", "minsi"),
    "and": (None, "andi"),
    "or": (None, "ori"),
    "xor": (None, "xori"),
    "shift_left": (None, "shli"),
    "shift_right": (None, "shrsi"),
    "quotient": (None, "divsi"),
    "remainder": (None, "remsi"),
}
IN_PLACE = {"add": "vadd", "multiply": "vmul", "maximum": "vmax", "minimum": "vmin"}
PREDICATES = {
    "EQ": ("oeq", "eq"),
    "NE": ("une", "ne"),
    "LT": ("olt", "slt"),
    "LE": ("ole", "sle"),
    "GT": ("ogt", "sgt"),
    "GE": ("oge", "sge"),
}
MIRRORED = {"EQ": "EQ", "NE": "NE", "LT": "GT", "LE": "GE", "GT": "LT", "GE": "LE"}


def element_bytes(element: Element) -> int:
    return max(BITS[element] // 8, 1)


def aligned(length: int, *elements: Element) -> int:
    """Rounds a tile's last axis up to whole 32-byte blocks of each of the element types."""
    lanes = max(BLOCK_BYTES // element_bytes(e) for e in ("f32", *elements) if e != "i1")
    return round_up(length, lanes)
