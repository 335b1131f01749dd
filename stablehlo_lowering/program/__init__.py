"""What the compiler hands the runtime: buffers, steps and kernel binaries, all plain data."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Annotated, Literal

from stablehlo_lowering.program.cost import Cost

Signed = Annotated[int, "signed"]  # Every other integer here is unsigned.
KernelKind = Literal["vector", "cube", "mixed"]


@dataclass(frozen=True, slots=True)
class ArrayType:
    """A dense row-major array. `dtype` is NumPy's name, such as "bfloat16"; a token is "token"."""

    dtype: str
    shape: tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Address:
    """A place in memory, `offset` bytes into a buffer.

    `index` picks the argument or result. A program has one buffer of constants, one arena of
    temporaries and one `partition_id`, a uint32 that holds the device's place in the assignment.
    The host arena, like any argument or result on the host, can be reached only by `Copy`.

    `per_trip` holds the bytes that each trip of each enclosing `Repeat` adds, outermost first.
    Loops past its end add none.
    """

    space: Literal["argument", "result", "constants", "arena", "host_arena", "partition_id"]
    index: int = 0
    offset: int = 0
    per_trip: tuple[Signed, ...] = ()


@dataclass(frozen=True, slots=True)
class Scalar:
    """A kernel argument passed by value: the unsigned integer with the same `size` bytes."""

    size: Literal[4, 8]
    bits: int


@dataclass(frozen=True, slots=True)
class Counter:
    """An int64 kernel argument: the iteration of an enclosing `Repeat`, the outermost being 0."""

    depth: int


@dataclass(frozen=True, slots=True)
class Tensor:
    """An `aclTensor`. `address` is 32-byte aligned; `offset` and `strides` count elements."""

    address: Address
    dtype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True, slots=True)
class Kernel:
    """A compiled binary and the name of its entry function.

    A block is one vector core, one cube core, or in a mixed kernel a cube core and two vector
    cores. The runtime gives each block `workspace_size` bytes, through which its cores pass tiles.
    """

    name: str
    binary: bytes
    kind: KernelKind = "vector"
    workspace_size: int = 0


@dataclass(frozen=True, slots=True)
class Launch:
    """Runs `Program.kernels[kernel]` on a grid of (`blocks`, 1, 1)."""

    label: str
    kernel: int
    blocks: int
    arguments: tuple[Address | Scalar | Counter, ...]


@dataclass(frozen=True, slots=True)
class Matmul:
    """`aclnnMatmul` at rank 2, `aclnnBatchMatMul` at rank 3, or `aclnnAddmm` with a bias."""

    label: str
    lhs: Tensor
    rhs: Tensor
    bias: Tensor | None
    out: Tensor
    allow_hf32: bool


@dataclass(frozen=True, slots=True)
class Convolution:
    """`aclnnConvolution`, or `aclnnConvolutionBackward` for one gradient; all channels-first.

    `computes` names the one of the three tensors that is written. The other two are read, and
    `output` then holds the output's gradient. `padding` has one value per spatial axis.
    """

    label: str
    computes: Literal["output", "input", "weight"]
    input: Tensor
    weight: Tensor
    output: Tensor
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    allow_hf32: bool


@dataclass(frozen=True, slots=True)
class Output:
    """A tensor that a `LibraryCall` writes."""

    tensor: Tensor


LibraryArgument = (
    Tensor | Output | bool | Signed | float | str | tuple[Tensor | Output | Signed, ...] | None
)


@dataclass(frozen=True, slots=True)
class LibraryCall:
    """Any operator in the runtime's table of symbols: `name` is "GroupedMatmulV5" or the like.

    `arguments` are those of `aclnn<name>GetWorkspaceSize` but its last two. A tuple is a list of
    tensors or an array of integers, and None is a null pointer.
    """

    label: str
    name: str
    arguments: tuple[LibraryArgument, ...]

    def tensors(self) -> Iterator[Tensor]:
        """Those read and those written."""
        for argument in self.arguments:
            for item in argument if isinstance(argument, tuple) else (argument,):
                if isinstance(item, Tensor | Output):
                    yield item.tensor if isinstance(item, Output) else item


@dataclass(frozen=True, slots=True)
class Copy:
    """Copies `size` bytes between places that do not overlap and are 64-byte aligned.

    Either may be on the host.
    """

    source: Address
    destination: Address
    size: int
    label: str = ""


