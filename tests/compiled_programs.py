"""Looks inside what the compiler makes of a function."""

from unittest import mock

import jax
import numpy as np

import stablehlo_lowering
from stablehlo_lowering import program
from stablehlo_lowering.program.serialization import deserialize, serialize
from stablehlo_lowering.toolchain import KernelCompiler


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def program_of(function, *arguments, **options):
    found = []

    def record(*request):
        found.append(stablehlo_lowering.pipeline.compile_module(*request))
        return found[-1]

    placed = jax.device_put(arguments, jax.devices("npu")[0])
    lowered = jax.jit(lambda *xs: function(*xs), keep_unused=True, **options).lower(*placed)
    with mock.patch.object(stablehlo_lowering, "compile_module", record):
        lowered.compile()
    assert deserialize(serialize(found[0], b"", ""), "") == (found[0], b"")  # Reading validates.
    return found[0]


def modelled_seconds(function, *arguments):
    return sum(row.seconds for row in program_of(function, *arguments).cost.rows)


def kernel_texts(function, *arguments):
    """What Huawei's compiler is given."""
    with mock.patch.object(
        KernelCompiler, "submit", autospec=True, side_effect=KernelCompiler.submit
    ) as submit:
        program_of(function, *arguments)
    return list(dict.fromkeys(call.args[1] for call in submit.call_args_list))


def steps_of(found, kind):
    return [step for step in program.walk(found.steps) if isinstance(step, kind)]
