"""Runs `bishengir-compile` and reads what it says."""

import functools
import importlib.metadata
import importlib.util
import os
import re
import signal
import subprocess
from pathlib import Path

from stablehlo_lowering.toolchain.errors import (
    BufferOverflow,
    CompilerFailure,
    CompilerMissing,
    Rejection,
)
from stablehlo_lowering.toolchain.processes import LONGEST_DIAGNOSTIC, Tool

FLAGS = (
    "--enable-hfusion-compile=true",
    "--enable-hivm-compile=true",
    "--enable-triton-kernel-compile=true",
    "--enable-auto-multi-buffer=true",
    "--enable-hivm-graph-sync-solver=false",
    # For mixed kernels. Each default differs between releases, and some idle a vector core.
    "--limit-auto-multi-buffer-only-for-local-buffer=false",
    "--set-workspace-multibuffer=2",
    "--tile-mix-vector-loop=1",
    "--tile-mix-cube-loop=1",
    "--mlir-disable-threading",  # There is already one process for each core.
)
OUTPUT_FLAGS = (
    "--save-temps=.",
    "--mlir-print-op-generic",
    "--disable-symbolication",
    "--hivmc-version=0.2.0",  # From this version on, the IR names the device library to link.
)
PINNED_VERSION = "1.2.0"
REINSTALL = f"run `pip install --force-reinstall ascendnpu-ir=={PINNED_VERSION}`"

_OWN_FLAG = re.compile(r"^// flag: (--\S+)$", re.MULTILINE)
_OVERFLOW = re.compile(r"\b(ub|cbuf|cc) overflow, requires (\d+) bits while (\d+) bits available")
_DIAGNOSTIC = re.compile(r"\berror: (?!Failed to run BiShengHIR|External hivmc)(.*)")
_GAVE_UP_ON_THE_KERNEL = re.compile(r"Failed to run BiShengHIR|LLVM ERROR")
_MACHINE_TROUBLE = re.compile(
    r"No space left on device|Disk quota exceeded|Input/output error|Too many open files"
    r"|Cannot allocate memory|out of memory|bad_alloc|error while loading shared libraries"
)
# Any other signal was sent from outside, as by the kernel when memory runs out.
_CRASHES = (
    signal.SIGSEGV,
    signal.SIGABRT,
    signal.SIGBUS,
    signal.SIGILL,
    signal.SIGFPE,
    signal.SIGTRAP,
)


@functools.cache
def wheel_root() -> Path:
    spec = importlib.util.find_spec("ascendnpuir")
    if spec is None or spec.origin is None:
        raise CompilerMissing(f"Huawei's kernel compiler is not installed: {REINSTALL}")
    return Path(spec.origin).parent


def wheel_executable() -> Path:
    return wheel_root() / "bin" / "bishengir-compile"


@functools.cache
def wheel_version() -> str:
    wheel_root()
    return importlib.metadata.version("ascendnpu-ir")


def _flags_for(text: str) -> list[str]:
    """A kernel may replace any of ours, in comments of the form `// flag: --name=value`."""
    return list({x.partition("=")[0]: x for x in (*FLAGS, *_OWN_FLAG.findall(text))}.values())


def lower(text: str, soc: str, timeout: float) -> str:
    """The kernel's final IR: what `hivmc` takes, in generic form."""
    environment = {
        # With no `hivmc` in sight, the IR is the same on every machine.
        "PATH": os.devnull,
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),
        # A tenth of a short run goes to growing the heap a page at a time.
        "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1:glibc.malloc.top_pad=16777216",
    }
    tool = Tool(wheel_executable(), environment, "module.hivm.opt.mlir", REINSTALL)
    try:
        outcome = tool.run(text, [f"--target={soc}", *_flags_for(text), *OUTPUT_FLAGS], timeout)
    except subprocess.TimeoutExpired:
        raise CompilerFailure(f"{tool.executable} timed out after {timeout:g} s") from None

    status, log = outcome.status, outcome.log
    if _MACHINE_TROUBLE.search(log) or (status < 0 and -status not in _CRASHES):
        raise tool.fault(outcome)
    # Without `hivmc` the status is 1 for good and bad kernels alike.
    if status >= 0 and outcome.product:
        return outcome.product.decode()
    raise _diagnose(status, log) or tool.fault(outcome)


def _diagnose(status: int, log: str) -> Exception | None:
    """What was wrong with the kernel, if the log blames it."""
    # The compiler tries again without double buffering, so the smallest need is the true one.
    if overflows := [(int(need), int(have), x) for x, need, have in _OVERFLOW.findall(log)]:
        needed, available, memory = min(x for x in overflows if x[2] == overflows[-1][2])
        return BufferOverflow(needed // 8, available // 8, memory)
    diagnostics = dict.fromkeys(_DIAGNOSTIC.findall(log))
    detail = ("; ".join(diagnostics) or log.strip() or "no diagnostic")[:LONGEST_DIAGNOSTIC]
    if status < 0:
        return CompilerFailure(f"bishengir-compile crashed ({signal.strsignal(-status)}): {detail}")
    if diagnostics:
        return Rejection(f"bishengir-compile rejected the kernel: {detail}")
    if _GAVE_UP_ON_THE_KERNEL.search(log):
        return CompilerFailure(f"bishengir-compile failed with status {status}: {detail}")
    return None
