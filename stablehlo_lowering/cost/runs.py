"""Works out from a launch's arguments how often each region runs, and with which integers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from stablehlo_lowering.ir.kernel import Instruction, KernelCode, Register
from stablehlo_lowering.ir.kernel.elements import FLOATS
from stablehlo_lowering.program import Scalar

# A number that is the same in all samples, or an array that has one for each.
Numbers = Any

_MOST_SAMPLES = 2048
_GOLDEN_RATIO = (5**0.5 - 1) / 2  # Its multiples fall into step with no period of a loop.


def _on_bits(function: Callable[..., Numbers]) -> Callable[..., Numbers]:
    return lambda *xs: function(*(np.asarray(x).astype(np.int64) for x in xs)).astype(float)


_FUNCTIONS: dict[str, Callable[..., Numbers]] = {
    **{name: getattr(np, name) for name in ("add", "subtract", "multiply", "maximum", "minimum")},
    **{name: _on_bits(getattr(np, f"bitwise_{name}")) for name in ("and", "or", "xor")},
    "shift_left": _on_bits(np.left_shift),
    "shift_right": _on_bits(np.right_shift),
    "quotient": lambda a, b: np.trunc(a / b),
    "remainder": np.fmod,
    "select": np.where,
    "convert": lambda x: x,
    "EQ": lambda a, b: 1.0 * (a == b),
    "NE": lambda a, b: 1.0 * (a != b),
    "LT": lambda a, b: 1.0 * (a < b),
    "LE": lambda a, b: 1.0 * (a <= b),
    "GT": lambda a, b: 1.0 * (a > b),
    "GE": lambda a, b: 1.0 * (a >= b),
}


class Runs:
    """The runs of one region by all blocks. If they are many, samples of them stand for the rest.

    Each sample lies within one of the `outer` region's, and counts for `weights` runs.
    """

    def __init__(self, outer: Runs | None, counts: np.ndarray) -> None:
        """The region runs `counts` times in each of the outer samples."""
        self._outer, self.counts = outer, counts
        taken = np.minimum(np.ceil(counts), max(_MOST_SAMPLES // len(counts), 1)).astype(int)
        self._is_whole = bool((taken == counts).all())
        self._parents = np.repeat(np.arange(len(counts)), taken)
        samples = np.arange(len(self._parents))
        spacing = (counts / np.maximum(taken, 1))[self._parents]
        places = samples - (np.cumsum(taken) - taken)[self._parents]
        self.trips = np.floor((places + samples * _GOLDEN_RATIO % 1) * spacing)
        self.weights: np.ndarray = spacing * (outer.weights[self._parents] if outer else 1)
        self.total = float(self.weights.sum())
        self._values: dict[Register, Numbers] = {}

    @staticmethod
    def of(code: KernelCode) -> Runs:
        """One sample for each block."""
        runs = Runs(None, np.array([float(code.blocks)]))
        for register, given in zip(code.body.parameters, code.arguments, strict=True):
            if isinstance(given, Scalar) and register.element not in FLOATS:
                half = 1 << 8 * given.size - 1
                runs._values[register] = float((given.bits + half) % (2 * half) - half)
        given_by_launch = {"block": runs.trips, "blocks": float(code.blocks), "one": 1.0}
        for x in code.body.instructions:
            if x.name in given_by_launch:
                runs._values[x.results[0]] = given_by_launch[x.name]
        return runs

    def value(self, x: Register | int, otherwise: Numbers = None) -> Numbers:
        """An integer's values. Where data decides them, its likely value stands in."""
        if isinstance(x, int):
            return x
        if (found := self._values.get(x)) is None and self._outer is not None:
            found = self._outer.value(x)
            self._values[x] = found = found[self._parents] if np.ndim(found) else found
        found = x.likely_value if found is None else found
        return otherwise if found is None else found

    def evaluate(self, x: Instruction) -> None:
        """Follows a scalar instruction, if it is on integers that are known."""
        result = x.results[0]
        if result.element in FLOATS:
            return
        if x.name == "constant":
            self._values[result] = float(x["value"])
        elif x.name == "lane":
            self._values[result] = x.operands[0].likely_value
        elif function := _FUNCTIONS.get(x.attrs.get("direction", x.name)):
            operands = [self.value(y) for y in x.operands]
            if all(y is not None for y in operands):
                self._values[result] = function(*operands)

    def inside(self, x: Instruction) -> Runs:
        """The runs of an instruction's region. It runs once, if nothing says otherwise."""
        assert x.region is not None
        each = np.ones(len(self.weights))
        if x.name != "loop":
            return Runs(self, each * (self.value(x.operands[0], 1) if x.operands else 1))
        start, step = self.value(x.operands[0], 0), self.value(x.operands[2], 1)
        length = np.maximum(self.value(x.operands[1], start + step) - start, 0)
        # A likely length may be an average, and so need not be whole.
        inner = Runs(self, each * np.where(step == 1, length, np.ceil(length / step)))
        start, step = ((each * y)[inner._parents] for y in (start, step))
        inner._values[x.region.parameters[0]] = start + inner.trips * step
        return inner

    def sum(self, amounts: Numbers) -> float:
        """Adds up an amount over all runs."""
        return float(self.weights @ amounts) if np.ndim(amounts) else self.total * float(amounts)

    def sum_in_outer(self, amounts: Numbers) -> np.ndarray:
        """Adds up an amount within each of the outer samples.

        A few samples say little of one outer run, so then all runs are taken to be average.
        """
        if self._is_whole and np.ndim(amounts):
            return np.bincount(self._parents, amounts, len(self.counts))
        return self.counts * (self.sum(amounts) / self.total)
