"""Matrix products on the cube unit, in the only forms that the vendor compiles right.

    k.dot(q, keys.transpose((1, 0)))                      # One product.
    k.sum_of_dots(0, depth, lambda i: [(a(i), b(i))], step=128)  # A sum that stays on the cube.

Factors are 2-D tiles of one type: f16, bf16 or f32, which give f32, or i8, which gives i32. The
result is an ordinary tile. The vendor compiler splits the kernel between a cube core and two vector
cores, and passes tiles between them through device memory.

- The fastest factor comes straight from `Buffer.load`, perhaps transposed. Any other takes a trip
  through the vector cores, and so does a product unless it is only narrowed and stored.
- If both factors are such loads, with one `extent` along the contracted axis, that much is summed.
  That is free unless another product shares one of them, which then costs a fill with zeros.
  Otherwise all lanes are summed, so they must be defined: load with `pad=0`, or use `select`.
- A factor's undefined rows or columns give undefined ones, perhaps NaN. Mask them with `select`.
- The sums that are in progress have 128 KiB in all, as for 128 x 256, and the factors 512 KiB.
  Beyond that, compiling raises `BufferOverflow`.
- A store with an `extent` that is not known until launch leaves one of the vector cores idle.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from stablehlo_lowering.tiles import loops
from stablehlo_lowering.tiles.elements import Element
from stablehlo_lowering.tiles.tile import Integer, Tile, constant, iota
from stablehlo_lowering.tiles.writer import Writer

SUM_TYPES: dict[Element, Element] = {"f16": "f32", "bf16": "f32", "f32": "f32", "i8": "i32"}

Factors = Callable[[Tile], Sequence[tuple[Tile, Tile]]]


def dot(left: Tile, right: Tile, hf32: bool) -> Tile:
    """See `KernelBuilder.dot`."""
    _check(left, right)
    left, right = _readable(left, right)
    product = _multiply(left, right, _zeros(left.writer, *_result_of(left, right)), hf32)
    # The cube skips a load's padding, and leaves those lanes as they were.
    for axis, factor in enumerate((left, right)):
        if factor.load and _pads(factor, axis):
            length = factor.load.extent[axis]
            limit = length.to("f32") if isinstance(length, Tile) else length
            lanes = iota(left.writer, product.shape[axis]).to("f32")
            product = (lanes.broadcast(product.shape, [axis]) < limit).select(product, 0)
    return product


def sum_of_dots(
    writer: Writer,
    bounds: tuple[Integer, Integer, Integer],
    factors: Factors,
    hf32: bool,
    at_least_once: bool,
) -> list[Tile]:
    """See `KernelBuilder.sum_of_dots`.

    The vendor compiler clears a sum in the loop's first step, not before the loop. So the sums stay
    out of the caller's reach, where no condition can skip that step.
    """
    start, stop, step = bounds
    first, last = (loops.as_index(writer, x) for x in (start, stop))
    with writer.rehearsal():
        pairs = factors(Tile(writer, writer.fresh(), "index", (), writer.depth))
    for pair in pairs:
        _check(*pair)
    zeros = [_zeros(writer, *_result_of(*pair)) for pair in pairs]
    is_entered = isinstance(start, int) and isinstance(stop, int) and start < stop

    def add_products(i: Tile, *sums: Tile) -> list[Tile]:
        readable = [_readable(*pair, masks_result=False) for pair in factors(i)]
        return [_multiply(*pair, total, hf32) for pair, total in zip(readable, sums, strict=True)]

    if at_least_once and not is_entered:
        stop = last.maximum(first + 1)
    sums = loops.loop(writer, (start, stop, step), add_products, zeros)
    for total in sums:
        total.is_computed = True
    return sums if is_entered or at_least_once else [(first < last).select(x, 0) for x in sums]


def revised_lines(writer: Writer) -> Iterator[str]:
    """A kernel's lines, with the changes that its products ask of the loads before them."""
    paddings = _paddings(writer)
    for line in writer.lines:
        statement = line.lstrip()
        revised = writer.cube_spellings.get(statement, [statement])
        for new in *revised, *paddings.get(statement.split()[0], ()):
            yield line.removesuffix(statement) + new


