"""Our own kernels. Each one's rule, plan and body lie together, and `table.py` lists them."""
