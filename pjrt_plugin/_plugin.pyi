def open_runtime(libraries: list[str], memory_limit: int | None, /) -> tuple[str, int]:
    """Starts ACL, once in a process. Returns the chip's name and its number of vector cores."""

def install_compiler(compiler: object, /) -> None:
    """Sets the `jax_npu._compilation.Compiler` that PJRT's compile calls go to."""

def close() -> None:
    """Keeps the runtime's threads out of Python from now on."""
