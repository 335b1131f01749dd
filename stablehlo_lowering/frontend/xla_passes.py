"""Runs HLO passes of the XLA inside jaxlib on a StableHLO module.

jaxlib offers its passes only as parts of a compiler. So the module goes to a private CPU client
with all other passes switched off, and a hook takes the HLO and stops the compilation. No CPU code
is generated, and custom calls that the CPU does not know do no harm.
"""

from __future__ import annotations

import functools
import threading
import uuid
from collections.abc import Sequence

import numpy as np
from jax.errors import JaxRuntimeError
from jax.extend import xla
from jax.extend.mlir import hlo_to_stablehlo
from jaxlib import xla_client
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from stablehlo_lowering.frontend.operations import attribute, find, run_pipeline
from stablehlo_lowering.ir.errors import UnsupportedError

# Naming a pipeline enables all of its passes. The hook's own pass cannot be named, because newer
# jaxlibs append a counter to the name.
_HOOK_PIPELINE = "HLO passes after scheduling"
# XLA would turn other composites, such as chlo.cosh, into operations of its own that we lack.
_DECOMPOSE = "func.func(stablehlo-legalize-composite-to-call{except=chlo.erf,chlo.top_k})"
# The trip through HLO brings back old operations such as stablehlo.dot.
_CLEANUP = "func.func(stablehlo-legalize-deprecated-ops{fail-on-unused=false})"
MARKS = "mhlo.frontend_attributes"  # They stay on an operation through XLA's passes.
_TEMPORARY = "jax_npu_temporary"
# On shardings in the mesh form, the partitioner aborts at some moves from one to another. jaxlib
# has no setter for the flag, and reads it before overrides apply. So this is appended to the
# serialised options, with these field numbers:
# executable_build_options (3) { debug_options (3) { xla_enable_hlo_sharding_v3 (452): false } }
_SHARDINGS_AS_TABLES = bytes.fromhex("1a05 1a03 a01c00")
EMPTY_PROGRAM = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"

# The hook is shown every CPU compilation in the process. Ours have unique names, which are here
# for as long as they last, each with its HLO once that has come.
_awaited: dict[bytes, bytes | None] = {}
_install_lock = threading.Lock()


def decompose_composites(module: ir.Module) -> None:
    """Replaces composites by their formulas, which `run_passes` needs done first."""
    with _install_lock:
        _register_passes()
    run_pipeline(module, _DECOMPOSE)


def run_passes(
    module: ir.Module, passes: Sequence[str], options: xla_client.CompileOptions
) -> bytes:
    """Returns a serialised `HloModuleProto`. Changes the module."""
    with _install_lock:
        _install_hook()
    _guard_divisions(module)
    return _compile(module, passes, options)


def to_stablehlo(proto: bytes) -> ir.Module:
    """Reads what `run_passes` returned into the current context, as JAX would have written it."""
    module = ir.Module.parse(hlo_to_stablehlo(proto))
    run_pipeline(module, _CLEANUP)
    for op in find(module):
        _restore(op)
    return module


def temporary_barrier(value: ir.Value) -> ir.Operation:
    """Gives a copy of which XLA knows nothing. `to_stablehlo` takes the barrier out again."""
    barrier = stablehlo.OptimizationBarrierOp([value]).operation
    # With equal marks, two barriers on one value could be merged.
    barrier.attributes[MARKS] = ir.DictAttr.get({_TEMPORARY: ir.StringAttr.get(uuid.uuid4().hex)})
    return barrier


def _guard_divisions(module: ir.Module) -> None:
    """Keeps XLA from folding an integer division, which by zero kills the process."""
    for op in find(module, "stablehlo.divide", "stablehlo.remainder"):
        dividend = op.operands[0]
        if isinstance(ir.ShapedType(dividend.type).element_type, ir.IntegerType):
            with ir.InsertionPoint(op), op.location:
                op.operands[0] = temporary_barrier(dividend).result


def _restore(op: ir.Operation) -> None:
    attributes = op.attributes
    for layout in "result_layout", "xla_shape":
        if layout in attributes:
            del attributes[layout]
    if "backend_config" in attributes and isinstance(attributes["backend_config"], ir.DictAttr):
        attributes["mhlo.backend_config"] = attributes["backend_config"]
    if op.name == "stablehlo.optimization_barrier" and _TEMPORARY in attribute(op, MARKS, {}):
        op.result.replace_all_uses_with(op.operands[0])


@functools.cache
def cpu_client() -> xla_client.Client:
    """A client that JAX's table of back ends never sees, so JAX_PLATFORMS does not matter."""
    return xla_client.make_cpu_client(num_devices=1)


def _compile(module: ir.Module, passes: Sequence[str], options: xla_client.CompileOptions) -> bytes:
    options = xla_client.CompileOptions.ParseFromString(
        options.SerializeAsString() + _SHARDINGS_AS_TABLES
    )
    # One device stands for all, as nothing runs. A client has at most 2,048, with threads for each.
    client, assignment = cpu_client(), np.zeros((1, options.num_partitions), int)
    options.device_assignment = xla_client.DeviceAssignment.create(assignment)
    # Ask for replica groups as tables: the mesh form loses its device order on the way back.
    options.env_option_overrides = [("xla_enable_rgv3_materialization", False)]
    debug_options = options.executable_build_options.debug_options
    if debug_options.xla_disable_hlo_passes:  # XLA aborts when both lists are set.
        raise UnsupportedError("jax-npu cannot compile this program under xla_disable_hlo_passes")
    debug_options.xla_enable_hlo_passes_only = ",".join((*passes, _HOOK_PIPELINE))

    tag = f"jax_npu_{uuid.uuid4().hex}".encode()
    module.operation.attributes["sym_name"] = ir.StringAttr.get(tag)
    _awaited[tag] = None
    try:
        client.compile_and_load(module, xla_client.DeviceList(tuple(client.devices())), options)
    except JaxRuntimeError:
        if (proto := _awaited[tag]) is None:
            raise
        return proto
    finally:
        del _awaited[tag]
    raise UnsupportedError("jax-npu cannot reach the HLO passes of this jaxlib")


def _capture(proto: bytes) -> None:
    """Keeps our modules and stops their compilation; leaves all others as they are."""
    for tag in list(_awaited):
        if tag in proto:
            _awaited[tag] = proto
            raise RuntimeError("stopped before code generation")


_register_passes = functools.cache(stablehlo.register_stablehlo_passes)


@functools.cache
def _install_hook() -> None:
    """The hook stays for good: clearing one while another thread compiles for the CPU crashes."""
    xla.register_hlo_module_transformation(
        _capture, name="jax_npu", stage=xla.PipelineStage.POST_SCHEDULER, platforms="cpu"
    )
    # Try it on an empty program first: a real one that is not stopped aborts the process.
    _compile(ir.Module.parse(EMPTY_PROGRAM), (), xla_client.CompileOptions())
