"""A Program as bytes: a magic string, a checksum, and then MessagePack.

Reading builds nothing but the records of `program`, and checks them before the runtime sees them.
"""

from __future__ import annotations

import hashlib

import msgspec
from msgspec import msgpack

from stablehlo_lowering.program import Program
from stablehlo_lowering.program.validation import InvalidProgram, validate

_MAGIC = b"NPUPROG"


class FormatError(ValueError):
    """The bytes are not a program that this build can run."""


def serialize(program: Program, options: bytes, origin: str) -> bytes:
    """`origin` names the build and the chip. It stands for the format's version too."""
    body = msgpack.encode((origin, options, program), enc_hook=lambda number: number.item())
    return _header(body) + body


def deserialize(data: bytes, origin: str) -> tuple[Program, bytes]:
    """The program and its compile options, if they were written with the same `origin`."""
    if not data.startswith(_MAGIC):
        raise FormatError("This is not an npu program that this release serialised")
    body = data[len(_header(b"")) :]
    if not data.startswith(_header(body)):
        raise FormatError("The npu program is damaged: its checksum is wrong")
    try:
        writer, options, encoded = msgpack.decode(body, type=tuple[str, bytes, msgspec.Raw])
        if writer != origin:
            raise FormatError(f"The program was compiled by {writer}, but this is {origin}")
        program = msgpack.decode(encoded, type=Program)
        validate(program)
    except (msgspec.DecodeError, UnicodeError, RecursionError, InvalidProgram) as error:
        raise FormatError(f"The npu program is invalid: {error}") from None
    return program, options


def _header(body: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(body).digest()
