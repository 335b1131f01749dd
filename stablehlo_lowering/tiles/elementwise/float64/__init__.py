"""float64, which the chip lacks, as integer code for the scalar unit.

`operations.py` works on tiles. All else takes and gives scalars: a float64 is its bits, in an i64.
That code does not branch, so whatever does not depend on a loop moves out of it.
"""
