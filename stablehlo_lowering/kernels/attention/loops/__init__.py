"""Undoes what JAX does to an attention when it differentiates a `scan` or a checkpoint."""
