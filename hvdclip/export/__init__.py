"""Writes a model in the layout of another library, and proves that the library loads it."""
