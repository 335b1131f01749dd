"""The element types of tiles, and their sizes."""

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
SUM_TYPES: dict[Element, Element] = {"f16": "f32", "bf16": "f32", "f32": "f32", "i8": "i32"}


def element_bytes(element: Element) -> int:
    return max(BITS[element] // 8, 1)


def aligned(length: int, *elements: Element) -> int:
    """Rounds a tile's last axis up to whole 32-byte blocks of each of the element types."""
    lanes = max(BLOCK_BYTES // element_bytes(e) for e in ("f32", *elements) if e != "i1")
    return round_up(length, lanes)
