"""A JAX primitive that is a `stablehlo.custom_call` on "npu" and plain JAX elsewhere.

An operation is defined by its *portable* function, from which its types, its derivatives and its
lowering for other platforms all follow. See docs/api.md for how to add one.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import AbstractMesh, use_abstract_mesh

from jax_npu._jax_internals.custom_calls import (
    allow_export,
    emit_custom_call,
    lower_by_platform,
    requires_devices_during_lowering,
)
from jax_npu._ops.arguments import as_cotangent
from jax_npu._ops.partitioning import partitioned

# Takes arrays by position and static parameters by keyword.
Function = Callable[..., Sequence[Array]]


class CustomCall:
    """The primitive `npu_<name>`, which lowers on "npu" to the custom call of the same name.

    Args:
      portable: The operation in plain JAX. It takes any number of leading batch axes.
      axes: Names each axis of the operands and results, as in `"...iK,...jK->...ij"`. Devices may
        split the batch axes and the lower-case ones; a result that lacks one is a sum over it.
      broadcasts: The operands whose batch axes may have size 1 where the others' do not.
    """

    def __init__(
        self, name: str, portable: Function, axes: str, broadcasts: Sequence[int] = ()
    ) -> None:
        self._portable = portable
        self._axes = axes
        self._broadcasts = broadcasts
        self._adapter: Function = lambda kernel, *operands, **params: kernel(*operands, **params)
        self._tangent_p: Primitive | None = None
        self._pulled_back = 0
        self._primitive = _primitive_for(f"npu_{name}", portable)
        ad.primitive_jvps[self._primitive] = self._jvp
        batching.primitive_batchers[self._primitive] = self._batch
        mlir.register_lowering(self._primitive, self._lower)
        requires_devices_during_lowering(self._primitive)
        allow_export()

    def __call__(self, *operands: Array, **params: Any) -> Sequence[Array]:
        return self._primitive.bind(*_vary_alike(operands), **params)

    def def_adapter(self, adapter: Function) -> Function:
        """Sets `adapter(kernel, *operands, **params)`, which runs on each "npu" device.

        It brings the operands into the one form that the kernel takes, and calls
        `kernel(*operands, **params)`, which is the custom call itself.
        """
        self._adapter = adapter
        return adapter

    def def_pullback(self, *, operands: int, results: int) -> Callable[[Function], Function]:
        """Sets `pullback(cotangents, operands, results, **params)`, the fast reverse derivative.

        It takes the cotangents of so many leading `results`, and returns those of so many leading
        `operands`. Every other derivative is taken of the portable function.
        """

        def define(pullback: Function) -> Function:
            def tangents(*args: Array, arity: int, **params: Any) -> Sequence[Array]:
                rest = [None] * (arity - operands)
                portable = functools.partial(self._portable, **params)
                return _jvp(portable, args[:arity], [*args[-operands:], *rest])[1]

            def transpose(cotangents: list[Any], *args: Any, arity: int, **params: Any) -> list:
                primals, outputs = args[:arity], args[arity:-operands]
                is_enough = all(type(c) is ad.Zero for c in cotangents[results:])
                if is_enough:
                    given = [ad.instantiate_zeros(c) for c in cotangents[:results]]
                    gradients = pullback(given, primals, outputs, **params)
                else:
                    _, vjp = jax.vjp(
                        lambda *xs: list(self._portable(*xs, *primals[operands:], **params)),
                        *primals[:operands],
                    )
                    gradients = vjp([ad.instantiate_zeros(c) for c in cotangents])
                return [None] * (len(args) - operands) + [
                    as_cotangent(gradient, primal) if ad.is_undefined_primal(tangent) else None
                    for gradient, primal, tangent in zip(
                        gradients, primals[:operands], args[-operands:], strict=True
                    )
                ]

            self._pulled_back = operands
            self._tangent_p = _primitive_for(f"{self._primitive.name}_jvp", tangents)
            ad.primitive_transposes[self._tangent_p] = transpose
            return pullback

        return define

    def _jvp(self, primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple:
        outputs = self(*primals, **params)
        leading, rest = tangents[: self._pulled_back], tangents[self._pulled_back :]
        if self._tangent_p and all(type(tangent) is ad.Zero for tangent in rest):
            args = (*primals, *outputs, *map(ad.instantiate_zeros, leading))
            return outputs, self._tangent_p.bind(*args, arity=len(primals), **params)
        return outputs, _jvp(functools.partial(self._portable, **params), primals, tangents)[1]

    def _batch(self, operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple:
        mapped = next(
            jnp.moveaxis(x, axis, 0)
            for x, axis in zip(operands, axes, strict=True)
            if axis is not None
        )

        def lead(index: int, x: Array) -> Array:
            if axes[index] is not None:
                return jnp.moveaxis(x, axes[index], 0)
            return (
                x[None]
                if index in self._broadcasts
                else jnp.broadcast_to(x, (mapped.shape[0], *x.shape))
            )

        outputs = self(*(lead(index, x) for index, x in enumerate(operands)), **params)
        return outputs, [0] * len(outputs)

    def _lower(self, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        # One rule for all platforms, because JAX takes none for "npu" until a back end starts.
        rules = self._lower_for_npu, mlir.lower_fun(self._portable)
        return lower_by_platform(*rules, ctx, *values, **params)

    def _lower_for_npu(self, ctx: mlir.LoweringRuleContext, *values: Any, **params: Any) -> Any:
        avals: Sequence[Any] = ctx.avals_in
        if any(aval.size == 0 or aval.dtype == jnp.float64 for aval in avals):
            return mlir.lower_fun(self._portable)(ctx, *values, **params)
        per_device = functools.partial(self._adapter, self._kernel, **params)
        function = partitioned(per_device, f"{self._primitive.name}{params}", self._axes, ctx)
        # The adapter reshapes freely, which types that carry a sharding would not let it do.
        plain = [jax.core.ShapedArray(aval.shape, aval.dtype) for aval in avals]
        with use_abstract_mesh(AbstractMesh((), ())):
            return mlir.lower_fun(function)(ctx.replace(avals_in=plain), *values)

    def _kernel(self, *operands: Array, **params: Any) -> Sequence[Array]:
        results = _result_types(self._portable, *map(jax.typeof, operands), **params)
        # A symbolic length cannot be an attribute. The compiler reads it from a shape.
        known = {name: x for name, x in params.items() if not jax.export.is_symbolic_dim(x)}
        return emit_custom_call(self._primitive.name, results, *operands, **known)


def _primitive_for(name: str, function: Function) -> Primitive:
    """A primitive that stands for `function`, and gives way to it under any transformation."""

    def jvp(primals: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple:
        return _jvp(functools.partial(function, **params), primals, tangents)

    def batch(operands: Sequence[Array], axes: Sequence[Any], **params: Any) -> tuple:
        outputs = jax.vmap(functools.partial(function, **params), tuple(axes))(*operands)
        return outputs, [0] * len(outputs)

    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))
    primitive.def_abstract_eval(functools.partial(_result_types, function))
    ad.primitive_jvps[primitive] = jvp
    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(function))
    return primitive


def _result_types(function: Function, *avals: Any, **params: Any) -> list[Any]:
    return jax.make_jaxpr(functools.partial(function, **params))(*avals).out_avals


def _jvp(function: Function, primals: Sequence[Array], tangents: Sequence[Any]) -> tuple:
    """`jax.jvp` with respect to the operands that have a tangent."""
    moving = {i: t for i, t in enumerate(tangents) if t is not None and type(t) is not ad.Zero}
    return jax.jvp(
        lambda moved: list(function(*(moved.get(i, x) for i, x in enumerate(primals)))),
        ({i: primals[i] for i in moving},),
        (moving,),
    )


def _vary_alike(operands: Sequence[Array]) -> list[Array]:
    """Under `shard_map`, marks every operand as varying wherever one of them does."""
    varying = [jax.typeof(x).manual_axis_type.varying for x in operands]
    everywhere = frozenset().union(*varying)
    return [
        lax.pcast(x, tuple(everywhere - axes), to="varying") if everywhere - axes else x
        for x, axes in zip(operands, varying, strict=True)
    ]
