"""The chip that a program is compiled for."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """`soc` is CANN's name for the chip; `buffer_bytes` is one vector core's on-chip buffer."""

    soc: str = "Ascend910B4"
    vector_cores: int = 40
    buffer_bytes: int = 192 * 1024
