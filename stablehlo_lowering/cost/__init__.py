"""The static cost model: it makes the schedule's choices, and is what `jax_npu.estimate` reports.

`walk.py` prices our own kernels, `library.py` the vendor's calls, and `links.py` collectives.

The simulator times the final IR with a model of its own. The two share figures, whose sources
docs/simulator.md names, and no code, so each checks the other.
"""
