"""Runs one of Huawei's tools on one file, in a folder of its own."""

import os
import signal
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from stablehlo_lowering.toolchain.errors import CompilerMissing, ToolchainFault

LONGEST_DIAGNOSTIC = 2000
_LONGEST_LINE = 300


@dataclass(frozen=True)
class Outcome:
    """`product` is empty if the tool did not write it. A negative `status` is a signal."""

    status: int
    log: str
    product: bytes


@dataclass(frozen=True)
class Tool:
    """A program that writes the file named `product`. `remedy` says how to mend it."""

    executable: Path
    environment: Mapping[str, str]
    product: str
    remedy: str

    def run(self, text: str, flags: Sequence[str], timeout: float) -> Outcome:
        """Runs the tool on the text. Raises `subprocess.TimeoutExpired` after so many seconds."""
        try:
            with tempfile.TemporaryDirectory(prefix="jax-npu-") as folder:
                Path(folder, "kernel.mlir").write_text(text, "utf-8")
                arguments = ["kernel.mlir", *flags, "-o", "kernel.o"]
                status, log = self._communicate(arguments, folder, timeout)
                product = Path(folder, self.product)
                return Outcome(status, log, product.read_bytes() if product.exists() else b"")
        except OSError as error:
            raise ToolchainFault(f"{self.executable.name} could not be run: {error}") from error

    def _communicate(self, arguments: list[str], folder: str, timeout: float) -> tuple[int, str]:
        try:
            process = subprocess.Popen(
                [self.executable, *arguments],
                cwd=folder,
                env={**self.environment, "TMPDIR": folder},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=0,  # So that a time-out also ends the programs that it started.
            )
        except (FileNotFoundError, PermissionError) as error:
            raise CompilerMissing(
                f"Huawei's kernel compiler {self.executable} cannot be started "
                f"({error.strerror}): {self.remedy}"
            ) from None
        with process:
            try:
                log, _ = process.communicate(timeout=timeout)
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                raise
        return process.returncode, log.decode(errors="replace")

    def fault(self, outcome: Outcome) -> ToolchainFault:
        """The error for a failure that is not the kernel's."""
        # Each tool words its errors differently, so no line is dropped. But a dump of IR may be
        # long, so those that speak of an error go first.
        lines = sorted(outcome.log.strip().splitlines(), key=lambda x: "error" not in x.lower())
        detail = "\n".join(dict.fromkeys(line[:_LONGEST_LINE] for line in lines))
        ending = (
            f"was stopped ({signal.strsignal(-outcome.status)})"
            if outcome.status < 0
            else f"ended with status {outcome.status}"
        )
        return ToolchainFault(
            f"{self.executable} {ending} and made no usable {self.product}: "
            f"{detail[:LONGEST_DIAGNOSTIC] or 'no diagnostic'}\n"
            f"If the machine has memory and disk space to spare, {self.remedy}"
        )
