"""Tiles: values in a vector core's on-chip buffer, and the operations that are sound on them.

A tile of shape () is a scalar, held by the scalar unit. Scalars and Python numbers combine with
tiles of any shape. Integers are signed, as the vendor compiler gets the unsigned forms wrong.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, Union

import numpy as np

from stablehlo_lowering.ir import dtypes
from stablehlo_lowering.tiles.elements import (
    ARITHMETIC,
    BITS,
    BLOCK_BYTES,
    FLOATS,
    IN_PLACE,
    MIRRORED,
    PREDICATES,
    Element,
    Reduction,
    aligned,
    element_bytes,
)
from stablehlo_lowering.tiles.writer import Allocation, Writer

Operand = Union["Tile", int, float]
Integer = Union["Tile", int]  # A length or a position, known now or only in the kernel.

_FOLDED = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul}


def shaped(kind: str, shape: Sequence[Integer], element: Element, layout: str = "") -> str:
    sizes = "".join(f"{size}x" if isinstance(size, int) else "?x" for size in shape)
    return f"{kind}<{sizes}{element}{layout}>"


def listed(items: Sequence[Integer]) -> str:
    return (
        "[" + ", ".join(str(x) if isinstance(x, int) else x.to("index").name for x in items) + "]"
    )


def constant(writer: Writer, value: float, element: Element) -> Tile:
    if element in FLOATS:
        with np.errstate(over="ignore"):
            literal = hex(np.array(value, FLOATS[element]).view(f"u{element_bytes(element)}"))
    elif element == "i1":
        value = int(bool(value))
        literal = str(value)
    else:
        half = 1 << (BITS[element] - 1)
        value = (int(value) + half) % (2 * half) - half
        literal = str(value)
    name = writer.share(f"arith.constant {literal} : {element}", 0)
    return Tile(writer, name, element, (), 0, value)


def opaque_one(writer: Writer) -> Tile:
    """An i32 that is 1, as the vendor compiler cannot know: the grid's second axis."""
    return Tile(writer, "%grid_y", "i32", (), 0)


def empty(writer: Writer, shape: tuple[int, ...], element: Element) -> Tile:
    """A tile of unspecified contents."""
    if len(shape) > 1 and shape[-1] != aligned(shape[-1], element):
        raise ValueError(f"the last axis of a {shape} tile of {element} is not 32-byte aligned")
    name = writer.define(f"tensor.empty() : {shaped('tensor', shape, element)}")
    return Tile(writer, name, element, shape, writer.depth)


def iota(writer: Writer, length: int) -> Tile:
    out = empty(writer, (length,), "i32")
    out.name = writer.define(
        "linalg.generic {indexing_maps = [affine_map<(i) -> (i)>],"
        f' iterator_types = ["parallel"]}} outs({out.name} : {out.type}) {{'
        " ^bb0(%unused: i32): %lane = linalg.index 0 : index"
        " %number = arith.index_cast %lane : index to i32 linalg.yield %number : i32"
        f" }} -> {shaped('tensor', out.shape, 'i32')}"
    )
    return out


class MatrixLoad(NamedTuple):
    """How a 2-D tile was loaded from contiguous rows, which the cube can do for itself."""

    extent: tuple[Integer, ...]
    pad: float | None
    allocation: Allocation


