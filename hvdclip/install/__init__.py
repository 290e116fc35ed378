"""Builds Horovod for this machine."""
