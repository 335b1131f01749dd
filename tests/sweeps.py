"""The command line of a suite of random programs."""

import argparse
import importlib

import jax


def parser_for(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    return parser


def sweep(check, seeds, describe=str):
    """Calls `check` on each seed, in the settings of the test suite. Returns the exit status."""
    importlib.import_module("tests.conftest").pytest_configure()
    passed = failed = 0
    for seed in seeds:
        try:
            check(seed)
            passed += 1
        except Exception as error:
            failed += 1
            print(f"seed {describe(seed)}: {type(error).__name__}: {str(error)[-600:]}", flush=True)
        if (passed + failed) % 50 == 0:
            jax.clear_caches()
    print(f"{passed} passed, {failed} failed")
    return int(failed > 0)
