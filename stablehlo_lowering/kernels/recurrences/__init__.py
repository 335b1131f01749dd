"""A whole counted loop as one kernel. `passes/recurrences.py` chooses the loops."""
