"""Sends a full model and optimiser from one worker to the others."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdclip.distributed import trees
from hvdclip.distributed.group import Group

_CHUNK_BYTES = 32 << 20


def broadcast_tree(group: Group, tree: Any, root: int, *, keep: bool) -> Any:
    """A fresh CPU copy of the root's `tree` where `keep` is set, else None. All must call it.

    The structure goes first and then the tensors' bytes in chunks, because `broadcast_object`
    pickles everything at once, slowly, and cannot pass 2 GB.
    """
    header: Any = None
    if group.rank == root:
        skeleton, tensors = trees.flatten(tree)
        header = [skeleton, [trees.describe(tensor) for tensor in tensors]]
    skeleton, descriptions = group.gather_values(header, "transfer.header")[root]
    if group.rank != root:
        # Pages that are never written cost no memory.
        tensors = [trees.allocate(description) for description in descriptions]
    for pieces in _chunks([trees.as_bytes(tensor) for tensor in tensors]):
        lengths = [len(piece) for piece in pieces]
        if group.rank == root:
            group.broadcast(torch.cat([piece.cpu() for piece in pieces]), root, "transfer.bytes")
            continue
        chunk = torch.empty(sum(lengths), dtype=torch.uint8)
        chunk = group.broadcast(chunk, root, "transfer.bytes")
        if keep:
            for piece, received in zip(pieces, chunk.split(lengths), strict=True):
                piece.copy_(received)
    return trees.unflatten(skeleton, tensors) if keep else None


def _chunks(views: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    pieces: list[Tensor] = []
    room = _CHUNK_BYTES
    for view in views:
        while len(view):
            pieces.append(view[:room])
            view, room = view[room:], room - len(pieces[-1])
            if room == 0:
                yield pieces
                pieces, room = [], _CHUNK_BYTES
    if pieces:
        yield pieces
