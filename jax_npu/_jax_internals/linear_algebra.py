"""Sends JAX's linear algebra to the compiler as custom calls, where StableHLO has no operation."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from jax import lax
from jax._src import core
from jax._src.interpreters import mlir
from jax._src.lax import linalg
from jax._src.lib import xla_client

from jax_npu._jax_internals.custom_calls import LINEAR_ALGEBRA, VERSION
from jax_npu._jax_internals.patching import PLATFORM
from jax_npu._jax_internals.tridiagonal_solve import tridiagonal_solve

Context = mlir.LoweringRuleContext


def enable_linear_algebra() -> None:
    """Each routine has one method, so the options that choose among others are ignored."""
    rules: dict[Any, Any] = {
        linalg.eig_p: _eig,
        linalg.eigh_p: _eigh,
        linalg.geqp3_p: lambda ctx, *xs, **_: _call("npu_pivoted_qr", ctx, *xs),
        linalg.geqrf_p: functools.partial(_call, "npu_qr"),
        linalg.hessenberg_p: functools.partial(_call, "npu_hessenberg"),
        linalg.householder_product_p: functools.partial(_call, "npu_householder_product"),
        linalg.lu_p: functools.partial(_call, "npu_lu"),
        linalg.lu_pivots_to_permutation_p: _lu_permutation,
        linalg.ormqr_p: functools.partial(_call, "npu_ormqr"),
        linalg.schur_p: _schur,
        linalg.svd_p: _svd,
        linalg.tridiagonal_p: functools.partial(_call, "npu_tridiagonal"),
        linalg.tridiagonal_solve_p: mlir.lower_fun(tridiagonal_solve, multiple_results=False),
    }
    for primitive, rule in rules.items():
        mlir.register_lowering(primitive, rule, platform=PLATFORM)
    for target in LINEAR_ALGEBRA:
        xla_client.register_custom_call_as_batch_partitionable(target)


def _call(target: str, ctx: Context, *operands: Any, rank: int = 2, **options: bool) -> Any:
    """A call that stays sharded along the batch axes, which are all but `rank`."""
    rule = linalg._linalg_ffi_lowering(target, column_major=False, num_non_batch_dims=rank)
    return rule(ctx, *operands, version=np.int32(VERSION), **options)


def _subset(
    target: str,
    ctx: Context,
    a: Any,
    whole: list[Any],
    axes: list[int],
    subset: Any,
    **options: bool,
) -> Any:
    """Computes results of the shapes `whole`, and keeps the `subset` of each along its axis."""
    avals = [x.update(shape=shape) for x, shape in zip(ctx.avals_out, whole, strict=False)]
    results = _call(target, ctx.replace(avals_out=avals), a, **options)
    if subset is None:
        return results

    def keep(*xs: Any) -> list[Any]:
        return [
            lax.slice_in_dim(x, subset[0], subset[1], axis=x.ndim + axis)
            for x, axis in zip(xs, axes, strict=False)
        ]

    return mlir.lower_fun(keep)(ctx.replace(avals_in=avals), *results)


def _shape(ctx: Any) -> tuple[Any, ...]:
    return tuple(ctx.avals_in[0].shape)


def _check_subset(subset: Any, count: Any) -> None:
    if subset is not None and not (len(subset) == 2 and 0 <= subset[0] < subset[1] <= count):
        raise ValueError(f"subset_by_index must be a range within (0, {count}), not {subset}")


def _eigh(ctx: Context, a: Any, *, lower: bool, subset_by_index: Any, **_: Any) -> Any:
    shape = _shape(ctx)
    _check_subset(subset_by_index, shape[-1])
    return _subset("npu_eigh", ctx, a, [shape, shape[:-1]], [-1, -1], subset_by_index, lower=lower)


def _svd(
    ctx: Context, a: Any, *, full_matrices: bool, compute_uv: bool, subset_by_index: Any, **_: Any
) -> Any:
    *batch, height, width = _shape(ctx)
    if 0 in (height, width):
        return mlir.lower_fun(linalg._empty_svd)(
            ctx, a, full_matrices=full_matrices, compute_uv=compute_uv
        )
    count, full = core.min_dim(height, width), bool(full_matrices and compute_uv)
    _check_subset(subset_by_index, count)
    whole = [(count,), (height, height if full else count), (width if full else count, width)]
    shapes, subset = [(*batch, *x) for x in whole], None if full else subset_by_index
    return _subset("npu_svd", ctx, a, shapes, [-1, -1, -2], subset, full_matrices=full)


def _eig(
    ctx: Context,
    a: Any,
    *,
    compute_left_eigenvectors: bool,
    compute_right_eigenvectors: bool,
    **_: Any,
) -> Any:
    return _call(
        "npu_eig", ctx, a, left=compute_left_eigenvectors, right=compute_right_eigenvectors
    )


def _schur(ctx: Context, a: Any, *, sort_eig_vals: bool, **_: Any) -> Any:
    if sort_eig_vals:
        raise NotImplementedError("jax-npu cannot sort the eigenvalues of a Schur form")
    return _call("npu_schur", ctx, a)


def _lu_permutation(ctx: Context, pivots: Any, **_: Any) -> Any:
    return _call("npu_lu_permutation", ctx, pivots, rank=1)
