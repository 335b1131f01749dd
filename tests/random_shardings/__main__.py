"""Checks many operations under random shardings, in the settings of the test suite."""

import itertools
import sys

from tests.random_shardings import KINDS, Case
from tests.sweeps import parser_for, sweep

names = [kind.__name__ for kind in KINDS]
parser = parser_for(__doc__)
parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="KIND")
options = parser.parse_args()
wanted = (x for x in itertools.count(options.start) if names[x % len(names)] in options.only)
seeds = itertools.islice(wanted, options.count)
sys.exit(sweep(lambda seed: Case(seed).check(), seeds, lambda seed: f"{seed}: {Case(seed)}"))
