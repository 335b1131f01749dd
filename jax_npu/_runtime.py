"""Chooses between CANN and the simulator, and starts the one chosen.

The choice decides two things only: which libraries are loaded, and the last step of compiling.
"""

from __future__ import annotations

import functools
import hashlib
import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import ascend_simulator
from ascend_simulator import control
from jax_npu import _cann
from jax_npu._settings import Settings
from jax_npu._version import __version__
from pjrt_plugin import _plugin

if TYPE_CHECKING:
    from stablehlo_lowering.target import Target
    from stablehlo_lowering.toolchain import LastStep


@dataclass(frozen=True)
class Runtime:
    """What programs are compiled for. `cann` is None for the simulator; the limit is in bytes."""

    settings: Settings
    cann: _cann.Installation | None
    soc: str
    vector_cores: int
    memory_limit: int

    @functools.cached_property
    def build(self) -> str:
        """Names all the code that makes a program. Only the same build may load one."""
        host = f"CANN {self.cann.version}" if self.cann else "its simulator"
        digest = hashlib.sha256(_wheel_version("ascendnpu-ir").encode())
        root = Path(ascend_simulator.__file__).parents[1]
        for package in ("stablehlo_lowering", "ascend_simulator/assembler"):
            for source in sorted((root / package).rglob("*.py")):
                digest.update(source.read_bytes())
        return f"jax-npu {__version__} ({digest.hexdigest()[:12]}) on {host}"

    @property
    def origin(self) -> str:
        """A serialised program loads only where this is the same."""
        return f"{self.build}, for {self.soc}"

    @property
    def version(self) -> str:
        """JAX's persistent cache tells compiled programs apart by this and the chip's name."""
        without = "".join(f", without {name}" for name in sorted(self.settings.disabled))
        if not self.settings.deterministic:
            without += ", without determinism"
        return f"{self.build}, with {self.memory_limit} bytes{without}"

    @property
    def compiler_target(self) -> str:
        return self.target().chip.compiled_as or self.soc

    def target(self) -> Target:
        from stablehlo_lowering.target import Target

        return Target.of(self.soc, self.vector_cores, self.memory_limit, self.settings.disabled)

    def last_step(self) -> LastStep:
        from stablehlo_lowering import toolchain

        if self.cann:
            return toolchain.Hivmc(self.cann.root)
        return toolchain.Assembler(ascend_simulator.assemble, ascend_simulator.ASSEMBLER_VERSION)


def _wheel_version(name: str) -> str:
    import importlib.metadata

    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return "missing"  # The first compilation says what to do about it.


def choose() -> tuple[bool, str]:
    """Whether to use CANN, and why."""
    asked = os.environ.get("JAX_NPU_RUNTIME")
    if asked in ("cann", "simulator"):
        return asked == "cann", f"JAX_NPU_RUNTIME is {asked}"
    if cards := _cann.cards():
        return True, f"{cards[0]} exists"
    return False, "this machine has no Ascend card"


@functools.cache
def start() -> Runtime:
    """ACL starts once in a process, so later changes to the environment have no effect."""
    settings = _read_settings()
    uses_cann, reason = choose()
    return _start_cann(settings, reason) if uses_cann else _start_simulator(settings)


@functools.cache
def describe(soc: str) -> Runtime:
    """What `start` would give if this machine's devices were of that chip. It opens nothing."""
    from stablehlo_lowering.target.chips import CHIPS

    settings, chip = _read_settings(), CHIPS[soc]
    uses_cann, _ = choose()
    cann = _cann.find_installation() if uses_cann else None
    share = int(settings.memory_share * chip.memory_bytes)
    return Runtime(
        settings, cann, soc, chip.vector_cores, min(share, settings.memory_limit or share)
    )


def _read_settings() -> Settings:
    settings = Settings.from_environment()
    if settings.dump_dir:
        _require_writable("JAX_NPU_DUMP_DIR", settings.dump_dir)
    return settings


def _require_writable(variable: str, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"{variable}: cannot write to {folder}: {error.strerror}") from None


def _open(settings: Settings, cann: _cann.Installation | None) -> Runtime:
    libraries = cann.libraries if cann else [ascend_simulator.library_path()]
    soc, vector_cores, memory_limit = _plugin.open_runtime(
        list(map(str, libraries)),
        settings.memory_limit,
        settings.memory_share,
        settings.deterministic,
        set(settings.disabled),
    )
    return Runtime(settings, cann, soc, vector_cores, memory_limit)


def _start_simulator(settings: Settings) -> Runtime:
    try:
        control.configure(soc=settings.soc, device_count=settings.device_count)
    except ValueError as error:
        if settings.soc in control.socs():
            raise
        raise ValueError(f"JAX_NPU_SOC: {error}") from None
    return _open(settings, None)


def _start_cann(settings: Settings, reason: str) -> Runtime:
    cann = _cann.find_installation()
    if settings.deterministic:
        os.environ.setdefault("HCCL_DETERMINISTIC", "true")
    try:
        runtime = _open(settings, cann)
    except RuntimeError as error:
        raise RuntimeError(
            f"CANN at {cann.root} is needed because {reason}, but cannot start: {error}."
            f" {_cann.REMEDY}"
        ) from None
    if not re.match(r"Ascend910(B\d|_93)", soc := runtime.soc):
        raise RuntimeError(f"jax-npu supports Ascend 910B and 910_93 chips, but this is an {soc}")
    return runtime
