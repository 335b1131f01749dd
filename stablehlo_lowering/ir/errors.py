"""The errors that users see when a program cannot be compiled."""


class UnsupportedError(Exception):
    """The program holds an operation, or a form of one, that cannot run on the chip."""


class LimitError(Exception):
    """The program is past a stated limit."""


class OptionError(Exception):
    """A compiler option is one that XLA does not know, or has a value that it cannot take."""


class InvalidKernel(Exception):
    """A kernel's code breaks a rule of the kernel IR, which is a fault of this compiler."""
