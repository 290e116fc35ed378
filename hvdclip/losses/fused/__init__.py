"""The two sweeps of CLIP's loss on a GPU's tensor cores, for large batches.

In plain torch the element-wise passes move about 100 bytes for each cell of S, which takes several
times as long as the matrix products. Here a cell stays in registers, but for its gradient, which
is written once and read twice as float16. `choice` is all that the loss sees of it.
"""
