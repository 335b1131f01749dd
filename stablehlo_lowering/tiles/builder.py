"""Builds one kernel: its arguments, its control flow and its share of the cores."""

from __future__ import annotations

import contextlib
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence

from stablehlo_lowering.ir.sizes import ceil_divide
from stablehlo_lowering.program import Counter, Scalar
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles import loops, products
from stablehlo_lowering.tiles import tile as tiles
from stablehlo_lowering.tiles.channels import Channel, Slots
from stablehlo_lowering.tiles.elements import Element, element_bytes
from stablehlo_lowering.tiles.memory import Buffer
from stablehlo_lowering.tiles.source import KernelSource
from stablehlo_lowering.tiles.tile import Integer, Tile
from stablehlo_lowering.tiles.writer import Writer


class KernelBuilder:
    """Collects a kernel's text, and beside it the values of its arguments for one launch.

    Whatever passes through `argument` or `size` stays out of the text, so launches that differ
    only in such values share a compiled kernel. Size tiles to `target.buffer_bytes`: if they
    overflow all the same, the kernel is built again for a smaller buffer.
    """

    def __init__(self, target: Target) -> None:
        self.target = target
        self.writer = Writer()
        self.arguments: list[Hashable] = []
        self.block_count = 1
        self.block = Tile(self.writer, "%block", "index", (), 0)
        self.blocks = Tile(self.writer, "%blocks", "index", (), 0)
        self._parameters: list[str] = []
        self._buffers: dict[tuple[Hashable, Element], Buffer] = {}
        self._flags = iter(range(0, 10, 2))  # Channels take two each of the 11 that are documented.

    def _parameter(self, type_: str, argument: Hashable) -> str:
        self._parameters.append(type_)
        self.arguments.append(argument)
        return f"%a{len(self.arguments) - 1}"

    def buffer(self, key: Hashable, element: Element) -> Buffer:
        """The device memory that the caller knows as `key`.

        One key is one argument, since the vendor compiler assumes that arguments never overlap.
        """
        if (key, element) not in self._buffers:
            self._buffers[key, element] = self._new_buffer(key, element)
        return self._buffers[key, element]

    def _new_buffer(self, key: Hashable, element: Element) -> Buffer:
        return Buffer(self.writer, self._parameter(f"memref<?x{element}>", key), element)

    def argument(self, value: float, element: Element) -> Tile:
        """A scalar of f32, i32 or i64 that is passed at launch."""
        size = element_bytes(element)
        bits = struct.unpack("I", struct.pack("f", value))[0] if element == "f32" else int(value)
        scalar = Scalar(8 if size == 8 else 4, bits % (1 << 8 * size))
        return Tile(self.writer, self._parameter(element, scalar), element, (), 0)

    def size(self, value: int) -> Tile:
        """A length, stride or offset that is passed at launch."""
        return self.argument(value, "i64").to("index")

    def counter(self, depth: int) -> Tile:
        """The iteration of a counted loop around the launch."""
        return Tile(self.writer, self._parameter("i64", Counter(depth)), "i64", (), 0)

    def constant(self, value: float, element: Element) -> Tile:
        return tiles.constant(self.writer, value, element)

    def iota(self, length: int) -> Tile:
        """0, 1, 2 and so on, in i32."""
        return tiles.iota(self.writer, length)

    def loop(
        self,
        start: Integer,
        stop: Integer,
        body: Callable[..., Sequence[Tile] | None],
        carries: Sequence[Tile] = (),
        step: Integer = 1,
    ) -> list[Tile]:
        """Runs `carries = body(i, *carries)` for i in range(start, stop, step), with step > 0.

        There is no while loop: the vendor compiler drops a flag after one that carries a tile.
        """
        return loops.loop(self.writer, (start, stop, step), body, carries)

    @contextlib.contextmanager
    def when(self, condition: Tile) -> Iterator[None]:
        """Runs the enclosed loads and stores only if the scalar `condition` holds."""
        with self.writer.block(f"scf.if {condition.name} {{"):
            yield

    def tabulate(
        self,
        shape: tuple[int, ...],
        element: Element,
        lane: Callable[..., Tile],
        extent: Sequence[Integer] | None = None,
    ) -> Tile:
        """A tile filled by scalar code, `lane(*position)` giving each lane within `extent`."""
        return loops.tabulate(self.writer, shape, element, lane, extent)

    def dot(self, left: Tile, right: Tile, *, hf32: bool = False) -> Tile:
        """The matrix product, on the cube unit. `products.py` gives the rules.

        With `hf32`, factors of f32 may first be rounded to 11 bits of mantissa.
        """
        return products.dot(left, right, hf32)

    def sum_of_dots(
        self,
        start: Integer,
        stop: Integer,
        factors: products.Factors,
        step: Integer = 1,
        *,
        hf32: bool = False,
        at_least_once: bool = False,
    ) -> list[Tile]:
        """For each pair in `factors(i)`, the sum of its `dot` over range(start, stop, step).

        The sums stay in the cube, which is far faster than adding products in a `loop`. An empty
        range gives zeros, by vector code. `at_least_once` spares that by always taking `start`.
        `factors` is called twice.
        """
        return products.sum_of_dots(self.writer, (start, stop, step), factors, hf32, at_least_once)

    @contextlib.contextmanager
    def channel(
        self, tiles: Sequence[tuple[Buffer, tuple[int, int]]], *, from_cube: bool
    ) -> Iterator[Channel]:
        """Carries messages of tiles with these shapes, each through a buffer of its own.

        A buffer must hold `CHANNEL_DEPTH` tiles for every block. The cube sends only products, and
        uses what it receives only as factors.
        """
        keys = {buffer: key for (key, _), buffer in self._buffers.items()}
        slots = [Slots(x, self._new_buffer(keys[x], x.element), shape) for x, shape in tiles]
        channel = Channel(self.block, slots, from_cube, flag=next(self._flags))
        with channel.opened():
            yield channel
        if any("tensor.extract " in line for line in self.writer.lines):
            # The vendor compiler would pass that lane to the cube too, over the channels' flags.
            raise TypeError("a kernel with channels cannot read a lane of a tile as a scalar")

    @property
    def cores(self) -> int:
        """How many blocks run at once. It halves with the first `dot`, so read it afterwards."""
        return self.target.cube_cores if self.writer.uses_cube else self.target.vector_cores

    def spread(self, tasks: int, body: Callable[[Tile], None]) -> None:
        """Runs `body(task)` for each of `tasks`, giving every core a run of them."""
        position, length = len(self.arguments), self.size(0)
        first = self.block * length
        self.loop(first, (first + length).minimum(self.size(tasks)), body)
        share = ceil_divide(tasks, self.cores)
        self.arguments[position] = Scalar(8, share)
        self.block_count = ceil_divide(tasks, share)

    def deal(self, tasks: int, body: Callable[[Tile], None]) -> None:
        """Like `spread`, but the cores take tasks in turn, which evens out those that grow."""
        self.loop(self.block, self.size(tasks), body, step=self.blocks)
        self.block_count = min(tasks, self.cores)

    def finish(self, kind: str) -> KernelSource:
        lines = products.revised_lines(self.writer) if self.writer.uses_cube else self.writer.lines
        body = "\n".join(f"  {line}" for line in lines)
        return KernelSource(
            kind,
            tuple(self._parameters),
            tuple(self.writer.declarations),
            body,
            uses_cube=self.writer.uses_cube,
        )
