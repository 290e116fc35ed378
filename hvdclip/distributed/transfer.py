"""Sends a full model and optimiser from one worker to those that need it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from hvdclip.distributed import trees
from hvdclip.distributed.group import Group

_CHUNK_BYTES = 32 << 20


def send_tree(group: Group, tree: Any, root: int, receivers: Collection[int]) -> Any:
    """A fresh CPU copy of the root's `tree` on the receivers, else None. All must call it.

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
    chunks = list(_chunks([trees.as_bytes(tensor) for tensor in tensors]))
    if len(receivers) > group.size / 2:
        _broadcast(group, chunks, root, keep=group.rank in receivers)
    else:
        _relay(group, chunks, [root, *sorted(receivers)])
    return trees.unflatten(skeleton, tensors) if group.rank in receivers else None


def _broadcast(group: Group, chunks: list[list[Tensor]], root: int, *, keep: bool) -> None:
    for pieces in chunks:
        if group.rank == root:
            group.broadcast(_joined(pieces), root, "transfer.bytes")
            continue
        chunk = torch.empty(sum(map(len, pieces)), dtype=torch.uint8)
        chunk = group.broadcast(chunk, root, "transfer.bytes")
        if keep:
            _fill(pieces, chunk)


def _relay(group: Group, chunks: list[list[Tensor]], chain: list[int]) -> None:
    """Each worker of the chain passes a chunk on while it receives the next. So every link carries
    the state once, at the same time as the others, and the rest of the group carries nothing."""
    place = chain.index(group.rank) if group.rank in chain else None
    for turn in range(len(chunks) + len(chain) - 2 if chunks else 0):
        data, to = torch.empty(0, dtype=torch.uint8), None
        if place is not None and place + 1 < len(chain) and 0 <= turn - place < len(chunks):
            data, to = _joined(chunks[turn - place]), chain[place + 1]
        received = group.send_receive(data, to, "transfer.bytes")
        if place and 0 <= turn - place + 1 < len(chunks):
            _fill(chunks[turn - place + 1], received)


def _joined(pieces: list[Tensor]) -> Tensor:
    return torch.cat([piece.cpu() for piece in pieces])


def _fill(pieces: list[Tensor], chunk: Tensor) -> None:
    for piece, received in zip(pieces, chunk.split([len(x) for x in pieces]), strict=True):
        piece.copy_(received)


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
