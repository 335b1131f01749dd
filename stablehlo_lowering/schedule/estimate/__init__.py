"""Times a schedule with the cost model, and makes the report of `jax_npu.estimate`."""
