"""Reads the custom calls that `jax.export` stored in users' files, so no rule knows of old forms.

A change to the operands, results or attributes of one of our calls needs a new version, and a step
here from the old one. docs/api.md describes each call. An attribute that no rule reads needs
neither: `npu_ctc_backward` has `classes` and `dtype`, which only repeat the type of its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from stablehlo_lowering.frontend.importer import Attributes
from stablehlo_lowering.ir import dtypes, ops
from stablehlo_lowering.ir.complex.planes import split
from stablehlo_lowering.ir.graph import Op, Rules, Value, emit_many, replay

VERSION = 1

# XLA's own calls, which earlier releases wrote for linear algebra.
OLD_TARGETS = Rules()


def upgrade(call: Op) -> Value | Sequence[Value] | None:
    """Emits an old custom call in today's form. Returns None if it is in that form already."""
    target = call["call_target_name"]
    if target in OLD_TARGETS:
        return OLD_TARGETS[target](call)
    # The first release wrote no version.
    version = call.attrs.get("mhlo.backend_config", {}).get("version", 1)
    if target.startswith("npu") and version != VERSION:
        raise call.unsupported(
            f"{target} was exported in version {version!r} of its format, and this"
            f" release reads up to {VERSION}; upgrade jax-npu, or export it again"
        )
    return None


@OLD_TARGETS.rule("Qr")
def _qr(call: Op) -> Sequence[Value]:
    return replay(call, call.operands, call_target_name="npu_qr")


@OLD_TARGETS.rule("ProductOfElementaryHouseholderReflectors")
def _householder_product(call: Op) -> Sequence[Value]:
    return replay(call, call.operands, call_target_name="npu_householder_product")


@OLD_TARGETS.rule("Eigh")
def _eigh(call: Op) -> Sequence[Value]:
    lower, is_sorted, *_ = call["backend_config"].split(",")
    options: dict[str, Any] = {"mhlo.backend_config": Attributes(lower=lower == "1")}
    vectors, values = replay(call, call.operands, call_target_name="npu_eigh", **options)
    return (vectors, values) if is_sorted == "1" else _in_order_of_rows(vectors, values)


def _in_order_of_rows(vectors: Value, values: Value) -> Sequence[Value]:
    """Orders eigenpairs by where their vectors lie, so that those of a diagonal block stay in it.

    Jacobi's method does so, and JAX's code for the TPU relies on that to pad its matrices.
    """
    *batch, rows, columns = range(vectors.rank)
    re, im = (ops.convert(x, dtypes.F32) for x in split(vectors))
    row_numbers = ops.iota(vectors.shape, rows, dtypes.F32)
    centres = ops.reduce((re * re + im * im) * row_numbers, "add", [rows])
    for_each_row = ops.broadcast(centres, vectors.shape, [*batch, columns])
    return _sorted_by(for_each_row, vectors), _sorted_by(centres, values)


def _sorted_by(keys: Value, x: Value) -> Value:
    """`x`, sorted along its last axis."""
    less = ops.scalar_function(lambda a, b, *_: [a < b], [keys.dtype] * 2 + [x.dtype] * 2)
    types = [keys.type, x.type]
    return emit_many(
        "stablehlo.sort", [keys, x], types, regions=[less], dimension=x.rank - 1, is_stable=True
    )[1]
