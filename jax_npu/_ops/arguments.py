"""How the public functions take their arguments: tracing, checks and types."""

import functools
import inspect
import numbers
import os
from collections.abc import Callable, Hashable, Iterable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import source_info_util
from jax.typing import ArrayLike, DTypeLike

from jax_npu._ops.explicit_sharding import ResultModels, call_with_any_sharding

# Errors and profiles then point at the caller's line, not at one of ours.
source_info_util.register_exclusion(f"{Path(__file__).parents[1]}{os.sep}")

P = ParamSpec("P")
R = TypeVar("R")

_STATIC_TYPES = (str, bool, int, float, tuple)

# The type is part of the key because 1, 1.0 and True are equal, yet not equally valid.
Options = tuple[tuple[str, type, Hashable], ...]


def is_hashable(value: Any) -> bool:
    """Unlike `isinstance(value, Hashable)`, it looks inside tuples."""
    try:
        hash(value)
    except TypeError:
        return False
    return True


def split_options(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], Options]:
    """Separates the arrays, which are traced, from the options, which are static."""
    arrays, options = {}, []
    for name, value in arguments.items():
        if isinstance(value, np.bool_ | np.number):
            value = value.item()
        if callable(value) and not is_hashable(value):
            value = functools.partial(value)  # It may have changed, so each call traces it anew.
        if (
            value is None
            or callable(value)
            or (isinstance(value, _STATIC_TYPES) and is_hashable(value))
        ):
            options.append((name, type(value), value))
        else:
            arrays[name] = value
    return arrays, tuple(options)


def join_options(arrays: Mapping[str, Any], options: Options) -> dict[str, Any]:
    return {**arrays, **{name: value for name, _, value in options}}


