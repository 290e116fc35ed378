"""What the loader makes of a list of sample ids."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from random import Random
from typing import Any, Protocol

from hvdclip.data.sample import BadRecord, Content, Sample

# The seed and the epoch. Evaluation has neither.
Key = tuple[int | None, int | None]


class Transform(Protocol):
    """Decodes and augments one sample's content into a NumPy array, or passes a text on.

    It draws from `random` alone, and is deterministic without it (evaluation). It raises
    `BadSample`, touches no GPU, and is a frozen dataclass, so that its repr can key a cache.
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
    side_inputs: dict[str, list[Any]] = field(default_factory=dict, kw_only=True)
    """By name, what each of the loader's `side_transforms` made of the same content."""
    sources: list[int] = field(default_factory=list, kw_only=True)
    """Where the dataset is a mixture, the part that holds each sample."""


@dataclass(frozen=True)
class ReadyBatch:
    """The same, collated."""

    ids: list[int]
    bad: list[BadRecord]
    batch: Any
    """On the host. It is empty if every sample was bad, and its memory is free once unused."""
    nbytes: int
    seconds: float
    """Its part of the time of all the loaders, were they always busy."""


class BatchLoader(Protocol):
    def submit(
        self, ids: Iterable[int], *, seed: int | None = None, epoch: int | None = None
    ) -> Future[LoadedBatch]:
        """With `epoch`, for training: random draws follow (seed, epoch, id). The future can be
        cancelled until it is done."""
