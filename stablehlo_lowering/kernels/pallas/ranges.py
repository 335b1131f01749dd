"""What is known of a kernel's integers: their ranges, and which are linear in the lanes.

It lets an index become a DMA's strides, and drops the checks that could never fail.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.dtypes import BOOL, F32, I32, I64, DType
from stablehlo_lowering.ir.graph import Op, Value, replay

Range = tuple[int, int]  # The least and the greatest value.
_Table = dict[str, Callable[..., Range | None]]


def _corners(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    """For a function that is monotonic in each operand."""

    def apply(a: Range, b: Range) -> Range:
        values = [function(x, y) for x in a for y in b]
        return min(values), max(values)

    return apply


def _equal(a: Range, b: Range) -> Range:
    return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


def _not(a: Range) -> Range:
    return 1 - a[1], 1 - a[0]


def _select(mask: Range, a: Range, b: Range) -> Range:
    return a if mask[0] else (min(a[0], b[0]), max(a[1], b[1])) if mask[1] else b


def _remainder(a: Range, b: Range) -> Range | None:
    return (max(min(a[0], 0), 1 - b[1]), min(max(a[1], 0), b[1] - 1)) if b[0] > 0 else None


_maximum, _minimum = _corners(max), _corners(min)
_quotient = _corners(lambda x, y: x // y if x >= 0 else -(-x // y))
_OF_ANY: _Table = {
    "view": lambda a: a,
    "reshape": lambda a: a,
    "convert": lambda a: a,
    "select": _select,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": lambda low, a, high: _minimum(_maximum(a, low), high),
    "LT": _corners(int.__lt__),
    "LE": _corners(int.__le__),
    "GT": _corners(int.__gt__),
    "GE": _corners(int.__ge__),
    "EQ": _equal,
    "NE": lambda a, b: _not(_equal(a, b)),
}
_OF_BOOLEANS: _Table = {**_OF_ANY, "and": _minimum, "or": _maximum, "not": _not}
_ARITHMETIC: _Table = {
    "add": _corners(int.__add__),
    "subtract": _corners(int.__sub__),
    "multiply": _corners(int.__mul__),
    "negate": lambda a: (-a[1], -a[0]),
    "sign": lambda a: _minimum(_maximum(a, (-1, -1)), (1, 1)),
    "divide": lambda a, b: _quotient(a, b) if b[0] > 0 else None,
    "remainder": _remainder,
}
_OF_INTEGERS = _OF_ANY | _ARITHMETIC


def _is_whole(x: Value) -> bool:
    return x.dtype == BOOL or dtypes.is_integer(x.dtype)


class Ranges(dict[Value, Range]):
    """The range of any integer or boolean. Those of counters must be entered."""

    def __missing__(self, x: Value) -> Range:
        widest = int(dtypes.lowest(x.dtype)), int(dtypes.highest(x.dtype))
        low, high = (x.op and self._derive(x.op)) or widest
        self[x] = (int(low), int(high)) if widest[0] <= low and high <= widest[1] else widest
        return self[x]

    def _derive(self, op: Op) -> Range | None:
        if op.name == "iota":
            return 0, op.result.size - 1
        if op.name == "constant":
            array = ops.literal(op.result)
            return None if array is None else (int(array.min()), int(array.max()))
        table = _OF_BOOLEANS if op.results[0].dtype == BOOL else _OF_INTEGERS
        function = table.get(op.attrs.get("direction", op.name))
        if function is None or not all(map(_is_whole, op.operands)):
            return None
        return function(*(self[x] for x in op.operands))

    def fold(self, op: Op) -> Value | None:
        """A rule for elementwise operations whose outcome the ranges settle."""
        if not _is_whole(op.result):
            return None
        low, high = self[op.result]
        if low == high:
            return ops.full(op.result.shape, low, op.result.dtype)
        if op.name == "compare" and self._is_outer_comparison(op):
            # The vector unit subtracts repeated operands in place, but would compare copies.
            a, b = (ops.convert(x, F32) for x in op.operands)
            return replay(op, [a - b, ops.full(a.shape, 0, F32)])[0]
        if op.name == "clamp":
            least, x, most = op.operands
            return x.maximum(least).minimum(most)
        if op.name in ("minimum", "maximum"):
            for small, large in op.operands, op.operands[::-1]:
                if self[small][1] <= self[large][0]:
                    return small if op.name == "minimum" else large
        return None

    def _is_outer_comparison(self, op: Op) -> bool:
        """Whether it is like a causal mask, between positions that float32 holds exactly."""
        arrays = [x for x in op.operands if x.dtype == I32 and ops.repeated_scalar(x) is None]
        if op.result.rank < 2 or len(arrays) < 2:
            return False
        return all(abs(end) < 1 << 23 for x in arrays for end in self[x])


@dataclass(frozen=True)
class Linear:
    """`constant`, plus a multiple of each term. A term is a scalar, or the number of an axis,
    which stands for the position along it.
    """

    constant: int = 0
    terms: Mapping[Value | int, int] = field(default_factory=dict)

    def __add__(self, other: Linear) -> Linear:
        keys = {**self.terms, **other.terms}
        sums = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in keys}
        return Linear(self.constant + other.constant, {x: n for x, n in sums.items() if n})

    def __mul__(self, factor: int) -> Linear:
        terms = {x: n * factor for x, n in self.terms.items() if factor}
        return Linear(self.constant * factor, terms)

    def __sub__(self, other: Linear) -> Linear:
        return self + other * -1

    @property
    def steps(self) -> dict[int, int]:
        return {x: n for x, n in self.terms.items() if isinstance(x, int)}

    @property
    def scalars(self) -> dict[Value, int]:
        return {x: n for x, n in self.terms.items() if isinstance(x, Value)}

    def start(self, dtype: DType = I32) -> Value:
        """Emits the value in the first lane."""
        terms = (ops.convert(x, dtype) * n for x, n in self.scalars.items())
        return sum(terms, ops.full((), self.constant, dtype))


def linear(x: Value) -> Linear | None:
    """A scalar is always linear, if only in itself."""
    if (known := ops.splat_value(x)) is not None:
        return Linear(int(known))
    found = _expanded(x.op) if x.op is not None and x.dtype in (I32, I64) else None
    if found is None and x.size == 1:
        return Linear(0, {ops.reshape(x, ()): 1})
    return found


def _expanded(op: Op) -> Linear | None:
    if op.name == "iota":
        return Linear(0, {0: 1})
    if op.name not in ("add", "subtract", "multiply", "convert", "view"):
        return None
    if op.operands[0].dtype not in (I32, I64):
        return None
    a, b = linear(op.operands[0]), linear(op.operands[-1]) if op.operands[1:] else Linear()
    if a is None or b is None:
        return None
    if op.name == "view":
        return _viewed(a, op)
    if op.name == "multiply":
        if a.terms and b.terms:  # A product of two unknowns is not linear.
            return None
        return a * b.constant if a.terms else b * a.constant
    return a - b if op.name == "subtract" else a + b


def _viewed(x: Linear, view: Op) -> Linear:
    first = x.constant + sum(n * view["starts"][axis] for axis, n in x.steps.items())
    walks = ((axis, walk) for axis, walk in enumerate(view["steps"]) if walk is not None)
    steps = (Linear(0, {axis: step}) * x.steps.get(own, 0) for axis, (own, step) in walks)
    return sum(steps, Linear(first, dict(x.scalars.items())))
