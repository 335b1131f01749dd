"""Being here, this file lets the tests in core/ import cann_abi."""
