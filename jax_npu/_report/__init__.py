"""What `jax_npu.estimate` shows: its rows, its assumptions, and their text and HTML."""
