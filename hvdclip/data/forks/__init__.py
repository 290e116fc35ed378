"""Loader processes, and the shared memory through which their batches arrive."""
