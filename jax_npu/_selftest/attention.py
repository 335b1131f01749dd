"""Checks of the vendor's attention: each form in which the compiler calls it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.nn import dot_product_attention as attend

from jax_npu._selftest.checks import Skipped, assert_close, check, normal, run_on
from jax_npu._settings import Settings

Form = Callable[[Array, Array, Array], Array]

# Longer than one of the operator's blocks, and no multiple of one.
_BATCH, _LENGTH, _HEADS, _KEY_HEADS, _WIDTH = 2, 150, 6, 2, 32
_LENGTHS = np.array([77, 0], np.int32)
_TOLERANCES = {jnp.float32: 1e-4, jnp.bfloat16: 6e-2}


def _heads_first(q: Array, k: Array, v: Array) -> Array:
    """The last queries against all keys, as when a cache is filled in steps."""
    q, k, v = (jnp.tanh(x.swapaxes(1, 2)) for x in (q, k, v))
    q, k, v = q[:, :, 2:], *(jnp.tile(x, (1, _HEADS // _KEY_HEADS, 1, 1)) for x in (k, v))
    return jax.nn.softmax(jnp.where(jnp.tri(_LENGTH - 2, _LENGTH, 2), q @ k.mT, -jnp.inf)) @ v


def _added_padding(q: Array, k: Array, v: Array) -> Array:
    is_real = jnp.arange(_LENGTH) < _LENGTHS[:, None, None, None]
    return attend(q, k, v, jnp.where(is_real, 0, -1e9))


def _in_a_scan(q: Array, k: Array, v: Array) -> Array:
    return jax.lax.scan(lambda x, _: (attend(x, k, v, is_causal=True), None), q, length=2)[0]


_FORMS: dict[str, Form] = {
    "grouped heads": attend,
    "causal, in a scan": _in_a_scan,
    "heads first, causal from the end": _heads_first,
    "a window": lambda *xs: attend(*xs, local_window_size=(40, 3)),
    "padded keys": lambda *xs: attend(*xs, is_causal=True, key_value_seq_lengths=_LENGTHS),
    "a full mask": lambda q, k, v: attend(
        q, k, v, mask=normal(_LENGTH, _LENGTH) > 0, is_causal=True
    ),
    "added padding": _added_padding,
    "a bias": lambda q, k, v: attend(q, k, v, normal(_HEADS, _LENGTH, _LENGTH, dtype=q.dtype)),
}


def _compare(form: Form, dtype: Any) -> None:
    def differentiated(q: Array, k: Array, v: Array) -> Any:
        out, pull_back = jax.vjp(form, q, k, v)
        return out, pull_back(jnp.cos(out) / 8)

    q = normal(_BATCH, _LENGTH, _HEADS, _WIDTH, dtype=dtype)
    k, v = normal(2, _BATCH, _LENGTH, _KEY_HEADS, _WIDTH, dtype=dtype)
    arrays = jax.device_put((q, k, v), jax.devices("npu")[0])
    compiled = jax.jit(differentiated).lower(*arrays).compile()
    if "flash attention gradient" not in str(compiled.as_text()):
        raise AssertionError("the compiler did not call the vendor's operator")
    assert_close(compiled(*arrays), run_on("cpu", differentiated, q, k, v), _TOLERANCES[dtype])


def _register(name: str, form: Form, dtype: Any) -> None:
    @check(f"library: attention, {name}")
    def run() -> None:
        if "flash_attention" in Settings.from_environment().disabled:
            raise Skipped("JAX_NPU_DISABLE names flash_attention")
        try:
            _compare(form, dtype)
        except Exception as error:
            advice = "To do without it, set JAX_NPU_DISABLE=flash_attention"
            raise RuntimeError(f"{error}\n{advice}") from error


for _name, _form in _FORMS.items():
    _register(_name, _form, jnp.bfloat16)
_register("float32", attend, jnp.float32)
