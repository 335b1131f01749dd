"""The compiler's graph, and the one way to build or change it: tracing.

`emit` adds an operation to the graph being traced, after offering it to that trace's rules. A pass
is a table of rules and a call to `rewrite`. What a rule emits is offered to the rules in turn.
"""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Union

import numpy as np

from stablehlo_lowering.ir.definitions import DEFINITIONS, Overwrites, Role
from stablehlo_lowering.ir.dtypes import BOOL, DType
from stablehlo_lowering.ir.errors import UnsupportedError
from stablehlo_lowering.ir.location import Location
from stablehlo_lowering.program import ArrayType

Operand = Union["Value", bool, int, float, complex]


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: DType

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def in_program(self) -> ArrayType:
        return ArrayType("token", ()) if self == TOKEN else ArrayType(self.dtype.name, self.shape)

    def __str__(self) -> str:
        return f"{self.dtype.name}[{','.join(map(str, self.shape))}]"


# A token orders effects and carries no data, so it is an empty array.
TOKEN = Type((0,), np.dtype("V1"))


def _operator(name: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        operands = _matched(self, other)
        return emit(name, operands[::-1] if reflected else operands, operands[0].type)

    return apply


def _comparison(direction: str) -> Callable[[Value, Operand], Value]:
    def apply(self: Value, other: Operand) -> Value:
        a, b = _matched(self, other)
        return emit("compare", (a, b), Type(a.shape, BOOL), direction=direction, total_order=False)

    return apply


class Value:
    """An array: a result of `op`, or a parameter. `==` is identity; use `eq` and `ne`.

    Operators take an array of the same type, a rank-0 array or a Python number.
    """

    __slots__ = ("dtype", "op", "shape", "size", "type")
    __array_ufunc__ = None  # Makes NumPy scalars defer to the reflected operators.

    def __init__(self, type_: Type, op: Op | None = None) -> None:
        self.type = type_
        self.shape, self.dtype = type_
        self.size = math.prod(self.shape)
        self.op = op

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def made_by(self, *names: str) -> Op | None:
        """The operation that gives this value, if it has one of the names."""
        return self.op if self.op is not None and self.op.name in names else None

    @property
    def role(self) -> Role | None:
        return self.op.role if self.op else None

    def __repr__(self) -> str:
        return f"<{self.op.name if self.op else 'parameter'}: {self.type}>"

    def __neg__(self) -> Value:
        return emit("negate", (self,), self.type)

    def __invert__(self) -> Value:
        return emit("not", (self,), self.type)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __floordiv__, __mod__ = _operator("divide"), _operator("remainder")  # Towards zero, as in C.
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lshift__, __rshift__ = _operator("shift_left"), _operator("shift_right_logical")
    maximum, minimum = _operator("maximum"), _operator("minimum")
    __lt__, __le__, __gt__, __ge__ = map(_comparison, ("LT", "LE", "GT", "GE"))
    eq, ne = _comparison("EQ"), _comparison("NE")


def base(value: Value) -> Value:
    """The value under any reshapes. Both are the same flat array."""
    while value.op is not None and value.op.name == "reshape":
        value = value.op.operands[0]
    return value


def under_views(value: Value) -> Value:
    """The value under any views and reshapes, from which all its elements come."""
    while value.op is not None and value.op.name in ("view", "reshape"):
        value = value.op.operands[0]
    return value


class Op:
    """An operation. Attributes are hashable; regions are closed graphs that capture nothing.

    Its `role` is None unless it is one of the core operations of `definitions.py`. `ties` has, for
    each result that is computed in place, the position of the operand that it starts as.
    """

    __slots__ = (
        "attrs",
        "effect",
        "location",
        "name",
        "operands",
        "regions",
        "results",
        "role",
        "ties",
    )

    def __init__(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[Type],
        attrs: dict[str, Any],
        regions: Sequence[Graph],
        effect: bool,
        location: Location,
    ) -> None:
        self.name = name
        definition = DEFINITIONS.get(name)
        self.role = definition.role if definition else None
        is_tied = definition and definition.overwrites is not Overwrites.NOTHING
        self.ties = definition.ties(attrs, len(types)) if definition and is_tied else {}
        self.operands = tuple(operands)
        self.results = tuple(map(Value, types, itertools.repeat(self)))
        self.attrs = attrs
        self.regions = tuple(regions)
        self.effect: bool = effect or (
            bool(regions) and any(x.effect for y in regions for x in y.ops)
        )
        self.location = location

    def __getitem__(self, attribute: str) -> Any:
        return self.attrs[attribute]

    @property
    def result(self) -> Value:
        (value,) = self.results
        return value

    @property
    def types(self) -> list[Type]:
        return [value.type for value in self.results]

    @property
    def is_free(self) -> bool:
        """Whether it only names data, and neither computes nor moves any."""
        return self.role is not None and DEFINITIONS[self.name].is_free

    @property
    def in_place_operands(self) -> list[Value]:
        """The operands, with each one that is worked on in place standing as its result."""
        tied = {operand: self.results[result] for result, operand in self.ties.items()}
        return [tied.get(position, x) for position, x in enumerate(self.operands)]

    def relocated(self, locations: Mapping[Location, Location]) -> Op:
        """The same operation on the same values, at the source location that replaces its own."""
        twin = copy.copy(self)
        twin.location = locations.get(self.location, self.location)
        return twin

    def signature(self) -> str:
        operands, results = (
            ", ".join(str(x.type) for x in xs) for xs in (self.operands, self.results)
        )
        return f"{self.name}({operands}) -> {results}"

    def unsupported(self, reason: str) -> UnsupportedError:
        """An error that names this operation, its types and the user's source line."""
        problem = f"jax-npu cannot compile {self.signature()}: {reason}"
        return UnsupportedError(f"{problem}\n  from {self.location.describe()}")


@dataclass(frozen=True, eq=False)
class Graph:
    """Operations in an order in which they can run, which is also the order of their effects."""

    parameters: tuple[Value, ...]
    ops: tuple[Op, ...]
    results: tuple[Value, ...]

    @property
    def has_control_flow(self) -> bool:
        return any(op.role is Role.CONTROL for op in self.ops)

    def walk(self) -> Iterator[Op]:
        """Every operation, those in regions too."""
        pending = list(self.ops[::-1])
        while pending:
            yield (op := pending.pop())
            pending += (x for region in op.regions[::-1] for x in region.ops[::-1])

    def use_counts(self) -> Counter[Value]:
        """How often each array is an operand or a result. Its reshapes are the same array."""
        operands = (op.operands for op in self.ops if op.name != "reshape")
        return Counter(map(base, itertools.chain(self.results, *operands)))

    def __call__(self, *arguments: Value) -> list[Value]:
        """Emits this graph's operations, on `arguments`, into the graph being traced."""
        trace = _TRACE.get()
        caller = trace.location
        values = dict(zip(self.parameters, arguments, strict=True))
        uses = self.use_counts()
        for op in self.ops:
            trace.location = op.location.called_from(caller)
            regions = op.regions and [rewrite(region, trace.rules) for region in op.regions]
            operands = tuple(map(values.__getitem__, op.operands))
            results = trace.add(op.name, operands, op.types, op.attrs, regions, op.effect)
            for old, new in zip(op.results, results):  # noqa: B905  Checking would be slow.
                values[old] = new
                if count := uses.get(old):
                    trace.count_uses(base(new), count)
        trace.location = caller
        return [values[x] for x in self.results]

    def __str__(self) -> str:
        return "\n".join(_lines(self, {}))


Rule = Callable[[Op], Value | Sequence[Value] | None]


class Rules(dict[str | Role, Rule]):
    """Rules by an operation's name or role; "*" serves the rest.

    A rule returns None to keep its operation.
    """

    def rule(self, *keys: str | Role) -> Callable[[Rule], Rule]:
        def register(function: Rule) -> Rule:
            if taken := self.keys() & keys:
                raise ValueError(f"{taken} already has a rule")
            self.update(dict.fromkeys(keys, function))
            return function

        return register

    def joined(self, *others: Mapping[str | Role, Rule]) -> Rules:
        """One table of all their rules. No two may be for the same key."""
        whole = Rules(self)
        for key, rule in (item for table in others for item in table.items()):
            whole.rule(key)(rule)
        return whole

    def find(self, op: Op) -> Rule | None:
        return self._for(op.name, op.role)

    def _for(self, key: str | Role, role: Role | None) -> Rule | None:
        return self.get(key) or (role and self.get(role)) or self.get("*")

    def then(self, others: Rules) -> Rules:
        """These rules, and the others for what these keep."""
        whole = Rules()
        for key in (*self, *others):
            role = DEFINITIONS[key].role if isinstance(key, str) and key in DEFINITIONS else None
            rules = self._for(key, role), others._for(key, role)
            whole[key] = functools.reduce(_either, filter(None, rules))
        return whole


def _either(first: Rule, second: Rule) -> Rule:
    return lambda op: second(op) if (replacement := first(op)) is None else replacement


@dataclass
class _Trace:
    """A graph that is being traced. `shared` has what each operation gave, for its later twins."""

    rules: Rules
    location: Location
    ops: list[Op] = field(default_factory=list)
    shared: dict[object, Sequence[Value]] = field(default_factory=dict)
    uses: dict[Value, int] = field(default_factory=dict)

    def add(
        self,
        name: str,
        operands: Sequence[Value],
        types: Sequence[Type],
        attrs: dict[str, Any],
        regions: Sequence[Graph],
        effect: bool,
    ) -> Sequence[Value]:
        key = (name, *operands, *types, *regions, *attrs.items())
        if (values := self.shared.get(key)) is not None:
            return values
        op = Op(name, operands, types, attrs, regions, effect, self.location)
        if types and 0 in types[0].shape and not (op.effect or any(x.size for x in op.results)):
            self.ops.append(op := Op("empty", (), types, {}, (), False, self.location))
            return op.results
        if self.rules and (rule := self.rules.find(op)) and (replacement := rule(op)) is not None:
            values = (replacement,) if isinstance(replacement, Value) else replacement
            assert [x.type for x in values] == op.types, f"the rule for {name} gave {values}"
            self.location = op.location  # The rule may have credited its work to another.
        else:
            values = op.results
            self.ops.append(op)
        if not op.effect:
            self.shared[key] = values = tuple(values)
        return values

    def count_uses(self, array: Value, count: int) -> None:
        self.uses[array] = self.uses.get(array, 0) + count
        if count > 1 and (view := array.made_by("view")) is not None:
            viewed = base(view.operands[0])  # Its users look through it.
            self.uses[viewed] = self.uses.get(viewed, 0) + count


_TRACE: ContextVar[_Trace] = ContextVar("trace")


def emit_many(
    name: str,
    operands: Sequence[Value],
    types: Sequence[Type],
    /,
    *,
    regions: Sequence[Graph] = (),
    effect: bool = False,
    **attrs: Any,
) -> Sequence[Value]:
    """Adds an operation, or finds its twin. One with an `effect` is never merged or dropped."""
    return _TRACE.get().add(name, operands, types, attrs, regions, effect)


def emit(name: str, operands: Sequence[Value], type_: Type, /, **attrs: Any) -> Value:
    """`emit_many` for one result."""
    return emit_many(name, operands, (type_,), **attrs)[0]


def replay(
    op: Op,
    operands: Sequence[Value],
    types: Sequence[Type] | None = None,
    regions: Sequence[Graph] | None = None,
    **changes: Any,
) -> Sequence[Value]:
    """Emits `op` again on other operands, with whatever else is given replaced."""
    return _TRACE.get().add(
        op.name,
        operands,
        op.types if types is None else types,
        op.attrs | changes if changes else op.attrs,
        op.regions if regions is None else regions,
        op.effect,
    )


def is_used_once(value: Value) -> bool:
    """Whether, in the graph being rewritten, the operation at hand is the value's only user.

    Values that this pass has made count as used once, so ask only whether a rewrite pays, never
    whether it is right.
    """
    return _TRACE.get().uses.get(base(value), 0) <= 1


def locate(location: Location) -> None:
    """Sets the source location of the operations emitted next."""
    _TRACE.get().location = location


def constant(array: np.ndarray) -> Value:
    return emit("constant", (), Type(array.shape, array.dtype), data=array.tobytes())


def full(shape: Sequence[int], fill: Operand, dtype: DType) -> Value:
    """An array filled with a number or a rank-0 array."""
    scalar = fill if isinstance(fill, Value) else constant(np.array(fill).astype(dtype))
    if scalar.shape == tuple(shape):
        return scalar
    steps = (None,) * len(shape)
    return emit("view", (scalar,), Type(tuple(shape), scalar.dtype), starts=(), steps=steps)


def _matched(a: Value, b: Operand) -> tuple[Value, Value]:
    if isinstance(b, Value) and b.dtype != a.dtype:
        raise TypeError(f"cannot combine {a.type} with {b.type}")
    shape = a.shape or (b.shape if isinstance(b, Value) else ())
    if isinstance(b, Value) and b.shape not in (shape, ()):
        raise TypeError(f"cannot combine {a.type} with {b.type}")
    return full(shape, a, a.dtype), full(shape, b, a.dtype)


def _awaits_legalizing(view: Value) -> bool:
    """Whether it is a view of a StableHLO operation, such as a product, that may yet absorb it."""
    op = under_views(view).op
    return op is not None and op.name.startswith("stablehlo.")


def trace_open(
    function: Callable[..., Iterable[Value]], types: Iterable[Type], rules: Rules | None = None
) -> tuple[Graph, list[Value]]:
    """Traces a function. Values that it captures are returned, and become its last parameters."""
    outer = _TRACE.get(None) or _Trace(Rules(), Location())
    trace = _Trace(outer.rules if rules is None else rules, outer.location)
    parameters = [Value(type_) for type_ in types]
    token = _TRACE.set(trace)
    try:
        results = tuple(function(*parameters))
    finally:
        _TRACE.reset(token)

    live = dict.fromkeys(results)
    ops = []
    for op in reversed(trace.ops):
        if op.effect or not live.keys().isdisjoint(op.results):
            ops.append(op)
            for operand in op.operands:
                live[operand] = None
    inside = {*parameters, *(x for op in ops for x in op.results)}
    captured: list[Value] = []
    borrowed: list[Op] = []

    def reach(value: Value) -> None:
        if value in inside:
            return
        inside.add(value)
        # What costs nothing is repeated inside, where it stays visible to rules and to fusion.
        if value.op is not None and value.op.is_free and not _awaits_legalizing(value):
            for operand in value.op.operands:
                reach(operand)
            borrowed.append(value.op)
        else:
            captured.append(value)

    for value in itertools.filterfalse(inside.__contains__, live):
        reach(value)
    graph = Graph((*parameters, *captured), (*borrowed, *reversed(ops)), results)
    if captured or borrowed:  # These still belong to the outer graph, so take fresh ones.
        graph = transform(graph, replay)  # Unlike `rewrite`, it does not copy nested regions.
    return graph, captured


def trace(
    function: Callable[..., Iterable[Value]], types: Iterable[Type], rules: Rules | None = None
) -> Graph:
    """Traces a function that captures nothing, under the current rules unless given others."""
    graph, captured = trace_open(function, types, rules)
    assert not captured, f"the traced function captures {captured}"
    return graph


def rewrite(graph: Graph, rules: Rules) -> Graph:
    """Applies the rules, in regions too, and drops repeated and dead operations."""
    return trace(graph, [x.type for x in graph.parameters], rules)


def transform(graph: Graph, change: Callable[[Op, list[Value]], Sequence[Value]]) -> Graph:
    """Has `change` emit each operation anew, for a pass that looks at the whole old graph."""

    def run(*arguments: Value) -> list[Value]:
        values = dict(zip(graph.parameters, arguments, strict=True))
        for op in graph.ops:
            locate(op.location)
            results = change(op, [values[x] for x in op.operands])
            values.update(zip(op.results, results, strict=True))
        return [values[x] for x in graph.results]

    return trace(run, [x.type for x in graph.parameters], Rules())


def _lines(graph: Graph, names: dict[Value, str]) -> Iterator[str]:
    def declare(values: Sequence[Value]) -> str:
        return ", ".join(f"{names.setdefault(x, f'%{len(names)}')}: {x.type}" for x in values)

    yield f"({declare(graph.parameters)}) {{"
    for op in graph.ops:
        arguments = [names[x] for x in op.operands]
        arguments += [f"{key}={value!r:.80}" for key, value in op.attrs.items()]
        yield f"  {declare(op.results)} = {op.name}({', '.join(arguments)})"
        for region in op.regions:
            yield from (f"    {line}" for line in _lines(region, names))
    yield f"  return {', '.join(names[x] for x in graph.results)}"
    yield "}"
