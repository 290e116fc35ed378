"""Sums the gradient of an embedding table by sending only the rows that some worker has used.

The table is a sixth of ViT-B-32 and most of a multilingual text encoder, and a batch that fits
CPU workers uses a small part of it.
"""

from __future__ import annotations

import torch
from torch import Tensor, nn

from hvdclip.distributed.group import Group

_FEWEST_ROWS = 4096  # Below this, the second collective costs more than it saves.


def large_tables(network: nn.Module) -> list[Tensor]:
    """On a GPU there are none: finding the used rows would make the host wait for the device."""
    weights = [x.weight for x in network.modules() if isinstance(x, nn.Embedding)]
    return [x for x in weights if x.is_cpu and len(x) >= _FEWEST_ROWS]


def nonzero_rows(gradient: Tensor) -> Tensor:
    """[rows], above 0 for each row that holds anything."""
    # Reading bytes is several times faster than comparing numbers, and also catches NaN.
    return gradient.view(torch.uint8).amax(1)


def sum_used_rows(group: Group, gradient: Tensor, name: str) -> None:
    """In place. Every worker must call it."""
    if group.size > 1:
        used = nonzero_rows(gradient).int()
        rows = group.reduce(used, f"{name}.used", "max").nonzero().flatten()
        gradient.index_copy_(0, rows, group.reduce(gradient.index_select(0, rows), f"{name}.rows"))
