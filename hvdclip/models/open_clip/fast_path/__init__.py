"""A faster forward pass for open_clip's plain transformers, with the same result.

It computes from the weights, and calls few of the modules. `paths` is all that the towers see of
it, and takes it only where nobody could tell: `watch` notices hooks and adapters, and the first
pass is compared with the model's own.
"""
