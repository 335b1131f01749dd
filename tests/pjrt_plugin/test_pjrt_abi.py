"""Our declaration of the PJRT C API has the layout that pypjrt read from the real header."""

import ctypes
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest
from pypjrt._abi import pjrt_0_114 as oracle

ROOT = Path(__file__).parents[2]
DECLARATION = "".join(
    re.sub(r"#(include \"|ifndef|define|endif).*", "", path.read_text())
    for path in sorted((ROOT / "pjrt_plugin/pjrt/abi").glob("*.h"))
)
OUR_OWN = {"PJRT_Struct", "PJRT_Entry", "PJRT_Api"}


def oracle_fields(struct):
    """Each field's offset and size, with those of anonymous unions."""
    for name, kind in struct._fields_:
        field = getattr(struct, name)
        if name.startswith("_anon"):
            for inner, offset, size in oracle_fields(kind):
                yield inner, field.offset + offset, size
        else:
            yield name, field.offset, field.size


def our_fields(body):
    for statement in re.sub(r"union \{|\};", "", body).split(";")[:-1]:
        yield re.search(r"\(\*(\w+)\)|(\w+)$", statement.strip()).group(0).strip("(*)")


def assertions(declaration):
    yield f"kPjrtMinorVersion == {oracle.PJRT_API_MINOR}"
    yield f"offsetof(PJRT_Api, slots) == {oracle.VTABLE_OFFSET}"
    yield f"sizeof(PJRT_Api) == {ctypes.sizeof(oracle.PJRT_Api)}"
    yield f"kPjrtLayoutsExtension == {oracle.PJRT_Extension_Type_Layouts}"
    memories = oracle.PJRT_Extension_Type_MemoryDescriptions
    yield f"kPjrtMemoryDescriptionsExtension == {memories}"
    yield f"kPjrtProfilerExtension == {oracle.PJRT_Extension_Type_Profiler}"
    yield f"kPjrtShardingsExtension == {oracle.PJRT_Extension_Type_Shardings}"
    yield f"kPjrtTiledLayout == {oracle.PJRT_Buffer_MemoryLayout_Type_Tiled}"
    for name in re.findall(r"(PJRT_NamedValue_k\w+) =", declaration):
        yield f"{name} == {getattr(oracle, name)}"
    for name, base, body in re.findall(r"(?ms)^struct (\w+)([^;{]*)\{(\}|.*?^\});", declaration):
        if name in OUR_OWN:
            continue
        if "PJRT_Entry" in base:
            yield f"{name}::kSlot == {oracle.SLOT[name.removesuffix('_Args')]}"
        expected = {field: place for field, *place in oracle_fields(getattr(oracle, name))}
        for field in our_fields(body):
            offset, size = expected[field]
            yield f"offsetof({name}, {field}) == {offset} && sizeof({name}::{field}) == {size}"


def compile_errors(declaration):
    checks = "".join(f"static_assert({check});\n" for check in assertions(declaration))
    command = [*shlex.split(os.environ.get("CXX", "g++")), "-std=c++17", "-w", "-fsyntax-only"]
    return subprocess.run(
        [*command, "-xc++", "-"], input=declaration + checks, text=True, capture_output=True
    ).stderr


def test_every_offset_size_and_slot_agrees():
    assert len(list(assertions(DECLARATION))) > 350
    assert compile_errors(DECLARATION) == ""


@pytest.mark.parametrize(
    "right, wrong", [("int process_index", "long process_index"), ("Entry<55>", "Entry<54>")]
)
def test_a_wrong_declaration_is_caught(right, wrong):
    assert "static" in compile_errors(DECLARATION.replace(right, wrong))
