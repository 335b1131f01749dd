"""Runs JAX's test files, or a seeded sample of each, from the user's checkout of JAX.

Each file gets a pytest process of its own, which has this module as a plugin.
"""

import argparse
import importlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

SECONDS = 180  # For one test. The limit ends its file's process.
FILES = """ann aot api array array_interoperability batching checkify custom_api custom_linear_solve
custom_partitioning debugging_primitives dtypes eigh export fft image jet lax_autodiff lax_numpy
lax_numpy_einsum lax_numpy_operators lax_numpy_reducers lax_numpy_setops lax_numpy_ufuncs lax_scipy
lax_scipy_sparse lax_scipy_special_functions lax_vmap linalg memories mutable_array ode pjit pmap
polynomial python_callback random_lax scipy_fft scipy_ndimage scipy_signal scipy_stats shard_map
sparse_bcoo_bcsr state svd""".split()  # noqa: SIM905

_REQUEST = "CONFORMANCE_REQUEST"  # The variable that tells the plugin what to do.


def run(options: argparse.Namespace) -> Iterator[tuple[str, str, str]]:
    """Each test's name, outcome and reason. A failure that the CPU shares is left out."""
    paths = [options.checkout.resolve() / "tests" / f"{name}_test.py" for name in options.only]
    if missing := [path for path in paths if not path.is_file()]:
        sys.exit(f"There is no {missing[0]}. Give a checkout of JAX, and names such as fft.")
    for path in paths:
        results = run_file(path, "npu,cpu", options, tests=[])
        failed = [test for test, (outcome, _) in results.items() if outcome == "failed"]
        on_cpu = (
            run_file(path, "cpu", options, failed) if failed and path.name not in failed else {}
        )
        for test, (outcome, why) in results.items():
            if test not in on_cpu or on_cpu[test][0] != "failed":
                yield test, outcome, why


def run_file(
    path: Path, platforms: str, options: argparse.Namespace, tests: list[str]
) -> dict[str, tuple[str, str]]:
    """The outcome and the reason for each of `tests`, or else for each test of the sample."""
    with tempfile.NamedTemporaryFile("r") as log:
        request = {"checkout": str(options.checkout.resolve()), "log": log.name, "tests": tests}
        folders = [str(Path(__file__).resolve().parent), os.environ.get("PYTHONPATH")]
        environment = os.environ | {
            "JAX_PLATFORMS": platforms,
            "JAX_NPU_DEVICE_COUNT": str(options.devices),
            "JAX_NUM_GENERATED_CASES": "1",
            "PYTHONPATH": os.pathsep.join(filter(None, folders)),
            _REQUEST: json.dumps(request | {"sample": options.sample, "seed": options.seed}),
        }
        command = [sys.executable, "-m", "pytest", "-q", "-p", "suite", "-p", "no:cacheprovider"]
        process = subprocess.run(
            [*command, path.name], cwd=path.parent, env=environment, capture_output=True, text=True
        )
        results = {test: (outcome, why) for test, outcome, why in map(json.loads, log)}
    ending = (process.stderr + process.stdout)[-220:]
    return results or {path.name: ("failed", f"nothing ran: {ending}")}


def requested(key: str) -> Any:
    return json.loads(os.environ[_REQUEST])[key]


def record(test: str, outcome: str, why: str) -> None:
    """A test's last record is the one that counts."""
    with open(requested("log"), "a") as log:
        print(json.dumps([test, outcome, why]), file=log)


def pytest_configure() -> None:
    """A few test utilities are missing from the jax package. Only those come from the checkout."""
    for name in "jax._src", "jax._src.pallas":
        folder = Path(requested("checkout"), *name.split("."))
        importlib.import_module(name).__path__.append(str(folder))


def pytest_collection_modifyitems(items: list[Any]) -> None:
    if tests := requested("tests"):
        items[:] = [x for x in items if x.nodeid in tests]
    elif 0 < requested("sample") < len(items):
        items[:] = random.Random(requested("seed")).sample(items, requested("sample"))


def pytest_runtest_logstart(nodeid: str) -> None:
    record(nodeid, "failed", "the process ended or timed out")
    signal.alarm(SECONDS)


def pytest_runtest_logreport(report: Any) -> None:
    if report.when == "call" or not report.passed:
        crash = getattr(report.longrepr, "reprcrash", None)
        record(report.nodeid, report.outcome, crash.message if crash else "")
