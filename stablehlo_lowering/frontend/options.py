"""The `compiler_options` of `jax.jit`."""

from __future__ import annotations

import os
import re

from jax.errors import JaxRuntimeError
from jaxlib import xla_client

from stablehlo_lowering.frontend.xla_passes import EMPTY_PROGRAM, cpu_client
from stablehlo_lowering.ir.errors import OptionError

_EXCESS_PRECISION = "xla_allow_excess_precision"  # The only compiler option that has an effect.
_END_OF_OPTIONS = "jax_npu_end_of_options"


def check_options(options: xla_client.CompileOptions) -> None:
    """Has the XLA inside jaxlib judge each name and value, as it does for the CPU.

    XLA reads options only when it compiles, in order, and stops at the first bad one. So a made-up
    option goes last: if XLA gets that far the others are good, and nothing is compiled with them.
    """
    if not options.env_option_overrides:
        return
    trial, client = xla_client.CompileOptions(), cpu_client()
    trial.env_option_overrides = [*options.env_option_overrides, (_END_OF_OPTIONS, True)]
    try:
        client.compile_and_load(
            EMPTY_PROGRAM, xla_client.DeviceList(tuple(client.devices())), trial
        )
    except JaxRuntimeError as error:
        if _END_OF_OPTIONS not in str(error):
            raise OptionError(str(error).removeprefix("INVALID_ARGUMENT: ")) from None


def allows_excess_precision(options: xla_client.CompileOptions) -> bool:
    """The option given to `jit`, or else the same in XLA_FLAGS, which jaxlib does not pass on."""
    in_flags = re.findall(rf"--{_EXCESS_PRECISION}=(\w+)", os.environ.get("XLA_FLAGS", ""))
    default = in_flags[-1] if in_flags else True
    value = dict(options.env_option_overrides).get(_EXCESS_PRECISION, default)
    return str(value).lower() not in ("false", "0")
