"""Reads what `PJRT_Client_Compile` receives into the StableHLO module that one device runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.mlir import deserialize_portable_artifact
from jax.interpreters.mlir import make_ir_context
from jaxlib import xla_client
from jaxlib.mlir import ir

from stablehlo_lowering.frontend.operations import attribute, find
from stablehlo_lowering.frontend.options import allows_excess_precision, check_options
from stablehlo_lowering.frontend.partition import partition
from stablehlo_lowering.ir.errors import UnsupportedError

Marks = Sequence[Mapping[str, Any]]  # The attributes of each argument, or of each result.


@dataclass(frozen=True)
class Source:
    """A per-device module, and what its caller expects of the arguments and results of `main`.

    `aliases` holds the (result, argument) pairs that JAX chose among the `donated` arguments.
    Shardings are serialised `OpSharding`s, and are absent from a program for one device.
    """

    name: str
    module: ir.Module
    donated: tuple[int, ...]
    aliases: tuple[tuple[int, int], ...]
    allows_excess_precision: bool
    host_arguments: tuple[int, ...]  # The positions of those in host memory.
    host_results: tuple[int, ...]
    partitions: int = 1
    argument_shardings: tuple[bytes, ...] | None = None
    result_shardings: tuple[bytes, ...] | None = None


def read_module(code: bytes, options: bytes) -> Source:
    """Takes a portable StableHLO artifact and a serialised `CompileOptionsProto`."""
    parsed = xla_client.CompileOptions.ParseFromString(options)
    if parsed.num_replicas > 1:
        raise UnsupportedError(
            f"jax-npu runs partitions, not {parsed.num_replicas} replicas;"
            " use jax.jit, jax.shard_map or jax.pmap"
        )
    check_options(parsed)
    with make_ir_context() as context:
        module = deserialize_portable_artifact(code, context)
        main = ir.SymbolTable(module.operation)["main"].operation
        # Partitioning loses the marks on arguments and results.
        arguments, results = (attribute(main, name, ()) for name in ("arg_attrs", "res_attrs"))
        source = Source(
            attribute(module.operation, "sym_name", "main"),
            module,
            *_donation(arguments),
            allows_excess_precision(parsed),
            _on_host(arguments),
            _on_host(results),
        )
        _name_transfers(module)
        if parsed.num_partitions <= 1:
            return source
        module, taken, given = partition(module, parsed)
        return replace(
            source,
            module=module,
            partitions=parsed.num_partitions,
            argument_shardings=taken,
            result_shardings=given,
        )


def _is_host_kind(memory_kind: str) -> bool:
    return memory_kind.endswith("host")


def _name_transfers(module: ir.Module) -> None:
    """Turns JAX's mark on an array that changes memory into the call that XLA can partition."""
    for op in find(module, "stablehlo.custom_call"):
        if attribute(op, "call_target_name") == "annotate_device_placement":
            kind = attribute(op, "mhlo.frontend_attributes")["_xla_buffer_placement"]
            name = "MoveToHost" if _is_host_kind(kind) else "MoveToDevice"
            op.attributes["call_target_name"] = ir.StringAttr.get(name)
            op.attributes["has_side_effect"] = ir.BoolAttr.get(False)


def _on_host(arrays: Marks) -> tuple[int, ...]:
    kinds = (marks.get("mhlo.memory_kind", "device") for marks in arrays)
    return tuple(position for position, kind in enumerate(kinds) if _is_host_kind(kind))


def _donation(arguments: Marks) -> tuple[tuple[int, ...], tuple[tuple[int, int], ...]]:
    donated, aliases = [], []
    for index, marks in enumerate(arguments):
        if "tf.aliasing_output" in marks:
            aliases.append((marks["tf.aliasing_output"], index))
        if "tf.aliasing_output" in marks or "jax.buffer_donor" in marks:
            donated.append(index)
    return tuple(donated), tuple(aliases)
