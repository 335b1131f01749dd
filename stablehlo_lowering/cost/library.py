"""The time of the vendor's library calls, fitted to its published measurements."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from stablehlo_lowering import program
from stablehlo_lowering.cost import links, machine
from stablehlo_lowering.cost.machine import Timing
from stablehlo_lowering.ir.graph import Value
from stablehlo_lowering.ir.sizes import ceil_divide, round_up
from stablehlo_lowering.program import Tensor
from stablehlo_lowering.target import Target
from stablehlo_lowering.target.chips import CUBE_SIDE, LONGEST_ROW

_Array = Tensor | program.ArrayType | Value

_CALL_SECONDS = 5e-6
_CUBE_SHARE, _WEIGHT_GRADIENT_SHARE = 0.75, 0.55  # Of the cube's peak, that the library reaches.
_CONVERSION_BYTES = 5.04  # Changing an element's layout takes as long as reading so much.
_GROUP_PADDING = 64  # Rows that an average group wastes in its last tile.

_INTEGER_PLANES, _PLANE_SECONDS = 3, 3e-6  # What 16-bit rows are cut into, to meet int8 weights.

_ATTENTION_SECONDS = 45e-6
_SCORE_CYCLES = 0.1512  # Of one cube core, for a head of 128.
_QUERY_BLOCK, _KEY_BLOCK = 128, 512
_LONG_SEQUENCE = 1024


def step_timing(step: program.Step, target: Target) -> Timing:
    match step:
        case program.Convolution():
            return _convolution(step, target)
        case program.LibraryCall(name="GroupedMatmulV5"):
            return _grouped_matmul(step, target)
        case program.LibraryCall(name="WeightQuantBatchMatmulV2"):
            return _weight_quant_matmul(step, target)
        case program.LibraryCall(name="QuantMatmulV5"):
            return _integer_matmul(step, target)
        case program.LibraryCall() if step.name.startswith("FlashAttentionScore"):
            return _attention(step, target)
        case program.Collective():
            return links.collective_timing(step, target)
        case program.RaggedAllToAll():
            return links.ragged_all_to_all_timing(step, target)
        case program.HostCallback():  # What Python does meanwhile is unknown.
            arrays = [x for _, x in step.operands + step.results if x.dtype != "token"]
            return machine.host_copy_timing(target, _bytes(arrays))._replace(bytes=0)
    raise ValueError(f"the cost model does not know {step}")


def step_workspace(step: program.Step) -> int:
    """The bytes that the library wants for itself, as far as they grow with the arrays."""
    if isinstance(step, program.Convolution):
        return _bytes([step.input, step.weight, step.output])
    if isinstance(step, program.LibraryCall) and step.name.startswith("FlashAttentionScoreGrad"):
        gradients = (x.tensor for x in step.arguments if isinstance(x, program.Output))
        return 4 * sum(math.prod(x.shape) for x in gradients)  # They are summed in float32.
    return 0


def _bytes(tensors: Iterable[_Array]) -> int:
    return sum(math.prod(x.shape) * np.dtype(x.dtype).itemsize for x in tensors)


def matmul_timing(
    target: Target,
    batch: int,
    m: int,
    n: int,
    k: int,
    itemsize: int,
    read: int,
    written: int,
    in_cache: float = 0,
) -> Timing:
    """`in_cache` is the time of any further traffic, which stays in the L2 cache."""
    cube = machine.cube_seconds(target, batch, m, n, k, itemsize) / _CUBE_SHARE
    memory = max(machine.memory_seconds(target, read, written), in_cache)
    short, long = sorted((m, n))  # A core holds 128 x 256 results, and loads what they need.
    loaded = (
        batch * k * itemsize * (short * ceil_divide(long, 256) + long * ceil_divide(short, 128))
    )
    loads = loaded / (target.cube_cores * target.chip.cube.load_rate)
    seconds = max(math.hypot(cube, memory), loads)
    return _call(seconds, read + written, 2 * batch * m * n * k, cube=cube, memory=memory)


def _call(seconds: float, moved: int, flops: int, **limits: float) -> Timing:
    bound = max(limits, key=limits.__getitem__) if seconds > _CALL_SECONDS else "launch"
    return Timing(_CALL_SECONDS + seconds, moved, bound, flops)


def with_conversions(
    timing: Timing, tensors: Sequence[_Array], target: Target, *, are_kernels: bool = True
) -> Timing:
    """The library copies these tensors to or from the layout that it computes in."""
    seconds = 0.0
    for tensor in tensors:
        size, reordering = _bytes([tensor]), math.prod(tensor.shape) * _CONVERSION_BYTES
        moving = machine.memory_seconds(target, size, size)
        seconds += _CALL_SECONDS * are_kernels
        seconds += max(reordering / machine.memory_rate(target), moving)
    bound = "layout" if seconds > timing.seconds else timing.bound
    return Timing(timing.seconds + seconds, timing.bytes + 2 * _bytes(tensors), bound, timing.flops)


def _convolution(step: program.Convolution, target: Target) -> Timing:
    tensors = {"input": step.input, "weight": step.weight, "output": step.output}
    written = _bytes([tensors[step.computes]])
    read = _bytes(tensors.values()) - written
    outputs, inputs, *window = step.weight.shape
    outputs //= step.groups
    merged = min(step.groups, max(CUBE_SIDE // min(inputs, outputs), 1))  # Narrow groups.
    walked = step.input if step.computes == "input" else step.output
    cube = machine.cube_seconds(
        target,
        ceil_divide(step.groups, merged) * math.prod(window),
        math.prod(walked.shape) // walked.shape[1],
        merged * outputs,
        merged * inputs,
        np.dtype(step.input.dtype).itemsize,
    )
    cube /= _WEIGHT_GRADIENT_SHARE if step.computes == "weight" else _CUBE_SHARE
    memory = machine.memory_seconds(target, read, written)
    flops = 2 * math.prod(step.output.shape) * math.prod(step.weight.shape[1:])
    timing = _call(math.hypot(cube, memory), read + written, flops, cube=cube, memory=memory)
    return with_conversions(timing, list(tensors.values()), target)


def _traffic(step: program.LibraryCall) -> tuple[int, int]:
    items = [y for x in step.arguments for y in (x if isinstance(x, tuple) else (x,))]
    written = _bytes(x.tensor for x in items if isinstance(x, program.Output))
    return _bytes(step.tensors()) - written, written


def _grouped_matmul(step: program.LibraryCall, target: Target) -> Timing:
    x, weight, sizes, _ = step.tensors()
    groups, (m, k), n = sizes.shape[0], x.shape, weight.shape[-1]
    flops = 2 * m * n * k
    if len(weight.shape) == 3:
        m = ceil_divide(m, groups) + _GROUP_PADDING
    else:  # The gradient of the weights contracts the groups' rows.
        k = ceil_divide(k, groups) + _GROUP_PADDING
    timing = matmul_timing(target, groups, m, n, k, np.dtype(x.dtype).itemsize, *_traffic(step))
    return timing._replace(flops=flops)


def _integer_matmul(step: program.LibraryCall, target: Target) -> Timing:
    lhs, _, _, out = step.tensors()
    *batch, m, n = out.shape
    k = math.prod(lhs.shape[-2:]) // m
    return matmul_timing(target, math.prod(batch), m, n, k, 1, *_traffic(step))


def _weight_quant_matmul(step: program.LibraryCall, target: Target) -> Timing:
    x, weight, *_, out = step.tensors()
    (m, k), n, group = x.shape, out.shape[1], step.arguments[-2]
    assert isinstance(group, int)
    is_int4, is_transposed = weight.dtype == "int32", weight.strides[1] != 1
    if group:
        is_direct = is_int4 and not is_transposed and group in (64, 128)
        is_direct &= m <= group // 8 and n % 64 == 0
    else:
        is_direct = m <= 64 and k % 32 == n % 32 == 0 and (is_transposed or not is_int4)
    if is_direct:  # The library multiplies the weights as they are.
        timing = matmul_timing(target, 1, _INTEGER_PLANES * m, n, k, 1, *_traffic(step))
        return timing._replace(seconds=timing.seconds + _PLANE_SECONDS, flops=2 * m * n * k)
    widened = 2 * k * n  # The vector cores hand these bytes to the cube through the cache.
    handing = machine.cache_seconds(target, _bytes([weight]) + widened, widened)
    return matmul_timing(target, 1, m, n, k, 2, *_traffic(step), in_cache=handing)


def _attention(step: program.LibraryCall, target: Target) -> Timing:
    is_gradient = "Grad" in step.name
    arguments: tuple[Any, ...] = step.arguments
    query, key, value = arguments[:3]
    mask = arguments[7 if is_gradient else 6]
    at = next(position for position, x in enumerate(arguments) if isinstance(x, str))
    before, after, heads, layout, _, mode = arguments[at - 3 : at + 3]
    batch, queries = (query.shape[layout.index(axis)] for axis in "BS")
    keys, head = key.shape[layout.index("S")], math.prod(query.shape) // (batch * queries * heads)

    # How far back and forward of the diagonal a query sees, and where that diagonal starts.
    reach = {0: (before, after, 0), 2: (keys + queries, 0, 0)}
    reach |= {3: (keys + queries, 0, keys - queries), 4: (before, after, keys - queries)}
    back, forward, shift = reach[mode] if mask and mode in reach else (queries, keys, 0)
    visits = []
    for first in range(0, queries, _QUERY_BLOCK):
        low = max(first + shift - back, 0) // _KEY_BLOCK * _KEY_BLOCK
        high = round_up(min(first + _QUERY_BLOCK, queries) + shift + forward, _KEY_BLOCK)
        visits.append(max(min(high, round_up(keys, _QUERY_BLOCK)) - low, 0))
    blocks = round_up(batch * heads * len(visits), target.cube_cores)
    scores = blocks * _QUERY_BLOCK * sum(visits) / len(visits)
    # To add up in a fixed order, such a gradient gives each key head wholly to one vector core.
    goes_by_head = value.dtype == "float32" or max(queries, keys) < _LONG_SEQUENCE
    if is_gradient and target.deterministic and goes_by_head and key.shape == value.shape:
        key_heads = math.prod(key.shape) // (keys * head)
        of_one_head = batch * heads * _QUERY_BLOCK * sum(visits) / key_heads
        scores = max(scores, of_one_head * round_up(key_heads, target.vector_cores))

    depth = round_up(head, CUBE_SIDE) / 128
    products = depth * (2.2 if value.dtype == "float32" else 1)
    # With a small head, moving the scores between the cube and the vector unit takes longer.
    work = (
        max(2.5 * products, (8 + 3 * depth) / 5) if is_gradient else max(products, (4 + depth) / 5)
    )
    cube = scores * work * _SCORE_CYCLES / (target.cube_cores * target.chip.clock_hz)
    read, written = _traffic(step)
    memory = machine.memory_seconds(target, read, written)
    flops = round((10 if is_gradient else 4) * batch * heads * _QUERY_BLOCK * sum(visits) * head)
    bound = "cube" if cube > memory else "memory"
    timing = Timing(_ATTENTION_SECONDS + max(cube, memory), read + written, bound, flops)
    is_converted = head % CUBE_SIDE or (layout in ("BSND", "BSH") and heads * head > LONGEST_ROW)
    converted = [x for x in step.tensors() if x.dtype == query.dtype and is_converted]
    return with_conversions(timing, converted, target)
