"""Checks many random programs, in the settings of the test suite."""

import sys

from tests import random_graphs
from tests.sweeps import parser_for, sweep

options = parser_for(__doc__).parse_args()
sys.exit(sweep(random_graphs.check, range(options.start, options.start + options.count)))
