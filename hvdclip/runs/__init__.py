"""The run folder: checkpoints, records, TensorBoard and the lease."""
