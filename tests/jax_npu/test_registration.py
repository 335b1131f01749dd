"""Settings, the choice of runtime, and what a user of another platform pays for this package."""

import pytest

from jax_npu import _cann, _runtime
from jax_npu._settings import Settings
from tests.scripts import run_script


@pytest.mark.parametrize(
    "name, value, accepted",
    [
        ("JAX_NPU_RUNTIME", "cuda", "auto, cann, simulator"),
        ("JAX_NPU_DEVICE_COUNT", "0", "1 to 64"),
        ("JAX_NPU_DEVICE_COUNT", "65", "1 to 64"),
        ("JAX_NPU_DEVICE_COUNT", "²", "1 to 64"),
        ("JAX_NPU_MEMORY_LIMIT", "2GB", "bytes"),
        ("JAX_NPU_MEMORY_LIMIT", "-1", "bytes"),
    ],
)
def test_a_bad_value_names_its_variable_and_what_is_accepted(monkeypatch, name, value, accepted):
    monkeypatch.setenv(name, value)
    with pytest.raises(ValueError, match=f"{name}=.*{accepted}"):
        Settings.from_environment()


def test_the_cache_is_in_the_users_cache_folder(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_NPU_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert Settings.from_environment().cache_dir == tmp_path / "jax-npu"


@pytest.mark.parametrize(
    "setting, files, uses_cann",
    [
        ("auto", ["davinci_manager"], False),
        ("auto", ["davinci3"], True),
        ("simulator", ["davinci0"], False),
        ("cann", [], True),
    ],
)
def test_a_card_is_never_quietly_simulated(monkeypatch, tmp_path, setting, files, uses_cann):
    for name in files:
        (tmp_path / name).touch()
    monkeypatch.setattr(_cann, "DEVICE_FILES", tmp_path)
    monkeypatch.setenv("JAX_NPU_RUNTIME", setting)
    assert _runtime.choose()[0] == uses_cann


def test_without_a_card_the_cpu_stays_the_default_and_pays_little():
    run_script(
        """
        assert (jnp.ones(2) + 1).device.platform == "cpu"
        assert [d.device_kind for d in jax.devices("npu")] == 2 * ["Ascend910B2 (simulated)"]
        assert "stablehlo_lowering" not in sys.modules
        names = [open(f"/proc/self/task/{id}/comm").read() for id in os.listdir("/proc/self/task")]
        assert "npu-queue\\n" not in names
        """,
        JAX_PLATFORMS=None,
        JAX_NPU_DEVICE_COUNT=2,
        JAX_NPU_SOC="Ascend910B2",
    )


def test_a_bad_setting_fails_the_npu_alone():
    run_script(
        """
        import pytest
        assert jnp.ones(2).sum() == 2
        with pytest.raises(RuntimeError, match="JAX_NPU_SOC.*Ascend910B4.*not 'H100'"):
            jax.devices("npu")
        """,
        JAX_PLATFORMS=None,
        JAX_NPU_SOC="H100",
    )


def test_callbacks_work_when_the_npu_is_the_only_platform_named():
    source = "jax.jit(lambda x: jax.debug.print('{}', x))(3); assert jax.default_backend() == 'npu'"
    assert run_script(source, JAX_PLATFORMS="npu") == "3\n"
