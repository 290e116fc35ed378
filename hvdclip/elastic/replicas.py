"""Compares the workers' copies of the weights and the optimiser, and picks the one to trust."""

from __future__ import annotations

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hvdclip.distributed import trees

NEW, DAMAGED = -1, -2  # A worker's version is one of these, or its count of commits.

_ROW_BYTES = 4 * 4093  # An odd number of words, so that flipping every sign changes a row's sum.
# Unlike devices or thread counts round an update differently, and over a run that adds up.
_ROUNDING_EPSILONS = 256


@dataclass(frozen=True)
class Election:
    version: int
    source: int
    behind: list[int]
    differing: list[int]
    """The ranks that are at the source's step, but have another checksum."""
    tied: list[int]
    """All ranks at that step, if no checksum has more workers than any other."""


@dataclass(frozen=True)
class Repair:
    """A difference that a sync has found between workers at one step."""

    workers: list[dict[str, Any]]
    distance: float
    undecided: bool
    """It was more than rounding, and no majority showed who was right."""
    went_back: bool

    def __str__(self) -> str:
        who = ", ".join(f"rank {x['rank']} on {x['host']}" for x in self.workers)
        found = f"the weights or the optimiser state of {who} differed by {self.distance:.1e}"
        if self.went_back:
            return f"{found}, with no majority to show whose were right. Going back to saved ones."
        if self.undecided:
            return (
                f"{found}, with no majority to show whose were right. All now have the first's, "
                "which may be wrong. Give ElasticState load_checkpoint= to go back instead."
            )
        return f"{found} from the others', and have been replaced."


def elect(versions: Sequence[int], checksums: Sequence[int]) -> Election:
    """The source is the longest-serving worker with the highest step's commonest checksum."""
    best, ranks = max(versions), range(len(versions))
    if best < 0:
        source = versions.index(min(versions))  # Unlike a joiner, a damaged one knows the job.
        return Election(min(versions), source, [x for x in ranks if x != source], [], [])
    in_sync = [rank for rank in ranks if versions[rank] == best]
    (winner, votes), *rest = Counter(checksums[rank] for rank in in_sync).most_common()
    return Election(
        version=best,
        source=next(rank for rank in in_sync if checksums[rank] == winner),
        behind=[rank for rank in ranks if versions[rank] != best],
        differing=[rank for rank in in_sync if checksums[rank] != winner],
        tied=in_sync if rest and rest[0][1] == votes else [],
    )


def checksum(tensors: Mapping[str, Tensor]) -> int:
    """An int64 of every bit, the same on any device.

    Each tensor is read as a matrix of integers, and only the sums of its rows and columns leave
    the device. Integer sums do not depend on their order.
    """
    digest = hashlib.blake2b(digest_size=8)
    for name in sorted(tensors):
        raw = trees.as_bytes(tensors[name].to_dense())
        raw = raw.clone() if raw.storage_offset() % 4 else raw
        row_bytes = len(raw) - len(raw) % _ROW_BYTES
        pieces = [raw[row_bytes:]]
        if row_bytes:
            words = raw[:row_bytes].view(torch.int32).view(-1, _ROW_BYTES // 4)
            pieces += [words.sum(axis, dtype=torch.int32).view(torch.uint8) for axis in (0, 1)]
        digest.update(name.encode() + torch.cat(pieces).cpu().numpy().tobytes())
    return int.from_bytes(digest.digest(), "little", signed=True)


def distance(own: Mapping[str, Tensor], other: Mapping[str, Tensor]) -> tuple[float, bool]:
    """The largest relative L2 distance of any tensor, and whether all are within rounding."""
    if {k: x.shape for k, x in own.items()} != {k: x.shape for k, x in other.items()}:
        return math.inf, False
    largest, is_rounding = 0.0, True
    for name, tensor in own.items():
        ours, theirs = tensor.detach().cpu().double(), other[name].cpu().double()
        if not torch.equal(ours, theirs):
            relative = float(((ours - theirs).norm() / theirs.norm()).nan_to_num(*[math.inf] * 2))
            epsilon = torch.finfo(tensor.dtype).eps if tensor.is_floating_point() else 0
            largest = max(largest, relative)
            is_rounding &= relative <= min(_ROUNDING_EPSILONS * epsilon, 1e-4)
    return largest, is_rounding
