"""`jit`'s compiler options are accepted or refused as on the CPU."""

import jax
import numpy as np
import pytest

KNOWN = {
    "xla_allow_excess_precision": False,
    "xla_gpu_enable_latency_hiding_scheduler": True,
    "xla_gpu_autotune_level": 2,
    "xla_backend_optimization_level": 0,
}


def negate(platform, options, devices=1):
    mesh = jax.sharding.Mesh(jax.devices(platform)[:devices], "d")
    x = jax.device_put(np.float32([1, 2]), jax.NamedSharding(mesh, jax.P("d")))
    return jax.jit(lambda x: -x, compiler_options=options)(x).tolist()


@pytest.mark.parametrize("devices", [1, 2])
def test_an_option_for_another_device_is_accepted(devices, caplog):
    assert negate("npu", KNOWN, devices) == [-1, -2]
    assert not caplog.messages


@pytest.mark.parametrize(
    "bad",
    [
        {"xla_allow_excess_precison": False},
        {"zzz": 1},
        {"xla_allow_excess_precision": "perhaps"},
        {"xla_gpu_autotune_level": "high"},
    ],
    ids=str,
)
def test_a_bad_option_is_the_error_that_the_cpu_gives(bad):
    messages = []
    for platform in ("cpu", "npu"):
        with pytest.raises(jax.errors.JaxRuntimeError, match=next(iter(bad))) as caught:
            negate(platform, KNOWN | bad)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_checking_an_option_does_not_act_on_it(tmp_path):
    assert negate("npu", {"xla_dump_to": str(tmp_path)}) == [-1, -2]
    assert not list(tmp_path.iterdir())
