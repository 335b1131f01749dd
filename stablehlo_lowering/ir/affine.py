"""What is known of a graph's integers: their ranges, and which are affine in their position.

Integers wrap around. Sums and products keep their low bits all the same, so an affine form holds
modulo a power of two. It is the integer itself only if its own bounds fit the type.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.addressing.domain import flat, row_major_strides
from stablehlo_lowering.ir.addressing.index import Axis
from stablehlo_lowering.ir.addressing.strided import Strided, axes_for, window_of
from stablehlo_lowering.ir.dtypes import BOOL, I32, DType
from stablehlo_lowering.ir.graph import Op, Value

Range = tuple[int, int]  # The least and the greatest value.
Shape = tuple[int, ...]
_Table = dict[str, Callable[..., Range | None]]

_DEPTH = 48  # How far up a chain of operations to look.


def is_whole(x: Value) -> bool:
    return x.dtype == BOOL or dtypes.is_integer(x.dtype)


@dataclass(frozen=True)
class Affine:
    """`constant`, plus a multiple of each term. A term is an array of one element, or the number of
    an axis, which stands for the position along it. No factor is 0, and no such axis has length 1.
    """

    constant: int = 0
    terms: Mapping[Value | int, int] = field(default_factory=dict)

    def __add__(self, other: Affine) -> Affine:
        keys = {**self.terms, **other.terms}
        sums = {x: self.terms.get(x, 0) + other.terms.get(x, 0) for x in keys}
        return Affine(self.constant + other.constant, {x: n for x, n in sums.items() if n})

    def __mul__(self, factor: int) -> Affine:
        terms = {x: n * factor for x, n in self.terms.items() if factor}
        return Affine(self.constant * factor, terms)

    def __sub__(self, other: Affine) -> Affine:
        return self + other * -1

    @property
    def steps(self) -> dict[int, int]:
        return {x: n for x, n in self.terms.items() if isinstance(x, int)}

    @property
    def scalars(self) -> dict[Value, int]:
        return {x: n for x, n in self.terms.items() if isinstance(x, Value)}

    def start(self) -> Value:
        """Emits the value of the first element, as an int32."""
        terms = (ops.convert(ops.reshape(x, ()), I32) * n for x, n in self.scalars.items())
        return sum(terms, ops.full((), self.constant, I32))

    def strided(self, shape: Sequence[int]) -> Strided:
        """All but the scalars, as a function of the flat position in an array of `shape`."""
        return Strided.of(shape, [self.terms.get(x, 0) for x in range(len(shape))], self.constant)


class Integers(dict[Value, Range]):
    """Gives the range of any integer or boolean, and its affine form. A caller that knows more of a
    parameter, such as a loop's counter, enters its range first.
    """

    def __init__(self) -> None:
        super().__init__()
        self._forms: dict[tuple[Value, Shape, int], Affine | None] = {}
        self._depth = 0

    def __missing__(self, x: Value) -> Range:
        self._depth += 1
        found = self._range_of(x.op) if x.op and x.size and self._depth < _DEPTH else None
        self._depth -= 1
        self[x] = found if found and _fits(found, x.dtype) else _range_of_type(x.dtype)
        return self[x]

    def exact(self, x: Value, shape: Sequence[int] | None = None) -> Affine | None:
        """The form that equals `x`, reshaped to `shape`."""
        form = self.wrapping(x, shape)
        bounds = form and self.bounds(form, x.shape if shape is None else shape)
        if bounds and _fits(bounds, x.dtype):
            return form
        return Affine(0, {x: 1}) if x.size == 1 and is_whole(x) else None

    def wrapping(
        self, x: Value, shape: Sequence[int] | None = None, bits: int | None = None
    ) -> Affine | None:
        """A form that has the same low `bits` as `x`, reshaped to `shape`. By default, all bits."""
        if not is_whole(x) or not x.size:
            return None
        shape, bits = x.shape if shape is None else tuple(shape), bits or dtypes.bits(x.dtype)
        if bits > dtypes.bits(x.dtype):
            return self.exact(x, shape)
        if (key := (x, shape, bits)) not in self._forms:
            self._depth += 1
            form = self._form_of(x.op, shape, bits) if x.op and self._depth < _DEPTH else None
            self._depth -= 1
            itself = Affine(0, {x: 1}) if x.size == 1 else None
            self._forms[key] = _within(form, bits) if form else itself
        return self._forms[key]

    def bounds(self, form: Affine, shape: Sequence[int]) -> Range:
        low = high = form.constant
        for term, factor in form.terms.items():
            least, most = (0, shape[term] - 1) if isinstance(term, int) else self[term]
            low += min(factor * least, factor * most)
            high += max(factor * least, factor * most)
        return low, high

    def chosen_operand(self, op: Op) -> Value | None:
        """The operand that a selection, a minimum or a maximum always gives."""
        if op.name == "select" and (flag := self[op.operands[0]])[0] == flag[1]:
            return op.operands[1 if flag[0] else 2]
        if op.name in ("minimum", "maximum"):
            for small, large in op.operands, op.operands[::-1]:
                if self[small][1] <= self[large][0]:
                    return small if op.name == "minimum" else large
        return None

    def _range_of(self, op: Op) -> Range | None:
        x = op.results[0]
        if (array := ops.literal(x)) is not None:
            return int(array.min()), int(array.max())
        is_part = op.name == "view" and op.operands[0].size > 1
        if (op.name == "iota" or is_part) and (form := self.wrapping(x)) and not form.scalars:
            return self.bounds(form, x.shape)
        table = _OF_BOOLEANS if x.dtype == BOOL else _OF_INTEGERS
        function = table.get(op.attrs.get("direction", op.name))
        if function is None or not all(map(is_whole, op.operands)):
            return None
        return function(*(self[y] for y in op.operands))

    def _form_of(self, op: Op, shape: Shape, bits: int) -> Affine | None:
        x = op.results[0]
        if (array := ops.literal(x)) is not None:
            return _written_out(array.reshape(shape))
        if x.dtype == BOOL and op.name not in ("view", "reshape"):  # Their sum does not wrap.
            return None
        if op.name == "iota":
            return _along(shape, row_major_strides(shape))
        if op.name == "view":
            inner = op.operands[0]
            form = self.wrapping(inner, inner.shape, bits)
            return form and _viewed(form, inner.shape, window_of(op), shape)
        same = op.operands[0] if op.name in ("reshape", "convert") else self.chosen_operand(op)
        if same is not None:
            return self.wrapping(same, shape, bits)
        if op.name not in _ARITHMETIC:
            return None
        forms = [self.wrapping(y, shape, bits) for y in op.operands]
        return _ARITHMETIC[op.name](*forms) if all(forms) else None


# Affine forms.


def _along(shape: Sequence[int], steps: Sequence[int], constant: int = 0) -> Affine:
    return Affine(constant, {axis: n for axis, n in enumerate(steps) if n and shape[axis] > 1})


def _within(form: Affine, bits: int) -> Affine:
    """A form with the same low bits, in which each number fits so many."""

    def cut(n: int) -> int:
        return n if -(1 << bits - 1) <= n < 1 << bits else n % (1 << bits)

    return Affine(cut(form.constant), {x: cut(n) for x, n in form.terms.items() if cut(n)})


def _written_out(array: np.ndarray) -> Affine | None:
    """The form of a constant whose elements are evenly spaced along each axis."""
    first = int(array.flat[0])
    if array.size == 1:
        return Affine(first)
    seconds = (array.flat[stride % array.size] for stride in row_major_strides(array.shape))
    form = _along(array.shape, [int(x) - first for x in seconds], first)
    words = array.astype(np.uint64)  # Their differences have the right low bits.
    is_even = all(
        (np.diff(words, axis=axis) == np.uint64(form.terms.get(axis, 0) % 2**64)).all()
        for axis in range(array.ndim)
    )
    return form if is_even else None


def _viewed(form: Affine, own_shape: Shape, window: Strided, shape: Shape) -> Affine | None:
    """The form of the elements that `window` picks, as an array of `shape`."""
    if not form.steps:
        return form
    index = form.strided(own_shape)(window(flat(axes_for(shape))))
    if not all(isinstance(atom, Axis) for atom in index.terms):
        return None
    steps = [index.terms.get(x, 0) for x in map(Axis, row_major_strides(shape), shape)]
    return _along(shape, steps, index.offset) + Affine(0, dict(form.scalars.items()))


def _product(a: Affine, b: Affine) -> Affine | None:
    if a.terms and b.terms:  # A product of two unknowns is not affine.
        return None
    return a * b.constant if a.terms else b * a.constant


_ARITHMETIC: dict[str, Callable[..., Affine | None]] = {
    "add": Affine.__add__,
    "subtract": Affine.__sub__,
    "negate": lambda a: a * -1,
    "multiply": _product,
}


# Ranges. One that leaves its type's has wrapped around, and then says nothing.


def _range_of_type(dtype: DType) -> Range:
    return int(dtypes.lowest(dtype)), int(dtypes.highest(dtype))


def _fits(bounds: Range, dtype: DType) -> bool:
    return dtypes.lowest(dtype) <= bounds[0] and bounds[1] <= dtypes.highest(dtype)


def _corners(function: Callable[[int, int], int]) -> Callable[[Range, Range], Range]:
    """The range of a function that is monotonic in each operand."""

    def apply(a: Range, b: Range) -> Range:
        values = [int(function(x, y)) for x in a for y in b]
        return min(values), max(values)

    return apply


def _equal(a: Range, b: Range) -> Range:
    return int(a[0] == a[1] == b[0] == b[1]), int(a[0] <= b[1] and b[0] <= a[1])


def _not(a: Range) -> Range:
    return 1 - a[1], 1 - a[0]


def _select(mask: Range, a: Range, b: Range) -> Range:
    if mask[0] == mask[1]:
        return a if mask[0] else b
    return min(a[0], b[0]), max(a[1], b[1])


def _remainder(a: Range, b: Range) -> Range | None:
    return (max(min(a[0], 0), 1 - b[1]), min(max(a[1], 0), b[1] - 1)) if b[0] > 0 else None


_maximum, _minimum, _shifted = _corners(max), _corners(min), _corners(int.__rshift__)
_quotient = _corners(lambda x, y: x // y if x >= 0 else -(-x // y))
_OF_ANY: _Table = {
    **dict.fromkeys(("view", "reshape", "convert"), lambda a: a),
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
_OF_BOOLEANS: _Table = _OF_ANY | {"and": _minimum, "or": _maximum, "not": _not}
_OF_INTEGERS: _Table = _OF_ANY | {
    "add": _corners(int.__add__),
    "subtract": _corners(int.__sub__),
    "multiply": _corners(int.__mul__),
    "negate": lambda a: (-a[1], -a[0]),
    "sign": lambda a: _minimum(_maximum(a, (-1, -1)), (1, 1)),
    "divide": lambda a, b: _quotient(a, b) if b[0] > 0 else None,
    "remainder": _remainder,
    "shift_right_logical": lambda a, b: _shifted(a, b) if min(a[0], b[0]) >= 0 else None,
}
