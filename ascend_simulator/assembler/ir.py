"""Reads MLIR's generic form, as its printer lays it out: one operation a line."""

import functools
import re
from dataclasses import dataclass, field


class AssemblyError(Exception):
    """The IR is malformed, or uses something that the simulator cannot run."""


_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "f16": 16, "bf16": 16, "f32": 32}


@dataclass(frozen=True)
class Type:
    """A scalar, or a memref when it has a `space`. None stands for a `?`."""

    element: str
    space: str | None = None
    offset: int | None = 0
    sizes: tuple[int | None, ...] = ()
    strides: tuple[int | None, ...] = ()

    @property
    def bits(self) -> int:
        return _BITS[self.element]


@dataclass
class Region:
    arguments: list[str] = field(default_factory=list)
    argument_types: list[Type] = field(default_factory=list)
    operations: list["Operation"] = field(default_factory=list)


@dataclass
class Operation:
    name: str
    results: list[str]
    operands: list[str]
    attributes: str = ""
    signature: str = ""  # Parsed on demand, which most operations never make.
    regions: list[Region] = field(default_factory=list)

    @property
    def operand_types(self) -> tuple[Type, ...]:
        return _parse_types(self.signature.partition(" -> ")[0])

    @property
    def result_types(self) -> tuple[Type, ...]:
        return _parse_types(self.signature.partition(" -> ")[2])

    def attribute(self, name: str, pattern: str) -> str:
        """The text that the one group in `pattern` matches in the attribute's value."""
        found = re.search(f"{name} = {pattern}", self.attributes)
        if found is None:
            raise AssemblyError(f"{self.name} has no readable attribute '{name}'")
        return found[1]

    def integers(self, name: str) -> list[int]:
        return [int(n) for n in self.attribute(name, r"array<i\d+:?([^>]*)>").split(",") if n]


@dataclass
class Module:
    entries: list[Operation]  # A mixed kernel has one for each kind of core.
    affine_maps: dict[str, str]


_OPERATION = re.compile(r'(?:(%[\w$.-]+)(?::(\d+))? = )?"([\w.]+)"\(([^)]*)\)(.*)')
_MEMREF = re.compile(
    r"memref<((?:[\d?]+x)*)(\w+)(?:, strided<\[(.*)\](?:, offset: (.+?))?>)?"
    r"(?:, #hivm.address_space<(\w+)>)?>"
)
_TYPE = re.compile(r"memref<(?:[^<>]|<[^<>]*>)*>|[\w!.]+")


def parse(text: str) -> Module:
    top = Region()
    affine_maps = {}
    open_operations: list[Operation] = []
    for line in filter(None, map(str.strip, text.splitlines())):
        region = open_operations[-1].regions[-1] if open_operations else top
        if found := _OPERATION.match(line):
            result, count, name, operands, rest = found.groups()
            results = [f"{result}#{i}" for i in range(int(count))] if count else [result]
            operation = Operation(
                name, results if result else [], operands.replace(",", "").split()
            )
            region.operations.append(operation)
            if rest.endswith("({"):
                operation.attributes = rest
                operation.regions.append(Region())
                open_operations.append(operation)
            else:
                _finish(operation, rest)
        elif line.startswith("^bb0"):
            region.arguments = re.findall(r"%[\w$.-]+", line)
            region.argument_types = list(_parse_types(re.sub(r"^\^bb0|%[\w$.-]+", "", line)))
        elif line == "}, {" and open_operations:
            open_operations[-1].regions.append(Region())
        elif line.startswith("})") and open_operations:
            _finish(open_operations.pop(), line)
        elif line.startswith("#"):
            alias, _, definition = line.partition(" = ")
            affine_maps[alias] = definition
        else:
            raise AssemblyError(f"not structured MLIR in generic form: {line[:200]}")
    if open_operations:
        raise AssemblyError(f"the IR ends inside {open_operations[-1].name}")
    return Module(_find_entries(top), affine_maps)


def _finish(operation: Operation, rest: str) -> None:
    attributes, _, signature = rest.rpartition(" : (")
    operation.attributes += attributes
    operation.signature = signature


def _find_entries(top: Region) -> list[Operation]:
    functions = [f for m in top.operations for body in m.regions for f in body.operations]
    entries = [f for f in functions if "hacc.entry" in f.attributes]
    is_mixed = any("hivm.part_of_mix" in f.attributes for f in entries)
    if not entries or len(entries) > 1 + is_mixed:
        raise AssemblyError(f"expected one entry kernel, found {len(entries)}")
    return entries


@functools.lru_cache(maxsize=4096)
def _parse_types(text: str) -> tuple[Type, ...]:
    return tuple(map(_parse_type, _TYPE.findall(text)))


def _parse_type(text: str) -> Type:
    found = _MEMREF.fullmatch(text)
    if found is None:
        return Type(_parse_element(text))
    shape, element, layout, offset, space = found.groups()
    if space not in ("ub", "gm", "cbuf", "cc", None):
        raise AssemblyError(f"the simulator has no '{space}' memory")
    sizes = tuple(map(_parse_extent, shape.split("x")[:-1]))
    if layout is None:
        strides = _row_major(sizes)
    else:
        strides = tuple(map(_parse_extent, layout.replace(",", "").split()))
    space = space or "stack"
    return Type(_parse_element(element), space, _parse_extent(offset or "0"), sizes, strides)


def _parse_element(text: str) -> str:
    element = "i64" if text == "index" else text.removeprefix("u")
    if element not in _BITS:
        raise AssemblyError(f"the chip has no type {text}")
    return element


def _parse_extent(text: str) -> int | None:
    return None if text == "?" else int(text)


def _row_major(sizes: tuple[int | None, ...]) -> tuple[int | None, ...]:
    strides: list[int | None] = []
    stride: int | None = 1
    for size in reversed(sizes):
        strides.insert(0, stride)
        stride = None if stride is None or size is None else stride * size
    return tuple(strides)
