"""Scores and their confidence intervals, from features or predictions."""
