"""JAX stays JAX: nothing changes on the CPU, and a JAX that has changed is left alone."""

import pytest

from tests.scripts import finish, run_script, start_script

# Prints all that a user of the CPU can see.
OBSERVE = """
    import hashlib, re
    from jax.experimental import checkify, compute_on, jet, pallas

    def use_npu():
        mesh = jax.sharding.Mesh(jax.devices("npu"), "d")
        x = jax.device_put(np.ones(4), jax.NamedSharding(mesh, jax.P("d")))
        assert jax.jit(lambda x: (jax.debug.callback(len, x), x.sum())[1])(x) == 4
        jax.effects_barrier()

    def attend(q):
        return jax.nn.dot_product_attention(q, q, q, is_causal=True)

    def assorted(x):
        mark = getattr(compute_on, "compute_on2", compute_on.compute_on)
        place = {"compute_type": "device_host", "out_memory_spaces": jax.memory.Space.Device}
        factor = mark(jax.jit(jnp.linalg.cholesky), **place)
        jax.debug.print("{}", x, ordered=True)
        y = jax.pure_callback(np.sin, x, factor(x)) + lax.erfc(x) + lax.logistic(x) + jnp.exp2(x)
        return lax.ragged_dot(jnp.dot(x, y, precision="high"), y[None], jnp.int32([4]))

    def show(name, action):
        try:
            outcome = action()
        except Exception as error:
            outcome = type(error).__name__, str(error).strip().splitlines()[-1]
        text = re.sub("0x[0-9a-f]+", "", str(outcome))
        print(name, text[:60].encode(), hashlib.sha256(text.encode()).hexdigest())

    def observe():
        jax.clear_caches()
        q = np.sin(np.arange(64 * 8, dtype=np.float32)).reshape(1, 64, 1, 8)
        long = jax.ShapeDtypeStruct((1, 8192, 1, 8), q.dtype)
        gradient = jax.grad(lambda q: jax.checkpoint(attend)(q).sum())
        for function, x in (gradient, long), (assorted, np.eye(4)):
            traced = jax.jit(function).trace(x)
            show("jaxpr", lambda: traced.jaxpr)
            show("lowered", lambda: traced.lower().as_text(debug_info=True))
        show("compiled", lambda: jax.jit(jnp.sin).lower(1.0).compile().as_text().split(",")[0])
        checked = checkify.checkify(attend, checkify.nan_checks)
        show("checkify", lambda: checked(q * np.inf)[0].get())
        show("jet", lambda: jax.jit(lambda q: jet.jet(attend, (q,), ((q, q),)))(q))
        show("pallas", lambda: pallas.pallas_call(lambda x, y: None, q)(q))
        x = jnp.asarray(q)
        show("read", lambda: (x.tolist(), np.asarray(jax.block_until_ready([x, x])[0]).flags))
        x.delete()
        show("deleted", lambda: np.asarray(x))
        show("deleted", x.block_until_ready)
        slow = lambda x: lax.fori_loop(0, 9, lambda _, x: jnp.sin(x @ x), x)[0, 0]
        fail = jax.jit(lambda x: jax.debug.callback(lambda _: 1 / 0, slow(x), ordered=True))
        for action in lambda: fail(np.eye(99)), jax.effects_barrier, jax.effects_barrier:
            show("failure", action)
        jax._src.dispatch.runtime_tokens.clear()

    for action in observe, use_npu if sys.argv[1] == "with" else tuple, observe:
        action()
    assert ("jax_npu._jax_internals.extension" in sys.modules) == (sys.argv[1] == "with")
"""
HIDE_PLUGINS = """
    jax._src.xla_bridge.discover_pjrt_plugins = lambda: None if sys.argv[1] == "without" else (
        __import__("jax_npu").initialize())
"""


def test_the_cpu_is_the_same_without_the_package_and_before_and_after_npu_programs():
    source = HIDE_PLUGINS + OBSERVE
    variables = {"JAX_PLATFORMS": None, "JAX_NPU_DEVICE_COUNT": 2}
    processes = [start_script(source, x, **variables) for x in ("without", "with")]
    plain, ours = (finish(process).splitlines() for process in processes)
    assert ours == plain
    assert any(line.startswith("checkify b'nan generated") for line in ours)
    assert any(line.startswith("failure") and "JaxRuntimeError" in line for line in ours)
    assert not any("Error" in line for line in ours if line.startswith(("jaxpr", "lowered")))


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("del lax_internals.ragged_dot_general_p", "ragged_dot"),
        ("del jax._src.lax.linalg.tridiagonal_solve_p", "tridiagonal_solve_p"),
        ("dispatch.RuntimeTokenSet.block_until_ready = lambda self, timeout=0: None", "timeout"),
        ("stages.Executable.as_text = lambda self, dialect: None", "as_text takes"),
    ],
    ids=["import", "rule", "late patch", "patch"],
)
def test_a_jax_that_has_changed_gives_one_error_and_is_not_patched(change, named):
    run_script(
        f"""
        import pytest
        from jax._src import array, compilation_cache, compiler, dispatch, stages
        from jax._src.interpreters import mlir
        from jax._src.lax import lax as lax_internals
        {change}
        owners = mlir, compiler, compilation_cache, stages.Executable, array.ArrayImpl
        functions = lambda: [x for owner in owners for x in vars(owner).values() if callable(x)]
        before = functions()
        assert jnp.ones(2).sum() == 2
        with pytest.raises(RuntimeError, match="jax-npu .* does not work with jax .*{named}"):
            jax.devices("npu")
        assert functions() == before
        assert not mlir._platform_specific_lowerings["npu"]
        assert "npu" not in mlir._platforms_with_donation
        """,
        JAX_PLATFORMS=None,
    )


def test_that_error_stops_a_process_that_asks_for_the_npu():
    run_script(
        """
        import pytest
        del jax._src.compilation_cache.is_cache_used
        with pytest.raises(RuntimeError, match="does not work with jax .*is_cache_used"):
            jnp.ones(2)
        """
    )
