"""Almost any terms, as kernels that sweep along the keys or the queries.

`totals` sorts the reductions into sweeps, and `lowering` makes their terms cheap. `hiding` and
`ranges` find the tiles that a mask hides. `launch` emits each `Sweep`, whose kernel is `body`.
"""
