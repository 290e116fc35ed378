"""What the loader makes of a list of sample ids."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass
from random import Random
from typing import Any, Protocol

from hvdclip.data.sample import BadRecord, Content, Sample


class Transform(Protocol):
    """Decodes and augments one sample's content into a NumPy array, or passes a text on.

    It draws from `random` alone, and is deterministic without it (evaluation). It raises
    `BadSample`, needs no torch, and is a frozen dataclass, so that it can go to a loader process
    and its repr can key a cache.
    """

    def __call__(self, content: Content, random: Random | None) -> Any: ...


@dataclass(frozen=True)
class LoadedBatch:
    """The usable samples among the ids asked for, in their order, and the bad ones."""

    ids: list[int]
    inputs: list[Any]
    """What `Transform` made of each sample's content."""
    samples: list[Sample]
    """With no `content` but a text. In training, `texts` is the one caption drawn this epoch."""
    bad: list[BadRecord]


class BatchLoader(Protocol):
    def submit(
        self, ids: Iterable[int], *, seed: int | None = None, epoch: int | None = None
    ) -> Future[LoadedBatch]:
        """With `epoch`, for training: random draws follow (seed, epoch, id). The future can be
        cancelled until it is done."""
