import jax
import pytest

import stablehlo_lowering


@pytest.fixture
def load(monkeypatch):
    """Turns a hand-made Program into a function on npu:0, by standing in for the compiler."""

    def load(program):
        def zeros(*_):
            return [jax.numpy.zeros(kind.shape, kind.dtype) for kind in program.results]

        place = jax.sharding.SingleDeviceSharding(jax.devices("npu")[0])
        function = jax.jit(
            zeros, keep_unused=True, donate_argnums=program.donated, out_shardings=place
        )
        arguments = [jax.ShapeDtypeStruct(k.shape, k.dtype) for k in program.arguments]
        with monkeypatch.context() as patch:
            patch.setattr(stablehlo_lowering, "compile_module", lambda *_: program, raising=False)
            return function.lower(*arguments).compile()

    return load
