"""A finished kernel body, and the entry functions that run it on one set of arguments or many."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from functools import cached_property

_ATTRIBUTES = 'SyncBlockLockArgIdx = 0 : i64, WorkspaceArgIdx = 1 : i64, global_kernel = "local"'
_GRID = [f"%{kind}_{axis}: i32" for kind in ("grid", "pid") for axis in "xyz"]


@dataclass(frozen=True)
class KernelSource:
    """A body that reads its arguments as %a0, %a1 and so on, and its place as %block of %blocks.

    With `sets` above 1, the kernel takes that many sets of arguments, each followed by its first
    block and its number of blocks, and every block runs the body on the set that it falls in.
    """

    kind: str
    parameters: tuple[str, ...]
    declarations: tuple[str, ...]
    body: str
    sets: int = 1
    uses_cube: bool = False

    @cached_property
    def name(self) -> str:
        return f"{self.kind}_{hashlib.sha256(repr(self).encode()).hexdigest()[:12]}"

    @cached_property
    def text(self) -> str:
        parameters, prologue = self._single() if self.sets == 1 else self._batched()
        signature = ["%lock: memref<?xi8>", "%workspace: memref<?xi8>", *parameters, *_GRID]
        return "\n".join(
            [
                *self.declarations,
                f"func.func @{self.name}({', '.join(signature)})",
                f"    attributes {{{_ATTRIBUTES}}} {{",
                *(f"  {line}" for line in prologue),
                self.body,
                "  return",
                "}\n",
            ]
        )

    def _single(self) -> tuple[list[str], list[str]]:
        return [f"%a{i}: {type_}" for i, type_ in enumerate(self.parameters)], [
            "%block = arith.index_cast %pid_x : i32 to index",
            "%blocks = arith.index_cast %grid_x : i32 to index",
        ]

    def _batched(self) -> tuple[list[str], list[str]]:
        # A select between buffers crashes the vendor compiler, so buffers travel as addresses.
        types = ["i64" if t.startswith("memref") else t for t in self.parameters] + ["i32", "i32"]
        first, count = len(types) - 2, len(types) - 1
        parameters = [f"%s{s}_{i}: {t}" for s in range(self.sets) for i, t in enumerate(types)]
        lines = ["%unbounded = arith.constant 4611686018427387904 : index"]
        chosen = [f"%s0_{i}" for i in range(len(types))]
        for s in range(1, self.sets):
            lines.append(f"%in{s} = arith.cmpi sge, %pid_x, %s{s}_{first} : i32")
            for i, type_ in enumerate(types):
                lines.append(f"%p{s}_{i} = arith.select %in{s}, %s{s}_{i}, {chosen[i]} : {type_}")
                chosen[i] = f"%p{s}_{i}"
        for i, type_ in enumerate(self.parameters):
            if type_.startswith("memref"):
                space = "address_space = #hivm.address_space<gm>"
                lines.append(f"%a{i} = hivm.hir.pointer_cast({chosen[i]}) [%unbounded] : {type_}")
                lines.append(f"annotation.mark %a{i} {{{space}}} : {type_}")
            else:
                lines.append(f"%a{i} = arith.bitcast {chosen[i]} : {type_} to {type_}")
        return parameters, [
            *lines,
            f"%local = arith.subi %pid_x, {chosen[first]} : i32",
            "%block = arith.index_cast %local : i32 to index",
            f"%blocks = arith.index_cast {chosen[count]} : i32 to index",
        ]
