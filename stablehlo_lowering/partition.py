"""Partitions a sharded module with the SPMD partitioner inside jaxlib.

jaxlib offers the partitioner only as part of a compiler. So the module goes to a private CPU client
with all other passes switched off, and a hook takes the per-device HLO and stops the compilation.
No CPU code is generated, and custom calls that the CPU does not know do no harm.
"""

from __future__ import annotations

import functools
import re
import threading
import uuid
from collections.abc import Iterable

import numpy as np
from jax.errors import JaxRuntimeError
from jax.extend import xla
from jax.extend.mlir import hlo_to_stablehlo
from jaxlib import xla_client
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import stablehlo

from stablehlo_lowering.errors import UnsupportedError

# Naming a pipeline enables all of its passes. The hook runs in the last one; its own pass cannot be
# named, because newer jaxlibs append a counter to the name.
_PASSES = "spmd-partitioner,spmd-cleanup,cpu-all-reduce-combiner,HLO passes after scheduling"
# The trip through HLO brings back old operations such as stablehlo.dot.
_CLEANUP = "builtin.module(func.func(stablehlo-legalize-deprecated-ops{fail-on-unused=false}))"
_ACROSS_PARTITIONS = ("stablehlo.all_to_all", "stablehlo.collective_broadcast")
_EMPTY = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"

# The hook sees every CPU compilation in the process; a unique name singles ours out.
_TAG = re.compile(rb"partition_[0-9a-f]{32}")
_captured: dict[bytes, bytes] = {}
_install_lock = threading.Lock()


def partition(
    module: ir.Module, options: xla_client.CompileOptions
) -> tuple[ir.Module, tuple[bytes, ...], tuple[bytes, ...]]:
    """The module that each device runs, and the shardings of its arguments and of its results.

    In that module, the `replica_groups` of every collective list partition ids.
    """
    with _install_lock:
        _install_hook()
    proto = _run_passes(module, options)
    local = ir.Module.parse(hlo_to_stablehlo(proto))
    passmanager.PassManager.parse(_CLEANUP).run(local.operation)
    local.operation.walk(lambda op: _tidy(op, options.num_partitions))

    hlo = xla_client.hlo.HloModule.from_serialized_hlo_module_proto(proto)
    output = hlo.spmd_output_sharding
    is_tuple = output.type == xla_client.OpSharding.Type.TUPLE
    results = output.tuple_shardings if is_tuple else [output]
    count = len(ir.SymbolTable(module.operation)["main"].type.results)  # () has one sharding too.
    return local, _serialized(hlo.spmd_parameters_shardings or ()), _serialized(results)[:count]


def _serialized(shardings: Iterable[xla_client.OpSharding]) -> tuple[bytes, ...]:
    return tuple(sharding.SerializeToString() for sharding in shardings)


def _tidy(op: ir.Operation, partitions: int) -> ir.WalkResult:
    """Drops XLA's layouts, and resolves StableHLO's four ways to read `replica_groups`."""
    attributes = op.attributes
    for name in "result_layout", "xla_shape":
        if name in attributes:
            del attributes[name]
    if "replica_groups" in attributes:
        everyone = np.arange(partitions, dtype=np.int64)
        lists_partitions = "use_global_device_ids" in attributes or op.name in _ACROSS_PARTITIONS
        if "channel_handle" not in attributes:  # Across replicas, of which there is one.
            attributes["replica_groups"] = ir.DenseElementsAttr.get(everyone.reshape(-1, 1))
        elif not lists_partitions or 0 in attributes["replica_groups"].type.shape:
            attributes["replica_groups"] = ir.DenseElementsAttr.get(everyone.reshape(1, -1))
    return ir.WalkResult.ADVANCE


@functools.cache
def _cpu_client(devices: int) -> xla_client.Client:
    """A client that JAX's table of back ends never sees, so JAX_PLATFORMS does not matter."""
    return xla_client.make_cpu_client(num_devices=devices)


def _run_passes(module: ir.Module, options: xla_client.CompileOptions) -> bytes:
    """Returns a serialised `HloModuleProto`."""
    client = _cpu_client(options.num_partitions)
    assignment = np.arange(options.num_partitions)[None]
    options.device_assignment = xla_client.DeviceAssignment.create(assignment)
    # Ask for replica groups as tables: the mesh form loses its device order on the way back.
    options.env_option_overrides = [("xla_enable_rgv3_materialization", False)]
    debug_options = options.executable_build_options.debug_options
    if debug_options.xla_disable_hlo_passes:  # XLA aborts when both lists are set.
        raise UnsupportedError("jax-npu cannot partition a program under xla_disable_hlo_passes")
    debug_options.xla_enable_hlo_passes_only = _PASSES

    tag = f"partition_{uuid.uuid4().hex}"
    module.operation.attributes["sym_name"] = ir.StringAttr.get(tag)
    try:
        client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)
    except JaxRuntimeError:
        if tag.encode() not in _captured:
            raise
        return _captured.pop(tag.encode())
    raise UnsupportedError("jax-npu cannot reach the partitioner of this jaxlib")


def _capture(proto: bytes) -> None:
    """Keeps our modules and stops their compilation; lets all others through."""
    if tag := _TAG.search(proto):
        _captured[tag.group()] = proto
        raise RuntimeError("stopped before code generation")


@functools.cache
def _install_hook() -> None:
    """For good: clearing a hook while another thread compiles for the CPU crashes."""
    stablehlo.register_stablehlo_passes()
    xla.register_hlo_module_transformation(
        _capture, name="npu_partition", stage=xla.PipelineStage.POST_SCHEDULER, platforms="cpu"
    )
    # Try it on an empty program first: a real one that is not stopped aborts the process.
    _run_passes(ir.Module.parse(_EMPTY), xla_client.CompileOptions())