def _paddings(writer: Writer) -> dict[str, list[str]]:
    """What must follow each name's definition, so that factors whose depth is cut end in zeros.

    Newer compilers sum a tile's whole depth. A mark lets them stop at the extent and skip the fill,
    as older ones do. But they skip it for every product of that load, and stop short only in one.
    """
    paddings = {}
    for loads in writer.unpadded_factors:
        is_marked = len(loads) == 2 and all(writer.factor_uses[x] == 1 for x in loads)
        for memref, tensor, shape in loads:
            element = shape.rpartition("x")[2]
            paddings[memref] = [
                f"{memref}_zero = arith.constant {'0' if element == 'i8' else '0.0'} : {element}",
                f"linalg.fill ins({memref}_zero : {element}) outs({memref} : memref<{shape}>)",
            ]
            if is_marked:
                paddings[tensor] = [
                    f"annotation.mark {tensor} {{dot_pad_only_k}} : tensor<{shape}>"
                ]
    return paddings


def _check(left: Tile, right: Tile) -> None:
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[1] != right.shape[0]:
        raise TypeError(f"cannot multiply {left.type} by {right.type} as matrices")
    if left.element != right.element or left.element not in SUM_TYPES:
        raise TypeError(
            f"the cube takes two tiles of f16, bf16, f32 or i8, not {left.type} by {right.type}"
        )


def _result_of(left: Tile, right: Tile) -> tuple[tuple[int, int], Element]:
    return (left.shape[0], right.shape[1]), SUM_TYPES[left.element]


def _zeros(writer: Writer, shape: tuple[int, int], element: Element) -> Tile:
    return constant(writer, 0, element).splat(shape)


def are_cut_alike(left: Tile, right: Tile) -> bool:
    """Whether both factors are loads, with one length and extent along the contracted axis."""
    if not (left.load and right.load) or left.shape[1] != right.shape[0]:
        return False
    return _is_same(left.load.extent[1], right.load.extent[0])


def _is_same(a: Integer, b: Integer) -> bool:
    return a.name == b.name if isinstance(a, Tile) and isinstance(b, Tile) else a == b


def _is_cut(factor: Tile, axis: int) -> bool:
    return factor.load is not None and factor.load.extent[axis] != factor.shape[axis]


def _pads(factor: Tile, axis: int) -> bool:
    return factor.load is not None and factor.load.pad is not None and _is_cut(factor, axis)


def _readable(left: Tile, right: Tile, masks_result: bool = True) -> tuple[Tile, Tile]:
    """Leaves to the cube's own loads only what they get right.

    They ignore a last stride and any padding but zeros, and the vendor compiler sees through
    reshapes and conversions to find them.
    """

    def readable(factor: Tile, side: int) -> Tile:
        is_plain = factor.load and not factor.load.pad and (masks_result or not _pads(factor, side))
        return factor if is_plain or factor.is_computed else factor.recomputed()

    left, right = readable(left, 0), readable(right, 1)
    if are_cut_alike(left, right):
        return left, right
    for factor, axis in (left, 1), (right, 0):
        if _is_cut(factor, axis) and not _pads(factor, axis):
            raise ValueError(
                "a factor has undefined lanes along the contracted axis: pad it with 0"
            )
    return left, right


def _multiply(left: Tile, right: Tile, start: Tile, hf32: bool) -> Tile:
    writer = left.writer
    writer.uses_cube = True
    loads = [x.load for x in (left, right) if x.load]
    writer.factor_uses.update(x.allocation for x in loads)
    if are_cut_alike(left, right) and _is_cut(left, 1):
        writer.unpadded_factors.append([x.allocation for x in loads if x.pad is None])
    precision = ' {input_precision = "hf32"}' if hf32 and left.element == "f32" else ""
    name = writer.define(
        f"linalg.matmul{precision} ins({left.name}, {right.name} : {left.type}, {right.type})"
        f" outs({start.name} : {start.type}) -> {start.type}"
    )
    product = Tile(writer, name, start.element, start.shape, writer.depth)
    product.is_computed = True
    return product