class Tile:
    """An SSA value. `==` is identity; compare elements with `eq` and `ne`."""

    __slots__ = (
        "addends", "depth", "element", "is_computed", "is_splat", "known", "load", "name", "shape",
        "writer",
    )  # fmt: skip
    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected operators.

    def __init__(
        self,
        writer: Writer,
        name: str,
        element: Element,
        shape: tuple[int, ...],
        depth: int,
        known: float | None = None,
    ) -> None:
        self.writer = writer
        self.name = name
        self.element = element
        self.shape = shape
        self.depth = depth
        self.known = known  # The value of a literal.
        self.load: MatrixLoad | None = None  # If it is such a load, perhaps transposed.
        self.is_computed = False  # Whether no folding could turn it back into a load.
        self.is_splat = False
        self.addends: frozenset[str] = frozenset()  # The scalars in a sum of integer tiles.

    def __bool__(self) -> bool:
        raise TypeError("a tile has no truth value while the kernel is being built")

    @property
    def type(self) -> str:
        return shaped("tensor", self.shape, self.element) if self.shape else self.element

    @property
    def is_float(self) -> bool:
        return self.element in FLOATS

    @property
    def bits(self) -> int:
        return BITS[self.element]

    def like(self, value: Operand) -> Tile:
        """A Python number as a scalar of this element type; a tile as it is."""
        if not isinstance(value, Tile):
            return constant(self.writer, value, self.element)
        if value.element != self.element:
            raise TypeError(f"cannot combine {self.type} with {value.type}")
        return value

    def _derive(self, text: str, element: Element, shape: tuple[int, ...], *others: Tile) -> Tile:
        # Scalars move out of loops. Tiles stay, since a hoisted one would hold on to the buffer.
        depth = self.writer.depth if shape else max(x.depth for x in (self, *others))
        derived = Tile(self.writer, self.writer.share(text, depth), element, shape, depth)
        derived.is_computed = any(x.is_computed for x in (self, *others))
        return derived

    def _into(
        self, text: str, shape: tuple[int, ...], suffix: str, element: Element | None = None
    ) -> Tile:
        """A linalg operation from this tile into a new one."""
        out = empty(self.writer, shape, element or self.element)
        operands = f"ins({self.name} : {self.type}) outs({out.name} : {out.type})"
        out.name = self.writer.define(f"{text} {operands} {suffix}")
        out.is_computed = self.is_computed
        return out

    def splat(self, shape: tuple[int, ...]) -> Tile:
        """A scalar in every lane of `shape`; a tile of that shape as it is."""
        if self.shape == shape:
            return self
        if self.shape:
            raise TypeError(f"cannot combine shapes {self.shape} and {shape}")
        if self.element == "i1" and self.known is None:
            return self.select(constant(self.writer, 1, "f32"), 0).splat(shape).ne(0)
        filled = self._into("linalg.fill", shape, f"-> {shaped('tensor', shape, self.element)}")
        filled.is_splat, filled.addends = True, frozenset([] if self.is_float else [self.name])
        return filled

    def _matched(self, other: Operand) -> tuple[Tile, Tile]:
        other = self.like(other)
        shape = self.shape or other.shape
        return self.splat(shape), other.splat(shape)

    def _spelling(self, name: str) -> str:
        spelling = ARITHMETIC[name][not self.is_float]
        is_native = self.element == "f16" and self.shape and name in ("add", "subtract", "multiply")
        if spelling is None or (self.element in ("f16", "bf16", "i8", "i16") and not is_native):
            raise TypeError(
                f"{name} is not sound on {self.element}: compute in f32, i32, i64 or i1"
            )
        return f"arith.{spelling}"

    def binary(self, name: str, other: Operand) -> Tile:
        other = self.like(other)
        if self.known is not None and other.known is not None and self.element in ("i32", "i64"):
            if name in _FOLDED:  # So that equal numbers have one name.
                return self.like(_FOLDED[name](self.known, other.known))
        a, b = self._matched(other)
        if name == "add" and (a.addends or b.addends):
            return a._add_with_scalars(b)
        for scalar in {"and": (self, other), "or": (self, other), "divide": (self,)}.get(name, ()):
            if a.shape and not scalar.shape:  # The vector unit has no form that takes this scalar.
                size = math.prod(a.shape) * element_bytes(a.element)
                self.writer.constant_tiles[scalar.name, a.shape] = size
        text = f"{a._spelling(name)} {a.name}, {b.name} : {a.type}"
        result = a._derive(text, a.element, a.shape, b)
        # The vendor compiler drops these, so a sum goes on through them.
        if (name, other.known) in (("multiply", 1), ("subtract", 0)):
            result.addends = a.addends
        elif (name, self.known) == ("multiply", 1):
            result.addends = b.addends
        return result

    def _add_with_scalars(self, other: Tile) -> Tile:
        """Newer compilers crash on a sum of integer tiles that holds one scalar twice.

        They do not look into a part of the sum that has a second use, which a mark gives it.
        """
        if self.addends & other.addends:
            if self.is_splat and other.is_splat:
                return self * 2
            for part in (x for x in (self, other) if not x.is_splat):
                self.writer.statement(f"annotation.mark {part.name} {{whole_sum}} : {part.type}")
        text = f"{self._spelling('add')} {self.name}, {other.name} : {self.type}"
        total = self._derive(text, self.element, self.shape, other)
        total.addends = self.addends | other.addends
        return total

    def compare(self, direction: str, other: Operand) -> Tile:
        other = self.like(other)
        if other.shape and not self.shape:
            return other.compare(MIRRORED[direction], self)
        has_scalar_form = self.element in ("f16", "f32") or (
            self.element == "i32" and direction in ("EQ", "NE")
        )
        if self.shape and not other.shape and has_scalar_form:
            # In the upstream spelling, the scalar would first fill a tile of its own.
            out = empty(self.writer, self.shape, "i1")
            out.name = self.writer.define(
                f"hfusion.compare {{compare_fn = #hfusion.compare_fn<v{direction.lower()}>}}"
                f" ins({self.name}, {other.name} : {self.type}, {other.type})"
                f" outs({out.name} : {out.type}) -> {out.type}"
            )
            return out
        a, b = self._matched(other)
        predicate = PREDICATES[direction][not a.is_float]
        text = f"arith.cmp{'f' if a.is_float else 'i'} {predicate}, {a.name}, {b.name} : {a.type}"
        return a._derive(text, "i1", a.shape, b)

    def select(self, on_true: Operand, on_false: Operand) -> Tile:
        """Picks by this i1 mask. One of the choices must be a tile or scalar, to give the type."""
        typed = on_true if isinstance(on_true, Tile) else on_false
        assert isinstance(typed, Tile) and self.element == "i1"
        a, b = typed.like(on_true), typed.like(on_false)
        shape = self.shape or a.shape or b.shape
        if shape and a.element == "i1":
            return (self & a) | (~self & b)
        mask, a, b = self.splat(shape), a.splat(shape), b.splat(shape)
        if shape and a.element == "i64":
            # This select takes bytes. Straight after a comparison, it would be given packed bits.
            mask, a, b = ~mask, b, a
        types = f"{mask.type}, {a.type}" if shape else a.type
        text = f"arith.select {mask.name}, {a.name}, {b.name} : {types}"
        return mask._derive(text, a.element, shape, a, b)

    def __add__(self, other: Operand) -> Tile:
        return self if self._is_integer(other, 0) else self.binary("add", other)

    def __sub__(self, other: Operand) -> Tile:
        return self if self._is_integer(other, 0) else self.binary("subtract", other)

    def __rsub__(self, other: Operand) -> Tile:
        return self.like(other).binary("subtract", self)

    def __mul__(self, other: Operand) -> Tile:
        return self if self._is_integer(other, 1) else self.binary("multiply", other)

    def __truediv__(self, other: Operand) -> Tile:
        return self.binary("divide", other)

    def __rtruediv__(self, other: Operand) -> Tile:
        return self.like(other).binary("divide", self)

    def __floordiv__(self, other: Operand) -> Tile:
        """Division of integer scalars, rounding towards zero.

        It must not overflow or divide by 0, even where it is not needed: scalars leave their loops
        and conditions.
        """
        return self if self._is_integer(other, 1) else self._divide("quotient", other)

    def __mod__(self, other: Operand) -> Tile:
        """The remainder of `//`, which has the dividend's sign."""
        return self._divide("remainder", other)

    def _divide(self, name: str, other: Operand) -> Tile:
        if self.shape or self.like(other).shape:
            raise TypeError(f"{name} is not sound on tiles, as it goes through f32: use `lanewise`")
        return self.binary(name, other)

    def _is_integer(self, other: Operand, value: int) -> bool:
        return not self.is_float and not isinstance(other, Tile) and other == value

    def __neg__(self) -> Tile:
        return self * -1

    def __and__(self, other: Operand) -> Tile:
        return self.binary("and", other)

    def __or__(self, other: Operand) -> Tile:
        return self.binary("or", other)

    def __xor__(self, other: Operand) -> Tile:
        other = self.like(other)
        if self.element == "i32" and (self.shape or other.shape):
            return (self | other) - (self & other)  # One call fewer than the vendor's expansion.
        return self.binary("xor", other)

    def __invert__(self) -> Tile:
        return self.binary("xor", -1)

    def __lshift__(self, other: Operand) -> Tile:
        """Only a scalar count gives vector code.

        The count must be from 0 to the width less 1, in unused lanes and unchosen branches too.
        """
        return self.binary("shift_left", other)

    def __rshift__(self, other: Operand) -> Tile:
        """Arithmetic, with the same terms as `<<`."""
        return self.binary("shift_right", other)

    def shift_right_logical(self, count: int) -> Tile:
        """Goes through the signed order, as a mask would take up a tile for each count."""
        top = 1 << self.bits - 1
        return ((self + top) >> count) + (top >> count) if count else self

    __radd__, __rmul__, __rand__, __ror__, __rxor__ = __add__, __mul__, __and__, __or__, __xor__

    def __lt__(self, other: Operand) -> Tile:
        return self.compare("LT", other)

    def __le__(self, other: Operand) -> Tile:
        return self.compare("LE", other)

    def __gt__(self, other: Operand) -> Tile:
        return self.compare("GT", other)

    def __ge__(self, other: Operand) -> Tile:
        return self.compare("GE", other)

    def eq(self, other: Operand) -> Tile:
        return self.compare("EQ", other)

    def ne(self, other: Operand) -> Tile:
        return self.compare("NE", other)

    def maximum(self, other: Operand) -> Tile:
        return self._extreme("maximum", "and", self.like(other))

    def minimum(self, other: Operand) -> Tile:
        return self._extreme("minimum", "or", self.like(other))

    def _extreme(self, name: str, join_signs: str, other: Tile) -> Tile:
        """Of two scalar zeros, hivmc gives the second. But -0 is below +0, so their bits decide."""
        result = self.binary(name, other)
        if result.shape or not self.is_float or self.known or other.known:
            return result
        tied = self.bitcast("i32").binary(join_signs, other.bitcast("i32")).bitcast("f32")
        return self.eq(other).select(tied, result)

    def __abs__(self) -> Tile:
        return self._math("absf") if self.is_float else self.maximum(-self)

    def sqrt(self) -> Tile:
        return self._math("sqrt")

    def exp(self) -> Tile:
        return self._vector(lambda x: x._math("exp"))

    def log(self) -> Tile:
        return self._vector(lambda x: x._math("log"))

    def floor(self) -> Tile:
        return self._vector(lambda x: x._math("floor"))

    def ceil(self) -> Tile:
        return self._vector(lambda x: x._math("ceil"))

    def rint(self) -> Tile:
        """Rounds half to even."""
        return self._vector(lambda x: x._rounded_to(x.element))

    def _rounded_to(self, element: Element) -> Tile:
        mode = "hfusion.cast {mode = #hfusion.round_mode<rint>}"
        return self._into(mode, self.shape, f"-> {shaped('tensor', self.shape, element)}", element)

    def _math(self, name: str) -> Tile:
        if self.element != "f32":
            raise TypeError(f"{name} is only sound on f32, not {self.element}")
        return self._derive(f"math.{name} {self.name} : {self.type}", "f32", self.shape)

    def _vector(self, operation: Callable[[Tile], Tile]) -> Tile:
        return Tile.on_vector_unit(operation, self)

    @staticmethod
    def on_vector_unit(operation: Callable[..., Tile], *operands: Tile) -> Tile:
        """Applies an operation that the scalar unit lacks."""
        if any(x.shape for x in operands):
            return operation(*operands)
        return operation(*(x.splat((BLOCK_BYTES,)) for x in operands))[0]

    def to(self, element: Element) -> Tile:
        """Converts as C does, so a scalar float must fit an integer. Floats round to even."""
        source, target = self.element, element
        if source == target:
            return self
        if self.known is not None and not self.is_float and target != "i1":
            return constant(self.writer, self.known, target)
        if target == "i1" and source == "i8" and self.shape:
            return self._cast("sitofp", "f16").ne(0)  # The one conversion that i8 has in hardware.
        if target == "i1":
            return (self if source in ("f32", "i32", "i64", "index") else self._widened()).ne(0)
        if "index" in (source, target):
            if "i1" in (source, target) or self.is_float or target in FLOATS:
                return self.to("i64").to(target)
            return self._cast("index_cast", target)
        if self.is_float != (target in FLOATS) or (self.is_float and "f32" not in (source, target)):
            return self._change_kind(target)
        if self.is_float and target == "f32":
            return self._hidden()._vector(lambda x: x._cast("extf", target))
        if self.is_float:
            self.writer.truncated.add(target)
            return self._vector(lambda x: x._cast("truncf", target))
        if source == "i1":
            return self._cast("extui", target)
        if target == "i8" and self.shape:
            return self._low_byte()
        if BITS[source] < BITS[target]:
            return self._sign_extended(target)
        if self.shape:
            self.writer.truncated.add(target)
        # The cube would take over a product's truncation, and requantise instead.
        wide = (
            self.recomputed() if self.shape and source == "i32" and self.writer.uses_cube else self
        )
        return wide._cast("trunci", target)

    def recomputed(self, one: Tile | None = None) -> Tile:
        """The same values, times a 1 that the vendor compiler cannot fold away."""
        one = opaque_one(self.writer) if one is None else one
        wide = self if self.bits >= 32 else self._widened()
        same = (wide * one.to(wide.element)).to(self.element)
        same.is_computed = True
        return same

    def _sign_extended(self, element: Element) -> Tile:
        """The vendor compiler drops an extension together with a truncation before it."""
        wide = self._cast("extsi", element)
        if not self.shape or self.element not in self.writer.truncated:
            return wide
        spare = BITS[element] - self.bits
        return (wide << spare) >> spare

    def _hidden(self) -> Tile:
        """The same value. The vendor compiler would drop a scalar's rounding if it saw through."""
        if self.shape or self.element not in self.writer.truncated:
            return self
        return opaque_one(self.writer).eq(1).select(self, self.like(0))

    def unsigned_byte_to(self, element: Element) -> Tile:
        """Reads a tile of i8 as unsigned, which only its conversion to f16 does soundly."""
        return self._cast("uitofp", "f16").to(element)

    def _low_byte(self) -> Tile:
        """Goes through f16: the vendor's truncation pads its operand, at times to megabytes."""
        return ((self.to("i32") << 24) >> 24).to("f32").to("f16")._rounded_to("i8")

    def _widened(self) -> Tile:
        return self.to("f32" if self.is_float else "i32")

    def _change_kind(self, target: Element) -> Tile:
        if self.element == "i1":
            return self.select(constant(self.writer, 1, "f32"), 0).to(target)
        if self.element == "f32":
            return self._cast("fptosi", "i64" if target == "i64" else "i32").to(target)
        if self.is_float:
            return self.to("f32").to(target)
        return self._cast("sitofp", "f32").to(target)

    def bitcast(self, element: Element) -> Tile:
        if BITS[element] != BITS[self.element]:
            raise TypeError(f"cannot bitcast {self.element} to {element}")
        return self if element == self.element else self._cast("bitcast", element)

    def _cast(self, name: str, element: Element) -> Tile:
        result = shaped("tensor", self.shape, element) if self.shape else element
        return self._derive(
            f"arith.{name} {self.name} : {self.type} to {result}", element, self.shape
        )

    def broadcast(self, shape: tuple[int, ...], axes: Sequence[int]) -> Tile:
        """Repeats this tile over `shape`, in which its own axes are `axes`, in ascending order."""
        if not self.shape or self.shape == shape:
            return self.splat(shape)
        added = [axis for axis in range(len(shape)) if axis not in axes]
        return self._into("linalg.broadcast", shape, f"dimensions = {added}")

    def transpose(self, permutation: Sequence[int]) -> Tile:
        if list(permutation) == sorted(permutation):
            return self
        shape = tuple(self.shape[axis] for axis in permutation)
        out = self._into("linalg.transpose", shape, f"permutation = {list(permutation)}")
        out.load = self.load and self.load._replace(extent=self.load.extent[::-1])
        return out

    def reshape(self, shape: tuple[int, ...]) -> Tile:
        """Regroups the lanes. Both last axes must be aligned, so that nothing moves."""
        if shape == self.shape:
            return self
        for length in self.shape[-1], shape[-1]:
            if length != aligned(length, self.element):
                raise ValueError(f"cannot reshape {self.type} to {shape}: a last axis is unaligned")
        flat = shaped("tensor", [math.prod(shape)], self.element)
        text = f"tensor.collapse_shape {self.name} [{list(range(len(self.shape)))}] : {self.type}"
        tile = self
        if len(self.shape) > 1:
            tile = self._derive(f"{text} into {flat}", self.element, (math.prod(shape),))
        if len(shape) > 1:
            text = f"tensor.expand_shape {tile.name} [{list(range(len(shape)))}] output_shape"
            result = shaped("tensor", shape, self.element)
            tile = tile._derive(f"{text} {list(shape)} : {flat} into {result}", self.element, shape)
        return tile

    def reduce(self, name: Reduction, axis: int) -> Tile:
        """Reduces every lane along `axis`: mask the padding first. A 1-D tile gives a scalar."""
        shape = self.shape[:axis] + self.shape[axis + 1 :]
        result = shaped("tensor", shape, self.element)
        start = self.like(
            dtypes.identity(name, dtypes.F32 if self.is_float else np.dtype(f"int{self.bits}"))
        )
        out = self.writer.define(f"tensor.empty() : {result}")
        out = self.writer.define(
            f"linalg.fill ins({start.name} : {start.type}) outs({out} : {result}) -> {result}"
        )
        reduced = self.writer.define(
            f"linalg.reduce ins({self.name} : {self.type}) outs({out} : {result})"
            f" dimensions = [{axis}] (%lane: {self.element}, %total: {self.element}) {{"
            f" %next = {self._spelling(name)} %lane, %total : {self.element}"
            f" linalg.yield %next : {self.element} }}"
        )
        if not shape:
            reduced = self.writer.define(f"tensor.extract {reduced}[] : {result}")
        return Tile(self.writer, reduced, self.element, shape, self.writer.depth)

    def shuffle(self, lanes: Tile) -> Tile:
        """Lane i of the result is lane `lanes[i]` of this 1-D tile. All must be in range."""
        name = f"@triton_gather_{len(self.writer.declarations)}"  # A name serves only one call.
        result = shaped("tensor", lanes.shape, self.element)
        signature = f"({self.type}, {lanes.type}, i32) -> {result}"
        self.writer.declarations.append(f"func.func private {name}{signature}")
        text = f"func.call {name}({self.name}, {lanes.name}, {lanes.like(0).name}) : {signature}"
        return self._derive(text, self.element, lanes.shape)

    def _position(self, index: Integer | tuple[Integer, ...]) -> tuple[Integer, ...]:
        return index if isinstance(index, tuple) else (index,)

    def _lane(self, position: Sequence[Integer]) -> str:
        return listed(
            [constant(self.writer, i, "index") if isinstance(i, int) else i for i in position]
        )

    def _slab(self, position: Sequence[Integer]) -> str:
        rest = self.shape[len(position) :]
        offsets, sizes = [*position, *[0] * len(rest)], [*[1] * len(position), *rest]
        return f"{listed(offsets)} {sizes} {[1] * len(sizes)}"

    def __getitem__(self, index: Integer | tuple[Integer, ...]) -> Tile:
        """Indexes leading axes, which gives a row or, with all of them, a scalar."""
        position = self._position(index)
        shape = self.shape[len(position) :]
        if self.element == "i1":
            return self.to("f32")[index].ne(0)  # Masks are packed, so lanes have no address.
        if shape:  # The vendor compiler cannot compute on a slice that drops an axis by itself.
            kept = (1,) * len(position) + shape
            where = (
                f"{self._slab(position)} : {self.type} to {shaped('tensor', kept, self.element)}"
            )
            text = f"tensor.extract_slice {self.name}{where}"
            return self._derive(text, self.element, kept).reshape(shape)
        text = f"tensor.extract {self.name}{self._lane(position)} : {self.type}"
        return Tile(self.writer, self.writer.define(text), self.element, (), self.writer.depth)

    def combined(self, row: Integer, name: str, other: Tile) -> Tile:
        """This 2-D tile with `other` combined into a row. Unlike `updated`, that copies nothing."""
        self._spelling(name)
        other, slab = other.reshape((1, *other.shape)), self._slab((row,))
        old = self.writer.define(
            f"tensor.extract_slice {self.name}{slab} : {self.type} to {other.type}"
        )
        new = self.writer.define(
            f"hivm.hir.{IN_PLACE[name]} ins({old}, {other.name} : {other.type}, {other.type})"
            f" outs({old} : {other.type}) -> {other.type}"
        )
        text = f"tensor.insert_slice {new} into {self.name}{slab} : {other.type} into {self.type}"
        return Tile(
            self.writer, self.writer.define(text), self.element, self.shape, self.writer.depth
        )

    def updated(self, index: Integer | tuple[Integer, ...], value: Tile) -> Tile:
        """This tile with `self[index]` replaced."""
        position = self._position(index)
        if self.element == "i1":
            raise TypeError("the lanes of a mask cannot be replaced")
        if value.shape:
            value = value.reshape((1,) * len(position) + value.shape)
            where = f"{self.name}{self._slab(position)} : {value.type} into {self.type}"
            text = f"tensor.insert_slice {value.name} into {where}"
        else:
            text = (
                f"tensor.insert {value.name} into {self.name}{self._lane(position)} : {self.type}"
            )
        return Tile(
            self.writer, self.writer.define(text), self.element, self.shape, self.writer.depth
        )
