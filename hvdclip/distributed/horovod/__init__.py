"""Collectives and gradient sums on Horovod."""
