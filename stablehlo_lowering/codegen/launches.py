"""Writes the kernel of each piece of work, and another if the vendor's compiler refuses it."""

from __future__ import annotations

import logging
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

from stablehlo_lowering.codegen.source import KernelSource
from stablehlo_lowering.codegen.writer import write_kernel
from stablehlo_lowering.ir.kernel import Array
from stablehlo_lowering.ir.sizes import ceil_power
from stablehlo_lowering.kernels.fused import emitters
from stablehlo_lowering.kernels.fused.tiling import best_tile
from stablehlo_lowering.schedule.batching import Likeness
from stablehlo_lowering.schedule.work import Batch, Compute, Plan, Work
from stablehlo_lowering.target import Target
from stablehlo_lowering.tiles import KernelBuilder, elementwise

logger = logging.getLogger(__name__)

_SMALLEST_BUFFER = 1024


@dataclass(frozen=True)
class Config:
    """One way to write a kernel: for how much of the buffer, and by which of the emitters."""

    buffer_bytes: int
    emitter: int = 0
    may_batch: bool = True


@dataclass(frozen=True)
class KernelCall:
    """A kernel's text, and its launch. An argument is a `Scalar`, a `Counter` or a `Storage`."""

    source: KernelSource
    arguments: tuple[Hashable, ...]
    blocks: int
    config: Config


Calls = Mapping[Work, KernelCall]


def write_kernels(plan: Plan, target: Target) -> dict[Work, KernelCall]:
    computes = (x for x in plan.walk() if isinstance(x, Compute))
    return {
        work: _write(work, target, Config(target.buffer_bytes))
        for work in computes
        if work.task.body is not None or work.task.op.name == "kernel"
    }


def likenesses(calls: Calls) -> dict[Work, Likeness]:
    return {
        work: Likeness(call.source, len(call.arguments))
        for work, call in calls.items()
        if call.config.may_batch and not call.source.uses_cube
    }


def kernel_sources(plan: Plan, calls: Calls) -> dict[Work, KernelSource]:
    """Batches have a power of two of argument sets, so that there are few variants to compile."""
    sources: dict[Work, KernelSource] = {}
    for work in plan.walk():
        if isinstance(work, Batch):
            sources[work] = replace(calls[work.parts[0]].source, sets=ceil_power(len(work.parts)))
        elif work in calls:
            sources[work] = calls[work].source
    return sources


def rewrite_refused(
    work: Work, calls: Calls, target: Target, error: Exception, *, overflowed: bool
) -> dict[Work, KernelCall]:
    """Shrinks the tiles after an overflow. Otherwise stops batching, or takes the next emitter."""
    if isinstance(work, Batch) and not overflowed:
        unbatched = replace(calls[work.parts[0]].config, may_batch=False)
        return {x: replace(calls[x], config=unbatched) for x in work.parts}
    parts = work.parts if isinstance(work, Batch) else (work,)
    assert all(isinstance(x, Compute) for x in parts)
    return {
        x: _rewritten(x, calls[x], target, error, overflowed)
        for x in parts
        if isinstance(x, Compute)
    }


def _rewritten(
    work: Compute, refused: KernelCall, target: Target, error: Exception, overflowed: bool
) -> KernelCall:
    config, name = refused.config, refused.source.name
    if overflowed and refused.source.kind == "pallas":  # Its tiles are the user's to choose.
        raise work.task.op.unsupported(f"{error}; give this Pallas kernel smaller blocks")
    while overflowed and config.buffer_bytes > _SMALLEST_BUFFER:
        config = replace(config, buffer_bytes=config.buffer_bytes * 2 // 3)
        if (call := _write(work, target, config)).source != refused.source:
            return call
    if work.task.body is None or config.emitter + 1 == len(emitters.emitters_for(work.task.tile)):
        raise work.task.op.unsupported(f"Huawei's compiler failed on {name}: {error}")
    logger.warning("Huawei's compiler failed on %s, so it runs slowly: %s", name, error)
    return _write(work, target, Config(target.buffer_bytes, config.emitter + 1))


def _write(work: Compute, target: Target, config: Config) -> KernelCall:
    k, kind = _build(work, target, config)
    # On a long kernel, the vendor compiler takes many seconds to find that it overflows.
    constant_bytes, whole = sum(k.writer.constant_tiles.values()), target.buffer_bytes
    if config.buffer_bytes == whole and constant_bytes > whole // 4:
        config = replace(config, buffer_bytes=max(whole - constant_bytes, whole // 4))
        k, kind = _build(work, target, config)
    code = k.finish(kind)
    arguments = tuple(x.key if isinstance(x, Array) else x for x in code.arguments)
    return KernelCall(write_kernel(code), arguments, code.blocks, config)


def _build(work: Compute, target: Target, config: Config) -> tuple[KernelBuilder, str]:
    task, k = work.task, KernelBuilder(replace(target, buffer_bytes=config.buffer_bytes))
    if task.body is None:
        values = (*task.op.in_place_operands, *task.op.results)
        buffers = [k.buffer(work.places[x], elementwise.storage(x.dtype)) for x in values]
        task.op["design"].write(k, *buffers)
        return k, task.op["design"].name
    tile = task.tile if k.target == target else best_tile(task.body, k.target)[0]
    emitter = emitters.emitters_for(tile)[config.emitter]
    emitter(k, task.body, tile, work.places, work.loop_depth).write()
    return k, emitter.kind
