"""Reads, decodes and augments lists of samples in the background."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from random import Random
from typing import Any

import numpy as np

from hvdclip.data.batch import Key, LoadedBatch, Transform
from hvdclip.data.dataset import BLOCK, Dataset
from hvdclip.data.digests import ContentDigest
from hvdclip.data.forks.child import stop_if_cancelled
from hvdclip.data.forks.pool import ForkPool
from hvdclip.data.mixture import Mixture
from hvdclip.data.pooled_loader import PooledLoader
from hvdclip.data.sample import BadRecord, BadSample, Content, Sample
from hvdclip.errors import DataUnavailable
from hvdclip.losses.refill import choose_negatives

_REMOTE_THREADS = 16
_RUN_BYTES = 1 << 20


class Loader(PooledLoader):
    """`hard_negatives` cuts each non-empty list of negatives to that length, or refills it from
    itself. Each of the `side_transforms` also reads every sample, with the draws that `transform`
    gets, so that it sees the same crop.

    Remote data is fetched by blocks, and cached in the process that fetched it. So several loaders
    get it from as many readers, each of which has its own blocks.
    """

    def __init__(
        self,
        dataset: Dataset,
        transform: Transform,
        *,
        workers: int,
        hard_negatives: int | None = None,
        side_transforms: Mapping[str, Transform] | None = None,
    ) -> None:
        load = _Load(_Reader(dataset), transform, hard_negatives, side_transforms or {})
        super().__init__(load, workers)
        readers = workers if dataset.remote and workers > 1 else 0
        self._readers = ForkPool(_Reader(dataset, sharers=readers), readers)

    def submit_digests(self, ids: Iterable[int], *, seed: int, epoch: int) -> Future[LoadedBatch]:
        """As `submit`, but nothing is decoded: the inputs are the digests of the contents."""
        return self._submit(_load_digests, ids, (seed, epoch), lambda answer: answer.value)

    def close(self) -> None:
        super().close()
        self._readers.close()

    def _read_ahead(self, ids: list[int]) -> Sequence[Future[Any]]:
        parts: dict[int, list[int]] = {}
        for index in ids if len(self._readers) else ():
            parts.setdefault(index // BLOCK % len(self._readers), []).append(index)
        return [
            self._readers.submit(_fetch, part, finish=lambda x: x.value, rows=len(ids), process=n)
            for n, part in parts.items()
        ]


@dataclass
class _Reader:
    dataset: Dataset
    sharers: int = 1
    """How many processes are about to share the dataset's memory bound."""
    outage: DataUnavailable | None = None

    def __call__(self, ids: list[int]) -> Iterator[Sample | BadSample]:
        if self.outage is not None:  # What was ordered ahead must not wait all over again.
            raise self.outage
        self.dataset.share_memory(self.sharers)
        self.sharers = 1
        with self._reads(ids) as reads:
            for read in reads:
                stop_if_cancelled()
                try:
                    yield read()
                except BadSample as defect:
                    yield defect
                except DataUnavailable as error:
                    self.outage = error
                    raise

    @contextlib.contextmanager
    def _reads(self, ids: list[int]) -> Iterator[list[Callable[[], Sample]]]:
        if not self.dataset.remote:
            yield [functools.partial(self.dataset.read, index) for index in ids]
            return
        threads = ThreadPoolExecutor(_REMOTE_THREADS)
        try:
            yield [threads.submit(self.dataset.read, index).result for index in ids]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)


def _fetch(reader: _Reader, ids: list[int]) -> np.ndarray:
    """Pickled, so that the training process passes it on without opening it."""
    return np.frombuffer(pickle.dumps(dict(zip(ids, reader(ids), strict=True))), np.uint8)


@dataclass
class _Load:
    """The work on one list of ids, wherever it runs."""

    reader: _Reader
    transform: Transform
    hard_negatives: int | None
    side_transforms: Mapping[str, Transform]

    def __call__(self, ids: list[int], key: Key, *fetched: np.ndarray) -> LoadedBatch:
        known = {index: x for part in fetched for index, x in pickle.loads(part.data).items()}
        samples = [known[index] for index in ids] if fetched else _in_runs(self.reader(ids))
        rows, (seed, epoch) = LoadedBatch([], [], [], []), key
        for index, sample in zip(ids, samples, strict=True):
            stop_if_cancelled()
            random = None if epoch is None else Random(f"{seed or 0}/{epoch}/{index}")
            try:
                if isinstance(sample, BadSample):
                    raise sample
                texts, negatives = _caption(sample, random), self._negatives(sample, random)
                prepared, sides = self._prepare(sample.content, random)
            except BadSample as defect:
                rows.bad.append(BadRecord(index, *self.reader.dataset.locate(index), str(defect)))
                continue
            rows.ids.append(index)
            rows.inputs.append(prepared)
            for name, side in sides.items():
                rows.side_inputs.setdefault(name, []).append(side)
            kept = sample.content if isinstance(sample.content, str) else b""
            rows.samples.append(
                dataclasses.replace(sample, content=kept, texts=texts, negatives=negatives)
            )
        if isinstance(self.reader.dataset, Mixture):
            rows.sources.extend(map(self.reader.dataset.source_of, rows.ids))
        return rows

    def _prepare(self, content: Content, random: Random | None) -> tuple[Any, dict[str, Any]]:
        others = {
            name: transform(content, copy.copy(random))
            for name, transform in self.side_transforms.items()
            if transform != self.transform
        }
        prepared = self.transform(content, random)
        return prepared, dict.fromkeys(self.side_transforms, prepared) | others

    def _negatives(self, sample: Sample, random: Random | None) -> tuple[str, ...]:
        own, wanted = sample.negatives, self.hard_negatives
        if wanted is None:
            return own
        return tuple(own[pick] for pick in choose_negatives(len(own), wanted, random))


def _load_digests(subject: tuple[_Load, Any], *arguments: Any) -> LoadedBatch:
    load = dataclasses.replace(subject[0], transform=ContentDigest(), side_transforms={})
    return load(*arguments)


def _in_runs(samples: Iterator[Sample | BadSample]) -> Iterator[Sample | BadSample]:
    """Reads small samples in a row, since decoding drives the reader's code from the caches."""
    run, held = [], 0
    for sample in samples:
        run.append(sample)
        content = sample.content if isinstance(sample, Sample) else b""
        held += sum(map(len, content)) if isinstance(content, tuple) else len(content)
        if held > _RUN_BYTES:
            yield from run
            run, held = [], 0
    yield from run


def _caption(sample: Sample, random: Random | None) -> tuple[str, ...]:
    if random is None:
        return sample.texts
    # Always one draw, so that the crop does not depend on the number of captions. Python keeps
    # `random()` the same in every version, which it does not promise for `choice`.
    pick = int(random.random() * len(sample.texts))
    return sample.texts[pick : pick + 1]
