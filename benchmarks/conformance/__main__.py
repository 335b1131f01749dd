"""How much of JAX's own testing passes on "npu". docs/support.md has the figures and the method.

It exits with status 1 if anything fails, or if nothing ran.
"""

import argparse
import collections
import sys
from pathlib import Path

import harnesses
import suite


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python benchmarks/conformance", description=__doc__)
    commands = parser.add_subparsers(required=True)

    shipped = commands.add_parser("harnesses", help="the primitive harnesses in the jax package")
    shipped.set_defaults(run=harnesses.run)
    shipped.add_argument("--only", default="", help="those whose name has this pattern")
    shipped.add_argument("--sample", type=int, default=0, help="so many, spread over the groups")

    files = commands.add_parser("suite", help="JAX's test files")
    files.set_defaults(run=suite.run)
    files.add_argument("checkout", type=Path, help="jax-ml/jax, at the installed release's tag")
    files.add_argument("--only", nargs="+", default=suite.FILES, metavar="FILE", help="such as fft")
    files.add_argument("--sample", type=int, default=0, help="so many tests of each file")
    files.add_argument("--devices", type=int, default=8, help="how many to simulate")

    for command in shipped, files:
        command.add_argument("--seed", type=int, default=0, help="chooses the sample")
    options = parser.parse_args()
    if options.sample < 0:
        parser.error("--sample cannot be negative")
    return options


def main() -> int:
    options = parse_arguments()
    counts: collections.Counter[str] = collections.Counter()
    for name, outcome, why in options.run(options):
        counts[outcome] += 1
        if outcome == "failed":
            print(f"FAILED {name}: {' '.join(why.split())[:240]}", flush=True)
    print(", ".join(f"{counts[x]:,} {x}" for x in ("passed", "failed", "skipped")))
    return int(counts["failed"] > 0 or counts["passed"] == 0)


if __name__ == "__main__":
    sys.exit(main())
