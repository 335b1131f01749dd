"""Traces a kernel's jaxpr again without its refs, so that JAX's own rules can lower the rest."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax._src import core, source_info_util
from jax._src.interpreters import mlir
from jax._src.pallas import utils

from jax_npu._jax_internals.pallas.refs import Ref, refusal
from jax_npu._jax_internals.patching import PLATFORM

Rule = Callable[..., Sequence[Any]]
_RULES: dict[str, Rule] = {}
_RUNNING_TOTALS = {"cumsum": lax.add, "cumprod": lax.mul, "cummax": lax.max, "cummin": lax.min}
_DOUBLINGS_IN_RANGE = 6  # A product of 2**6 fractions from 0.5 to 1 is far from underflowing.


@dataclass(frozen=True)
class Step:
    """One step of the grid. `allocate` gives a new scratch ref of a type."""

    indices: Sequence[Array]
    sizes: Sequence[Any]
    named_indices: Mapping[Hashable, Array]
    allocate: Callable[[Any], Ref | None]

    def run(self, jaxpr: Any, *arguments: Any) -> list[Any]:
        """Takes an open or a closed jaxpr. Constants that it lacks come first in `arguments`."""
        arguments = (*getattr(jaxpr, "consts", ()), *arguments)
        jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
        values = dict(zip((*jaxpr.constvars, *jaxpr.invars), arguments, strict=True))

        def read(atom: Any) -> Any:
            return atom.val if isinstance(atom, core.Literal) else values[atom]

        used = {id(x) for xs in (jaxpr.outvars, *(y.invars for y in jaxpr.eqns)) for x in xs}
        for eqn in jaxpr.eqns:
            wanted = eqn.replace(outvars=[x for x in eqn.outvars if id(x) in used])
            # Inside one of JAX's own functions, the user's line is still that of the call.
            own = eqn.source_info.traceback
            with source_info_util.user_context(own if source_info_util.user_frame(own) else None):
                rule = _RULES.get(eqn.primitive.name, _plain)
                results = rule(self, wanted, *map(read, eqn.invars))
            values.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))


def _rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, function))
        return function

    return register


def _plain(step: Step, eqn: Any, *operands: Any) -> Sequence[Any]:
    primitive = eqn.primitive
    tables = mlir._lowerings, mlir._platform_specific_lowerings[PLATFORM]
    has_rule = any(primitive in table for table in tables)
    if not has_rule or eqn.effects or any(isinstance(x, Ref) for x in operands):
        raise refusal(f"the primitive {primitive.name}")
    # Types under `shard_map` name its mesh, which means nothing inside a kernel.
    unsharded = {name: None for name in ("sharding", "out_sharding") if name in eqn.params}
    results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params | unsharded))
    return results if primitive.multiple_results else [results]


# The grid.


@_rule("program_id")
def _program_id(step: Step, eqn: Any) -> list[Any]:
    return [step.indices[eqn.params["axis"]]]


@_rule("num_programs")
def _num_programs(step: Step, eqn: Any) -> list[Any]:
    return [jnp.int32(step.sizes[eqn.params["axis"]])]


@_rule("axis_index")
def _axis_index(step: Step, eqn: Any) -> list[Any]:
    if (name := eqn.params["axis_name"]) not in step.named_indices:
        raise refusal(f"axis_index of the mesh's axis {name!r} (pass it as an operand)")
    return [step.named_indices[name]]


# Refs. Every write is a swap, but its `outvars` are empty if nothing wants the old values.


@_rule("get")
def _get(step: Step, eqn: Any, ref: Ref, *indices: Any) -> list[Any]:
    return [ref.load(eqn.params["tree"].unflatten(indices)) if eqn.outvars else None]


@_rule("swap")
def _swap(step: Step, eqn: Any, ref: Ref, value: Array, *indices: Any) -> list[Any]:
    transforms = eqn.params["tree"].unflatten(indices)
    old = ref.load(transforms) if eqn.outvars else None
    ref.store(transforms, value)
    return [old]


@_rule("addupdate")
def _add_update(step: Step, eqn: Any, ref: Ref, value: Array, *indices: Any) -> list[Any]:
    transforms = eqn.params["tree"].unflatten(indices)
    ref.store(transforms, ref.load(transforms) + value)
    return []


@_rule("masked_load")
def _masked_load(step: Step, eqn: Any, *operands: Any) -> list[Any]:
    ref, transforms, mask, other = eqn.params["args_tree"].unflatten(operands)
    value = ref.load(transforms, mask)
    if mask is None or other is None or _is_positive_zero(other):
        return [value]
    return [jnp.where(mask, value, jnp.asarray(other, value.dtype))]


def _is_positive_zero(x: Any) -> bool:
    return not isinstance(x, core.Tracer) and not any(np.asarray(x).tobytes())


@_rule("masked_swap")
def _masked_swap(step: Step, eqn: Any, *operands: Any) -> list[Any]:
    ref, transforms, value, mask = eqn.params["args_tree"].unflatten(operands)
    old = ref.load(transforms, mask) if eqn.outvars else None
    ref.store(transforms, value, mask)
    return [old if mask is None or old is None else jnp.where(mask, old, value)]


@_rule("run_scoped")
def _run_scoped(step: Step, eqn: Any, *constants: Any) -> list[Any]:
    jaxpr = eqn.params["jaxpr"]
    temporaries = jaxpr.invars[len(constants) - len(jaxpr.constvars) :]
    return step.run(jaxpr, *constants, *(step.allocate(x.aval) for x in temporaries))


# Control flow. Refs stay outside of it, since they are not values.


@_rule("jit", "closed_call", "custom_jvp_call", "custom_vjp_call", "remat2", "checkpoint")
def _call(step: Step, eqn: Any, *operands: Any) -> list[Any]:
    return step.run(eqn.params.get("jaxpr") or eqn.params["call_jaxpr"], *operands)


@_rule("cond")
def _cond(step: Step, eqn: Any, index: Array, *operands: Any) -> list[Any]:
    branches = eqn.params["branches"]
    if platforms := eqn.params.get("branches_platforms"):
        ours = (n for n, names in enumerate(platforms) if names is None or PLATFORM in names)
        return step.run(branches[next(ours)], *operands)
    return lax.switch(index, [lambda x=x: step.run(x, *operands) for x in branches])


@_rule("while")
def _while(step: Step, eqn: Any, *operands: Any) -> list[Any]:
    params = eqn.params
    middle, end = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def goes_on(xs: list[Any]) -> Any:
        (flag,) = step.run(params["cond_jaxpr"], *operands[:middle], *xs)
        if jnp.ndim(flag):
            raise refusal("vmap of a while loop whose condition differs between elements")
        return flag

    return lax.while_loop(
        goes_on,
        lambda xs: step.run(params["body_jaxpr"], *operands[middle:end], *xs),
        list(operands[end:]),
    )


@_rule("scan")
def _scan(step: Step, eqn: Any, *operands: Any) -> list[Any]:
    params, body = eqn.params, eqn.params["jaxpr"]
    if "ft_in" in params:
        constants, carries, _ = map(len, params["ft_in"].unpack())
    else:  # JAX 0.10.
        constants, carries = params["num_consts"], params["num_carry"]
    # Refuses stacked operands and results, as on the other back ends.
    utils.pattern_match_scan_to_fori_loop(getattr(body, "jaxpr", body), constants, carries)

    def advance(xs: list[Any], _: None) -> tuple[list[Any], None]:
        return step.run(body, *operands[:constants], *xs), None

    return lax.scan(advance, list(operands[constants:]), length=params["length"])[0]


# Primitives that JAX's rules do not suit.


@_rule(*_RUNNING_TOTALS)
def _running_total(step: Step, eqn: Any, x: Array) -> list[Any]:
    """Doubles the reach of each total, in place of a loop over the elements."""
    axis, combine = eqn.params["axis"], _RUNNING_TOTALS[eqn.primitive.name]
    length, dtype = x.shape[axis], x.dtype
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        x = x.astype(np.float32)
    position = lax.broadcasted_iota(np.int32, x.shape, axis)
    direction, before = (-1, length - 1 - position) if eqn.params["reverse"] else (1, position)
    reaches = [1 << n for n in range((length - 1).bit_length())]

    def extended(totals: Array, reach: int, combine: Callable[..., Array]) -> Array:
        shifts = [direction * reach * (a == axis) for a in range(x.ndim)]
        shifted = lax.pad(totals, jnp.zeros((), totals.dtype), [(n, -n, 0) for n in shifts])
        return lax.select(before >= reach, combine(shifted, totals), totals)

    if combine is not lax.mul or not jnp.issubdtype(dtype, jnp.floating):
        for reach in reaches:
            x = extended(x, reach, combine)
        return [x.astype(dtype)]
    # A part of a product may overflow where no running product does, so exponents are kept apart.
    x, exponent = jnp.frexp(x)
    for step_count, reach in enumerate(reaches, 1):
        x, exponent = extended(x, reach, lax.mul), extended(exponent, reach, lax.add)
        if step_count % _DOUBLINGS_IN_RANGE == 0:
            x, gained = jnp.frexp(x)
            exponent += gained
    return [jnp.ldexp(x, exponent).astype(dtype)]


@_rule("reciprocal")
def _reciprocal(step: Step, eqn: Any, x: Array) -> list[Any]:
    return [1 / x]


@_rule("pvary")
def _unchanged(step: Step, eqn: Any, *operands: Any) -> Sequence[Any]:
    return operands


@_rule("delay", "debug_barrier_p")
def _hint(step: Step, eqn: Any, *_: Any) -> list[Any]:
    """A core's own accesses are always in order, and waiting changes no result."""
    return []


@_rule("check")
def _check(step: Step, eqn: Any, *_: Any) -> list[Any]:
    if not eqn.params["debug"] or jax.config.jax_pallas_enable_debug_checks:  # type: ignore[attr-defined]
        raise refusal("a run-time check")
    return []
