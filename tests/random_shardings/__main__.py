"""Checks many operations under random shardings, in the settings of the test suite."""

import argparse
import importlib
import itertools
import sys

import jax

from tests import random_shardings


def main():
    names = [kind.__name__ for kind in random_shardings.KINDS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="KIND")
    options = parser.parse_args()
    importlib.import_module("tests.conftest").pytest_configure()
    seeds = (x for x in itertools.count(options.start) if names[x % len(names)] in options.only)
    failed = 0
    for number, seed in enumerate(itertools.islice(seeds, options.count), 1):
        case = random_shardings.Case(seed)
        try:
            case.check()
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {case}: {type(error).__name__}: {str(error)[-600:]}", flush=True)
        if number % 50 == 0:
            jax.clear_caches()
    print(f"{options.count - failed} passed, {failed} failed")
    return int(failed > 0)


sys.exit(main())
