"""Bounds on fusion that have nothing to do with speed on the device.

The vendor compiler's time and a kernel's use of the on-chip buffer both grow with its vector calls
and its arrays, and our own searches must stay linear in the size of the program.
"""

MOST_CALLS = 400
MOST_ARRAYS = 24
CALLS_PER_LOAD = 10

# For a value that is computed again in each kernel that needs it.
MOST_COPIES = 64
MOST_REPEATED_CALLS = 16
MOST_REPEATED_LOADS = 6

MOST_CANDIDATES = 8  # Recent groups that a member tries to join.
MOST_VISITED = 512  # Groups, when looking for a cycle.

TINY = 256  # An array this small is one short tile, which costs a launch and nothing else.
SHORT_AXIS = 8  # Even a tile that is not packed covers an axis this short.
MOST_CALLS_OVER_SHORT_AXIS = 32  # A tile with such an axis has too few rows for longer code.