def compiled(
    result_models: ResultModels, *, remat: bool = False, indices: Iterable[str] = ()
) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Jits a function over its array arguments, so that an eager call is one fused program.

    `result_models` says how its results are sharded, if types carry shardings. With `remat`,
    differentiation saves only those arguments, in their own types. The arguments named in
    `indices` hold positions, not quantities.
    """
    return lambda function: _compiled(function, result_models, remat, indices)


def _compiled(
    function: Callable[P, R], result_models: ResultModels, remat: bool, indices: Iterable[str]
) -> Callable[P, R]:
    signature = inspect.signature(function)

    @functools.wraps(function, assigned=("__name__",))
    def call(arrays: dict[str, Array], options: Options) -> R:
        body: Callable[..., R] = function
        return call_with_any_sharding(
            lambda arrays: body(**join_options(arrays, options)),
            arrays,
            lambda: result_models(join_options(arrays, options)),
        )

    del call.__wrapped__  # Or JAX would read the signature of `function`.
    staged = jax.checkpoint(call, prevent_cse=False, static_argnums=(1,)) if remat else call
    jitted = jax.jit(staged, static_argnums=1)

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        given = signature.bind(*args, **kwargs).arguments
        given |= {name: _without_wrapping(given[name], is_index=True) for name in indices}
        arrays, options = split_options(given)
        arrays = {name: _traceable(name, x) for name, x in arrays.items()}
        return jitted(arrays, options)

    return wrapper


def _traceable(name: str, value: Any) -> ArrayLike:
    value = _without_wrapping(value, is_index=False)
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        return value  # jit moves it straight to the device of the other arguments.
    return real(name, value)


def _without_wrapping(value: Any, is_index: bool) -> Any:
    """Keeps JAX from dropping the high bits of integers that are on the host.

    An index that is too large becomes the largest, which is as far out of range, and any other
    integer becomes a float.
    """
    if any(isinstance(leaf, Array) for leaf in jax.tree.leaves(value)):
        return value
    try:
        array = np.asarray(value)
    except ValueError:  # It is ragged, which the caller reports.
        return value
    if array.dtype.kind not in "iu" or array.dtype.itemsize < 8 or not array.size:
        return value
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(np.int64))
    if limits.min <= int(array.min()) and int(array.max()) <= limits.max:
        return value
    if not is_index:
        return array.astype(float)
    lowest = limits.min if array.dtype.kind == "i" else 0
    return array.clip(lowest, limits.max).astype(limits.dtype)


def real(name: str, value: Any) -> Array:
    """Returns `value` as an array of booleans, integers or floats."""
    try:
        array = jnp.asarray(_without_wrapping(value, is_index=False))
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must be a numeric array, got {type(value).__name__}") from error
    if jnp.iscomplexobj(array):
        raise TypeError(f"{name} must be real, got {array.dtype}")
    return array


def floating(name: str, value: Any) -> Array:
    array = real(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating):
        raise TypeError(f"{name} must have a floating-point type, got {array.dtype}")
    return array


def integer(name: str, value: Any) -> Array:
    """Returns `value` as an array of signed integers of at least 32 bits."""
    array = real(name, _without_wrapping(value, is_index=True))
    if array.size != 0 and not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer type, got {array.dtype}")
    signed = array.astype(int if array.dtype.itemsize == 8 else jnp.int32)
    if jnp.issubdtype(array.dtype, jnp.unsignedinteger):
        return jnp.where(signed < 0, jnp.iinfo(signed.dtype).max, signed)
    return signed


def static_number(name: str, value: Any) -> float:
    """Checks an option that decides which code is generated, and so cannot be traced."""
    if isinstance(value, Array | np.ndarray):
        raise TypeError(f"{name} cannot be an array or traced; under jax.jit, make it static")
    if not isinstance(value, int | float | np.bool_ | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, got {value!r}")
    return float(value)


def static_integer(name: str, value: Any) -> int:
    static_number(name, value)
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    return int(value)


def flag(name: str, value: Any) -> bool:
    """Checks a switch, which like a static number cannot be traced."""
    return bool(static_number(name, value))


def scalar(
    name: str,
    value: Any,
    like: Array,
    must_be: str = "a number",
    holds: Callable[[Any], bool] = lambda value: True,
) -> Array:
    """Returns an option in the type of `like`. Its range is checked unless it is traced."""
    if isinstance(value, numbers.Real) and not holds(value):
        raise ValueError(f"{name} must be {must_be}, got {value}")
    array = real(name, value)
    expect_shape(name, array, ())
    return array.astype(like.dtype)


def expect_shape(name: str, array: Array, *shapes: tuple[int, ...]) -> None:
    if array.shape not in shapes:
        wanted = " or ".join(map(str, dict.fromkeys(shapes)))
        raise ValueError(f"{name} must have shape {wanted}, got {array.shape}")


def common_shape(**shapes: tuple[int, ...]) -> tuple[int, ...]:
    try:
        return jnp.broadcast_shapes(*shapes.values())
    except ValueError:
        listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
        raise ValueError(f"the shapes of {listed} do not broadcast") from None


def count_as(dtype: DTypeLike, lengths: Iterable[Any]) -> Array:
    """The product of `lengths`, which may be symbolic, and too large for an integer."""
    factors = (
        jnp.asarray(n if jax.export.is_symbolic_dim(n) else float(n), dtype) for n in lengths
    )
    return functools.reduce(jnp.multiply, factors, jnp.ones((), dtype))


def wide_type(dtype: DTypeLike) -> np.dtype:
    """The type to compute in: half precision is widened, and rounded once at the end."""
    return np.dtype(np.float64 if dtype == np.float64 else np.float32)


def widen(*arrays: Array) -> tuple[np.dtype, list[Array]]:
    """Returns the type of a result computed from `arrays`, and them in the type to compute in."""
    dtype = jnp.result_type(*arrays)
    return dtype, [array.astype(wide_type(dtype)) for array in arrays]


def as_cotangent(gradient: Array, operand: Array) -> Array:
    """Sums `gradient` over the array axes and mesh axes along which `operand` was broadcast."""
    if jax.typeof(gradient) == jax.typeof(operand):
        return gradient
    _, pullback = jax.vjp(lambda x: x + gradient, operand)
    return pullback(gradient + jnp.zeros_like(operand))[0]
