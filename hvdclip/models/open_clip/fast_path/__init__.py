"""A faster forward pass for open_clip's plain transformers, with the same result."""
