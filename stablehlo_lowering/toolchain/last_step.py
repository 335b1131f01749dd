"""The step that differs between a card and the simulator: making a binary of the final IR."""

import os
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from stablehlo_lowering.toolchain import bishengir
from stablehlo_lowering.toolchain.errors import CompilerMissing, ToolchainFault
from stablehlo_lowering.toolchain.processes import Tool


class LastStep(Protocol):
    @property
    def version(self) -> int | str:
        """Changes whenever the binaries would."""

    def finish(self, final_ir: str, timeout: float) -> bytes:
        """The binary of final IR, in generic form, that has passed `final_ir.check`."""


@dataclass(frozen=True)
class Assembler:
    """Hands the final IR to a function."""

    assemble: Callable[[str], bytes]
    version: int | str

    def finish(self, final_ir: str, timeout: float) -> bytes:
        return self.assemble(final_ir)


class Hivmc:
    """Hands the final IR to the `hivmc` of a CANN installation, which runs `bisheng` and `ld.lld`.

    CANN's own `bishengir-compile` is never used, since each release gets other kernels wrong. Nor
    is its device library, whose routines take other arguments: the IR names the one to link.
    """

    _FOLDERS = ("tools/bishengir/bin", "compiler/bishengir/bin", "bin")
    _BACK_END_FOLDER = "tools/bisheng_compiler/bin"
    # What the pinned compiler itself passes to a `hivmc` of any version. With `--target`, newer
    # ones would take the passes of another chip.
    _FLAGS = (
        "--enable-triton-kernel-compile=true",
        "--enable-static-bare-ptr=true",
        "--enable-bin-relocation=true",
    )
    _REMEDY = "install the whole CANN toolkit, and source its set_env.sh"
    _LINK_REMEDY = (
        f"{_REMEDY}. If it is whole, this release cannot link the kernels of ascendnpu-ir"
        f" {bishengir.PINNED_VERSION}: use CANN 9.1, whose tools are of that release"
    )

    def __init__(self, cann_root: Path) -> None:
        self._root = cann_root.absolute()

    @property
    def executable(self) -> Path:
        folders = os.pathsep.join(str(self._root / folder) for folder in self._FOLDERS)
        if found := shutil.which("hivmc", path=folders):
            return Path(found)
        raise CompilerMissing(f"CANN at {self._root} has no hivmc: {self._REMEDY}")

    @property
    def version(self) -> str:
        file = self.executable.resolve()
        return repr((self._FLAGS, str(file), file.stat().st_size, file.stat().st_mtime_ns))

    def finish(self, final_ir: str, timeout: float) -> bytes:
        if (installed := bishengir.wheel_version()) != bishengir.PINNED_VERSION:
            raise CompilerMissing(
                f"Kernels for a card are only proved with ascendnpu-ir {bishengir.PINNED_VERSION},"
                f" but {installed} is installed: {bishengir.REINSTALL}"
            )
        tool = Tool(self.executable, self._environment(), "kernel.o", self._LINK_REMEDY)
        try:
            outcome = tool.run(final_ir, self._FLAGS, timeout)
        except subprocess.TimeoutExpired:
            raise ToolchainFault(f"{tool.executable} timed out after {timeout:g} s") from None
        # A link that fails leaves its input behind, under the product's name.
        if outcome.status != 0 or not outcome.product:
            raise tool.fault(outcome)
        return outcome.product

    def _environment(self) -> dict[str, str]:
        folders = [str(self._root / folder) for folder in self._FOLDERS]
        environment = {**os.environ, "PATH": os.pathsep.join([*folders, *os.get_exec_path()])}
        # Where `hivmc` looks for `bisheng` and `ld.lld`, before it tries the PATH.
        if (back_end := self._root / self._BACK_END_FOLDER).is_dir():
            environment.setdefault("BISHENG_INSTALL_PATH", str(back_end))
        return environment
