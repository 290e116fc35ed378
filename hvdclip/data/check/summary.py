"""Decodes a dataset as training would, and sums up what it holds."""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import time
from array import array
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np

from hvdclip.data.batch import LoadedBatch
from hvdclip.data.dataset import BLOCK, Dataset
from hvdclip.data.description import examples
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.base import Modality
from hvdclip.data.modalities.registry import find_modality
from hvdclip.data.sample import BadRecord, Content

_REQUEST = 4 * BLOCK
_EXAMPLES = 10
_FIRST_SAMPLES = 3
_PROGRESS_SECONDS = 10

log = logging.getLogger(__name__)


class _Measured(NamedTuple):
    digest: int
    sizes: dict[str, float]


@dataclass(frozen=True)
class _Measure:
    modality: Modality

    def __call__(self, content: Content, random: Random | None) -> _Measured:
        sizes = self.modality.measure(content)
        if isinstance(content, str):
            return _Measured(_digest(content.encode()), sizes)
        joined = b"".join(content) if isinstance(content, tuple) else content
        return _Measured(_digest(joined), sizes | {"kilobytes": round(len(joined) / 1000, 1)})


def _digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest(), "little")


class _Tally:
    """Keeps 24 bytes for each sample, to find duplicates."""

    def __init__(self) -> None:
        self.bad: list[BadRecord] = []
        self.sizes: dict[str, Counter[float]] = {}
        self.labels = Counter[int]()
        self.ids, self.contents, self.captions = array("q"), array("Q"), array("Q")

    def add(self, rows: LoadedBatch) -> None:
        self.bad += rows.bad
        self.ids.extend(rows.ids)
        for measured, sample in zip(rows.inputs, rows.samples, strict=True):
            self.contents.append(measured.digest)
            self.captions.append(_digest("\n".join(sample.texts).encode()))
            self.labels.update(sample.labels)
            sizes = [
                *measured.sizes.items(),
                *(("caption_words", len(x.split())) for x in sample.texts),
            ]
            lists = {
                "captions": sample.texts,
                "negatives": sample.negatives,
                "answers": sample.answers,
            }
            sizes += [(f"{name}_per_sample", len(x)) for name, x in lists.items()]
            for name, size in sizes:
                self.sizes.setdefault(name, Counter())[size] += 1


def summarize(dataset: Dataset, *, workers: int, limit: int | None = None) -> dict[str, Any]:
    """The findings, as plain data. With `limit`, they are about runs of samples spread evenly."""
    tally, info = _Tally(), dataset.info
    checked, reported = min(limit or len(dataset), len(dataset)), time.monotonic()
    measure = _Measure(find_modality(info.modality))
    with Loader(dataset, measure, workers=workers) as loader:
        for rows in _in_order(loader, _requests(len(dataset), checked)):
            tally.add(rows)
            if time.monotonic() > reported + _PROGRESS_SECONDS:
                log.info("checked %d of %d samples", len(tally.ids) + len(tally.bad), checked)
                reported = time.monotonic()
    contents, captions = (np.array(x, np.uint64) for x in (tally.contents, tally.captions))
    repeats = _repeats(contents)
    places = [[_place(dataset, tally.ids[at]) for at in pair] for pair in repeats[:_EXAMPLES]]
    return {
        "layout": info.layout,
        "modality": info.modality,
        "fingerprint": info.fingerprint,
        "columns": {role: x[0] if len(x) == 1 else list(x) for role, x in info.columns.items()},
        "examples": examples(dataset, _FIRST_SAMPLES),
        "total": len(dataset),
        "checked": checked,
        "samples": len(tally.ids),
        "sizes": {name: _spread(counts) for name, counts in tally.sizes.items() if any(counts)},
        "classes": [
            {"name": name, "samples": tally.labels[label]}
            for label, name in enumerate(info.classes)
            if name not in info.unused_numbers
        ],
        "multi_label": info.multi_label,
        "scores": info.score_bounds,
        "duplicates": {
            "contents": len(repeats),
            "captions": len(_repeats(captions)) if info.has_texts else 0,
            "pairs": len(_repeats(contents ^ (captions >> np.uint64(1)))) if info.has_texts else 0,
            "examples": places,
        },
        "warnings": list(info.warnings),
        "bad": [dataclasses.asdict(record) for record in tally.bad],
    }


def _requests(total: int, checked: int) -> Iterator[Sequence[int]]:
    size = _REQUEST if checked == total else max(1, min(BLOCK, checked // BLOCK))
    for start in range(0, checked, size):
        first = start * total // checked
        yield range(first, first + min(size, checked - start))


def _in_order(loader: Loader, requests: Iterator[Sequence[int]]) -> Iterator[LoadedBatch]:
    ahead: deque[Future[LoadedBatch]] = deque()
    for ids in requests:
        ahead.append(loader.submit(ids))
        if len(ahead) >= loader.batches_ahead:
            yield ahead.popleft().result()
    yield from (future.result() for future in ahead)


def _repeats(digests: np.ndarray) -> np.ndarray:
    """[n, 2]: for each value met before, its first place and this one."""
    _, firsts, inverse = np.unique(digests, return_index=True, return_inverse=True)
    again = np.flatnonzero(firsts[inverse] != np.arange(len(digests)))
    return np.stack([firsts[inverse][again], again], axis=1)


def _place(dataset: Dataset, index: int) -> str:
    return ", ".join(dataset.locate(index))


def _spread(counts: Counter[float]) -> dict[str, float]:
    values = sorted(counts)
    below = np.cumsum([counts[value] for value in values])
    median = values[int(np.searchsorted(below, below[-1] / 2))]
    return {"min": values[0], "median": median, "max": values[-1]}
