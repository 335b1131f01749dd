"""What users see when something cannot be compiled, and what happens when the vendor fails."""

import inspect
import logging
from concurrent.futures import Future

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from stablehlo_lowering import pipeline
from stablehlo_lowering.dump import Dump
from stablehlo_lowering.kernels.fused import emitters
from stablehlo_lowering.toolchain import BufferOverflow, CompilerFailure, KernelCompiler
from tests.compiled_programs import normal, program_of
from tests.cpu_oracle import assert_like_cpu, run_on
from tests.scripts import run_script


def test_an_unknown_operation_is_named_with_its_types_and_source_line():
    def function(x):
        return jax.ffi.ffi_call("nobody_wrote_this", jax.ShapeDtypeStruct((2,), "int32"))(x)

    line = inspect.getsourcelines(function)[1] + 1
    message = (
        rf"(?s)float32\[4\]\) -> int32\[2\].*nobody_wrote_this.*test_compiler_failures.py:{line}"
    )
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run_on("npu", function, normal(4))


def test_an_array_past_the_limit_is_refused():
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"RESOURCE_EXHAUSTED.*larger than"):
        run_on("npu", lambda x: jnp.broadcast_to(x, (2**24, 2**24)), np.float32(1))


def fail_when(monkeypatch, refuses, error):
    submit = KernelCompiler.submit

    def failing(self, text):
        if not refuses(text):
            return submit(self, text)
        future = Future()
        future.set_exception(error)
        return future

    monkeypatch.setattr(KernelCompiler, "submit", failing)


def test_tiles_shrink_until_they_fit(monkeypatch):
    fail_when(monkeypatch, lambda text: "tensor<2048x" in text, BufferOverflow(2, 1))
    assert program_of(lambda x: x * x, normal(5000)).kernels[0].name.startswith("tiled")
    assert_like_cpu(lambda x: x * x, normal(5000))


def test_a_vendor_crash_falls_back_to_the_universal_emitter_and_says_so(monkeypatch, caplog):
    monkeypatch.setattr(emitters, "EMITTERS", (emitters.TiledEmitter, emitters.UniversalEmitter))
    fail_when(monkeypatch, lambda text: "@tiled_" in text, CompilerFailure("signal 11"))
    with caplog.at_level(logging.WARNING):
        assert_like_cpu(lambda x: jax.nn.softmax(x), normal(5, 40))
    assert "signal 11" in caplog.text


def test_a_vendor_that_always_fails_gives_an_error_with_its_reason(monkeypatch):
    fail_when(monkeypatch, lambda _: True, CompilerFailure("signal 11"))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"(?s)Huawei's compiler.*signal 11"):
        run_on("npu", lambda x: x * x, normal(5))


def test_dumps_stay_in_their_folder_whatever_the_name(tmp_path):
    run_script(
        """
        def function(x):
            with jax.named_scope('"} ../a b'):
                return jax.nn.softmax(x)
        function.__name__ = "../../escape"
        jax.jit(function)(np.ones((4, 9), np.float32))
        """,
        JAX_NPU_DUMP_DIR=tmp_path / "dump",
    )
    (kernel,) = tmp_path.rglob("*.mlir")
    assert kernel.relative_to(tmp_path).parts[::2] == ("dump", "kernels")
    assert "a b" not in kernel.read_text()


def test_stages_are_dumped_as_they_finish(monkeypatch, tmp_path):
    fail_when(monkeypatch, lambda _: True, CompilerFailure("signal 11"))
    monkeypatch.setattr(pipeline, "Dump", lambda _, name: Dump(tmp_path, name))
    with pytest.raises(jax.errors.JaxRuntimeError):
        run_on("npu", lambda x: jax.nn.softmax(x), normal(3, 5))
    stages = {path.stem.partition("-")[2]: path.read_text() for path in tmp_path.glob("*/*.txt")}
    assert "reduction" in stages["fused"] and "compute" in stages["assigned"]
    assert "program" not in stages
