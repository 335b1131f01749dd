"""Programs survive serialisation, and damaged ones are refused."""

import dataclasses
import hashlib
import random
import re

import pytest

from stablehlo_lowering import program as p
from stablehlo_lowering.program.serialization import FormatError, deserialize, serialize
from stablehlo_lowering.program.text import describe

ARENA, OUT = p.Address("arena", 0, 64), p.Address("result")
MATRIX = p.Tensor(ARENA, "bfloat16", (2, 3), (1, 2), 1)
IMAGE = p.Tensor(p.Address("argument"), "float32", (1, 1, 4), (4, 4, 1))
BACKWARDS = p.Address("host_arena", 0, 64, per_trip=(-64,))
VECTOR = p.ArrayType("float32", (4,))
LAUNCH = p.Launch("layer/ünï\ncode", 0, 40, (OUT, p.Scalar(8, 2**64 - 1), p.Counter(0)))
PROGRAM = p.Program(
    name="jit_f",
    arguments=(VECTOR, p.ArrayType("token", ())),
    results=(VECTOR,),
    steps=(
        p.Repeat(3, (LAUNCH,)),
        p.While((p.Matmul("dot", MATRIX, MATRIX, None, MATRIX, True),), ARENA, ()),
        p.Branch(ARENA, ((p.Copy(p.Address("constants"), OUT, 3),), ())),
        p.Convolution("conv", "weight", IMAGE, IMAGE, IMAGE, (1,), (0,), (1,), 1, False),
        p.Collective("psum", "all_reduce", OUT, ARENA, 4, "float32", "sum", ((0, 1),)),
        p.LibraryCall("", "Any", (IMAGE, (p.Output(MATRIX),), None, -1, 0.5, True, "BSND", (-2,))),
        p.Repeat(2, (p.Start("", "transfer", (p.Copy(BACKWARDS, OUT, 4),), 0), p.Done(0))),
        p.RaggedAllToAll("experts", OUT, 4, OUT, 4, 4, ARENA, 2, ((0, 1),), ARENA),
        p.HostCallback("print", 0, ((OUT, VECTOR),), ()),
    ),
    kernels=(p.Kernel("add", b"\x00\n\xff"),),
    constants=b"\nab",
    arena_size=128,
    donated=(0,),
    aliases=((0, 0),),
    argument_shardings=(b"\x08", b""),
    result_shardings=(b"\x08\x03",),
    cost=p.Cost(1, 2, 3),
    host_arena_size=68,
)


def with_body(body):
    """Valid framing around any body, which gets damage past the checksum."""
    return serialize(PROGRAM)[:8] + hashlib.sha256(body).digest() + body


def test_round_trip():
    assert deserialize(serialize(PROGRAM)) == PROGRAM


def test_text_has_a_line_for_each_step():
    lines = describe(PROGRAM).splitlines()
    assert "  out0: float32[4] in place of arg0" in lines
    start = lines.index("  repeat 3 times:")
    assert lines[start + 1] == (
        "    launch add<40 blocks>(out0, 0xffffffffffffffff, iteration0)  # layer/ünï code"
    )
    assert "  arena+64 = all-reduce(out0, 4 x float32, sum, groups=[[0, 1]])  # psum" in lines


def test_any_flipped_or_missing_byte_is_refused():
    data = serialize(PROGRAM)
    for i in range(len(data)):
        for damaged in (data[:i], data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :]):
            with pytest.raises(FormatError):
                deserialize(damaged)


@pytest.mark.parametrize(
    "change, problem",
    [
        ({"arena_size": 70}, "past the end of arena"),
        ({"host_arena_size": 67}, "past the end of host_arena"),
        ({"steps": (p.Repeat(3, (p.Copy(BACKWARDS, OUT, 4),)),)}, "before the start"),
        ({"steps": (p.Copy(BACKWARDS, OUT, 4),)}, "outside its loop"),
        ({"host_arguments": (0,), "host_results": (0,)}, "only a copy"),
        ({"host_arguments": (0,)}, "different memories"),
        ({"kernels": ()}, "no kernel 0"),
        ({"steps": (LAUNCH,)}, "outside its loop"),
        ({"steps": (p.Copy(OUT, p.Address("result", 1), 1),)}, "no result 1"),
        ({"steps": (p.Branch(ARENA, ()),)}, "no cases"),
        ({"donated": ()}, "not donated"),
        ({"results": (p.ArrayType("object", (4,)),)}, "no type 'object'"),
        ({"results": (p.ArrayType("float32", (-4,)),)}, "unsigned"),
        ({"result_shardings": ()}, "no sharding"),
    ],
)
def test_a_program_that_contradicts_itself_is_refused(change, problem):
    with pytest.raises(FormatError, match=problem):
        deserialize(serialize(dataclasses.replace(PROGRAM, **change)))


def test_deep_nesting_is_refused():
    with pytest.raises(FormatError):
        deserialize(with_body(b"[" * 100_000))


def test_fuzzed_programs_are_refused_or_whole():
    tokens = re.split(rb"([\[\],])", serialize(PROGRAM)[40:])
    oddities = [b"-1", b"1.5", b"9" * 30, b"null", b"true", b"{}", b"[]", b'"\\ud800"', b"0", b"7"]
    chance = random.Random(0)
    for _ in range(4000):
        mutant = list(tokens)
        mutant[2 * chance.randrange(len(tokens) // 2)] = chance.choice(oddities + tokens[::2])
        try:
            program = deserialize(with_body(b"".join(mutant)))
        except FormatError:
            continue
        assert describe(program) and deserialize(serialize(program)) == program