@dataclass(frozen=True, slots=True)
class Collective:
    """One HCCL call. `count` is in elements, as that call defines it.

    `groups` lists partition ids, in the order of `Target.in_rank_order` if there is a piece for
    each. For "permute" it lists (source, target) pairs, and a device that is nobody's target keeps
    what `receive` held.
    """

    label: str
    kind: Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "permute"]
    send: Address
    receive: Address
    count: int
    dtype: str
    reduction: Literal["sum", "product", "max", "min"] | None
    groups: tuple[tuple[int, ...], ...]


@dataclass(frozen=True, slots=True)
class RaggedAllToAll:
    """Sends `slices` runs of rows to each rank of a group. Other rows of `receive` are kept.

    `table` is an int32 array of shape (4, ranks, slices): the first row and the number of rows of
    each run to send, and then of each run to receive, in the group's own order. HCCL takes these
    from the host, so the step waits for the device. `staging` is scratch memory of the size of
    `receive`.
    """

    label: str
    send: Address
    send_rows: int
    receive: Address
    receive_rows: int
    row_bytes: int
    table: Address
    slices: int
    groups: tuple[tuple[int, ...], ...]
    staging: Address


@dataclass(frozen=True, slots=True)
class Start:
    """Runs `steps` on a side stream, after every earlier step and beside the later ones.

    Each lane runs its steps in order. Collectives never overlap each other: they belong in the
    lane "collective", and one outside any `Start` first waits for that lane.
    """

    label: str
    lane: Literal["collective", "transfer"]
    steps: tuple[Launch | Copy | Collective, ...]
    ticket: int


@dataclass(frozen=True, slots=True)
class Done:
    """Later steps wait for this run's latest `Start` of `ticket`, if there has been one.

    The end of the program waits for every ticket.
    """

    ticket: int


@dataclass(frozen=True, slots=True)
class HostCallback:
    """Calls entry `index` of the module's list of Python callbacks, on dense arrays."""

    label: str
    index: int
    operands: tuple[tuple[Address, ArrayType], ...]
    results: tuple[tuple[Address, ArrayType], ...]


@dataclass(frozen=True, slots=True)
class Repeat:
    """A counted loop, which never reads back from the device."""

    count: int
    body: tuple[Step, ...]


@dataclass(frozen=True, slots=True)
class While:
    """Runs `condition`, and then `body` and itself again unless the byte at `predicate` is 0."""

    condition: tuple[Step, ...]
    predicate: Address
    body: tuple[Step, ...]


@dataclass(frozen=True, slots=True)
class Branch:
    """Runs the branch that the int32 at `index` picks, or the last if that is out of range."""

    index: Address
    branches: tuple[tuple[Step, ...], ...]


Step = (
    Launch
    | Matmul
    | Convolution
    | LibraryCall
    | Copy
    | Collective
    | RaggedAllToAll
    | Start
    | Done
    | HostCallback
    | Repeat
    | While
    | Branch
)


@dataclass(frozen=True, slots=True)
class Program:
    """What one device runs. Every device of a sharded program runs the same one.

    The runtime deletes each `donated` argument. Each (result, argument) pair in `aliases` is one
    buffer: the result takes over that donated argument's memory, contents included.
    Shardings are serialised `OpSharding`s, and are absent from a program for one device.
    `host_arguments` and `host_results` list those in pinned host memory.
    """

    name: str
    arguments: tuple[ArrayType, ...]
    results: tuple[ArrayType, ...]
    steps: tuple[Step, ...]
    kernels: tuple[Kernel, ...] = ()
    constants: bytes = b""
    arena_size: int = 0
    donated: tuple[int, ...] = ()
    aliases: tuple[tuple[int, int], ...] = ()
    argument_shardings: tuple[bytes, ...] | None = None
    result_shardings: tuple[bytes, ...] | None = None
    cost: Cost = field(default_factory=Cost)
    host_arguments: tuple[int, ...] = ()
    host_results: tuple[int, ...] = ()
    host_arena_size: int = 0


def walk(steps: Iterable[Step]) -> Iterator[Step]:
    """Every step, those inside loops and branches included."""
    for step in steps:
        yield step
        match step:
            case Repeat():
                yield from walk(step.body)
            case Start():
                yield from step.steps
            case While():
                yield from walk(step.condition + step.body)
            case Branch():
                for branch in step.branches:
                    yield from walk(branch)
