"""`python -m jax_npu`."""

from tests.scripts import finish, start_script

MAIN = "from jax_npu.__main__ import main; sys.exit(main(sys.argv[1:]))"


def test_doctor_says_which_runtime_and_why():
    report = finish(start_script(MAIN, "doctor", JAX_PLATFORMS=None))
    for expected in ("ascendnpu-ir 1.2.0", "because JAX_NPU_RUNTIME is simulator", "(simulated)"):
        assert expected in report
    assert "PROBLEM" not in report


def test_doctor_reports_a_missing_cann_and_fails(tmp_path):
    process = start_script(MAIN, "doctor", JAX_NPU_RUNTIME="cann", ASCEND_HOME_PATH=tmp_path)
    report = finish(process, status=1)
    assert report.count(f"PROBLEM: CANN was not found in {tmp_path}") == 1
    assert "set_env.sh" in report and "kernel cache:" in report


def test_selftest_passes_and_fails_when_a_fault_is_injected():
    assert finish(start_script(MAIN, "selftest", "host callback")).endswith("\n1 passed\n")
    inject = "from ascend_simulator import control; control.inject_fault('device_fault', after=1)\n"
    report = finish(start_script(inject + MAIN, "selftest", "host callback"), status=1)
    assert "507035" in report and report.endswith("\n1 FAILED\n")
