"""Chooses the machine that is simulated, and makes it misbehave on request."""

import ctypes
import functools
import importlib.util
import itertools
import os
from pathlib import Path

import ascend_simulator

# In the order of acl/control.h.
FAULTS = (
    "out_of_memory",
    "device_fault",
    "executor_reuse",
    "lost_wait",
    "capture",
    "operator_load",
    "peer_copy",
    "abort",
)


@functools.cache
def library() -> ctypes.CDLL:
    """The simulator's shared library: the same instance that the runtime loads."""
    loaded = ctypes.CDLL(str(ascend_simulator.library_path()))
    loaded.aclGetRecentErrMsg.restype = ctypes.c_char_p
    loaded.ascendSimulatorSocName.restype = ctypes.c_char_p
    loaded.ascendSimulatorCallCount.restype = ctypes.c_uint64
    loaded.ascendSimulatorStallCount.restype = ctypes.c_uint64
    return loaded


def socs() -> tuple[str, ...]:
    """The chips that can be simulated."""
    names = (library().ascendSimulatorSocName(ctypes.c_size_t(i)) for i in itertools.count())
    return tuple(name.decode() for name in itertools.takewhile(bool, names))


def blas_path() -> Path:
    # Importing the package would load the library at once, and expose its symbols to SciPy's copy.
    spec = importlib.util.find_spec("scipy_openblas32")
    if spec is None or spec.origin is None:
        raise ImportError("the simulator needs a BLAS: run `pip install scipy-openblas32`")
    return Path(spec.origin).with_name("lib") / "libscipy_openblas.so"


def configure(
    soc: str = "Ascend910B4",
    device_count: int = 1,
    checking: bool | None = None,
    iteration_limit: int | None = None,
) -> None:
    """Sets up the simulated machine; call it before `aclInit`.

    Checking mode is slower, and finds more that would go wrong on a card. Unless `checking` is
    given, it is on when the environment has ASCEND_SIMULATOR_CHECK=1. A block of a kernel
    faults, as under a card's watchdog, once its loops have gone round `iteration_limit` times.
    """
    if soc not in socs():
        raise ValueError(f"the simulated chip must be one of {', '.join(socs())}, not {soc!r}")
    if checking is None:
        setting = os.environ.get("ASCEND_SIMULATOR_CHECK") or "0"
        if setting not in ("0", "1"):
            raise ValueError(f"ASCEND_SIMULATOR_CHECK must be 0 or 1, not {setting!r}")
        checking = setting == "1"
    if library().ascendSimulatorConfigure(
        soc.encode(),
        ctypes.c_int64(device_count),
        checking,
        ctypes.c_uint64(iteration_limit or 0),
        bytes(blas_path()),
    ):
        raise ValueError(library().aclGetRecentErrMsg().decode())


def inject_fault(kind: str, after: int = 0, count: int = 1) -> None:
    """Lets `after` calls succeed and then fails `count`; a count of 0 calls the fault off.

    "out_of_memory" fails an allocation, or the loading of a kernel. "device_fault" makes a kernel
    fault instead of running, which the next wait on its stream reports. "executor_reuse" refuses
    to make an aclnn executor repeatable. "lost_wait" ignores a stream's wait for an unfinished
    event, as if the caller had forgotten it. "capture" spoils a graph's capture. "operator_load"
    fails an aclnn launch, as when there is no memory for its code. "peer_copy" refuses a copy
    between two devices, and "abort" refuses to abort a stream.
    """
    if kind not in FAULTS:
        raise ValueError(f"the fault must be one of {', '.join(FAULTS)}, not {kind!r}")
    library().ascendSimulatorInjectFault(
        ctypes.c_size_t(FAULTS.index(kind)), ctypes.c_int64(after), ctypes.c_int64(count)
    )


def call_count(function: str | None = None) -> int:
    """How often this process has called one of CANN's functions, such as "aclrtMalloc", or any."""
    return library().ascendSimulatorCallCount(function and function.encode())


def stall_count() -> int:
    """How often `aclrtSynchronizeStream` has had unfinished work to wait for, in checking mode."""
    return library().ascendSimulatorStallCount()
