"""Losses over the global batch, exact at any worker count."""
