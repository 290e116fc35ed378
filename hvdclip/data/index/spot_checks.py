"""Looks at a spread of a dataset's samples, where looking at all would take too long."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.sample import BadSample

Item = TypeVar("Item")
Result = TypeVar("Result")

_PROBES = 64
_THREADS = 32


def spread(size: int, most: int = _PROBES) -> list[int]:
    count = min(size, most)
    return [n * size // count for n in range(count)]


def map_waiting(
    function: Callable[[Item], Result], items: Iterable[Item], remote: bool
) -> list[Result]:
    """`map`, with many calls at once where each waits on a network."""
    if not remote:
        return list(map(function, items))
    with ThreadPoolExecutor(_THREADS) as threads:
        return list(threads.map(function, items))


def content_digest(dataset: Dataset) -> str:
    """Tells apart datasets of loose files that have the same names."""

    def digest(index: int) -> list[object]:
        try:
            sample = dataset.read(index)
        except BadSample:
            return []
        parts = sample.content if isinstance(sample.content, tuple) else [sample.content]
        hashes = [hashlib.sha256(x).hexdigest() for x in parts if isinstance(x, bytes)]
        return [hashes, sample.texts, sample.labels]

    return digest_of(map_waiting(digest, spread(len(dataset)), dataset.remote))
