"""The platform's name, and the one way in which JAX's own functions are replaced."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jax_npu._version import __version__

PLATFORM = "npu"

Function = Callable[..., Any]


@contextlib.contextmanager
def reliance_on_jax() -> Iterator[None]:
    """Turns a private name of JAX's that is gone, or has changed, into one clear error."""
    try:
        yield
    except (ImportError, AttributeError, KeyError, TypeError) as error:
        raise RuntimeError(
            f"jax-npu {__version__} does not work with jax {jax.__version__}, whose internals have"
            f" changed: {error}. Upgrade jax-npu, or install an earlier jax"
        ) from error


def require(owner: Any, name: str, *parameters: str) -> None:
    """Checks now for something of JAX's that is used only later."""
    found = getattr(owner, name)
    for parameter in parameters:
        if parameter not in inspect.signature(found).parameters:
            raise TypeError(f"{owner.__name__}.{name} has no parameter {parameter!r}")


class Patch:
    """Replaces a function or property of JAX's, for the calls that concern the npu.

    Making a patch checks that it fits, and changes nothing. Once it is installed, `when` is asked
    about each call's first argument. If it says no, the call goes to JAX's function as it came.

    `replacement` takes JAX's function, and then the same parameters under the same names. It may
    end in `*args` for those that it only passes on.
    """

    def __init__(
        self, owner: Any, name: str, replacement: Function, *, when: Callable[[Any], bool]
    ) -> None:
        self._owner, self._name, self._replacement, self._when = owner, name, replacement, when
        self._is_installed = False
        self._parameters = list(inspect.signature(replacement).parameters.values())[1:]
        self._check_parameters()

    def install(self) -> None:
        if self._is_installed:
            return
        original, replacement, when = self._original(), self._replacement, self._when
        first = self._parameters[0].name

        @functools.wraps(original, assigned=("__doc__",), updated=())
        def patched(*args: Any, **kwargs: Any) -> Any:
            if when(args[0] if args else kwargs[first]):
                return replacement(original, *args, **kwargs)
            return original(*args, **kwargs)

        is_property = isinstance(getattr(self._owner, self._name), property)
        setattr(self._owner, self._name, property(patched) if is_property else patched)
        self._is_installed = True

    def _original(self) -> Any:
        found = getattr(self._owner, self._name)
        return found.fget if isinstance(found, property) else found

    def _check_parameters(self) -> None:
        original = self._original()
        if callable(original) and not inspect.isfunction(inspect.unwrap(original)):
            return  # A function in C++ does not tell its parameters.
        found = list(inspect.signature(original).parameters)
        expected: list[str] = []
        for parameter in self._parameters:
            if parameter.kind is parameter.VAR_POSITIONAL:
                found = found[: len(expected)]
                break
            expected.append(parameter.name)
        if found != expected:
            raise TypeError(
                f"{self._owner.__name__}.{self._name} takes ({', '.join(found)}),"
                f" not ({', '.join(expected)})"
            )
