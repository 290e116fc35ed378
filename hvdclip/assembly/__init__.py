"""Builds the parts that a run's settings and objects call for, and hands them to the trainer."""
