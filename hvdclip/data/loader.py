"""Reads, decodes and augments lists of samples in the background."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from dataclasses import dataclass
from queue import SimpleQueue
from random import Random

from hvdclip.data.batch import LoadedBatch, Transform
from hvdclip.data.dataset import Dataset
from hvdclip.data.io.processes import Child
from hvdclip.data.modalities.registry import WithModalities
from hvdclip.data.sample import BadRecord, BadSample, Sample
from hvdclip.errors import DataUnavailable
from hvdclip.losses.refill import choose_negatives

_REMOTE_READERS = 16
_CLOSE_SECONDS = 1

Key = tuple[int, int] | None  # The seed and the epoch, in training.


@dataclass
class _Load:
    """The work on one list of ids, wherever it runs."""

    dataset: Dataset
    transform: Transform
    hard_negatives: int | None

    def __call__(self, ids: list[int], key: Key, dropped: Callable[[], bool] = bool) -> LoadedBatch:
        rows = LoadedBatch([], [], [], [])
        with self._readers(ids) as readers:
            for index, read in zip(ids, readers, strict=True):
                if dropped():
                    raise CancelledError
                random = None if key is None else Random(f"{key[0]}/{key[1]}/{index}")
                try:
                    sample = read()
                    texts, negatives = _caption(sample, random), self._negatives(sample, random)
                    rows.inputs.append(self.transform(sample.content, random))
                except BadSample as defect:
                    rows.bad.append(BadRecord(index, *self.dataset.locate(index), str(defect)))
                    continue
                rows.ids.append(index)
                kept = sample.content if isinstance(sample.content, str) else b""
                rows.samples.append(
                    dataclasses.replace(sample, content=kept, texts=texts, negatives=negatives)
                )
        return rows

    @contextlib.contextmanager
    def _readers(self, ids: list[int]) -> Iterator[list[Callable[[], Sample]]]:
        if not self.dataset.remote:
            yield [functools.partial(self.dataset.read, index) for index in ids]
            return
        threads = ThreadPoolExecutor(_REMOTE_READERS)
        try:
            yield [threads.submit(self.dataset.read, index).result for index in ids]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)

    def _negatives(self, sample: Sample, random: Random | None) -> tuple[str, ...]:
        own, wanted = sample.negatives, self.hard_negatives
        if wanted is None:
            return own
        return tuple(own[pick] for pick in choose_negatives(len(own), wanted, random))


def _caption(sample: Sample, random: Random | None) -> tuple[str, ...]:
    if random is None:
        return sample.texts
    # Always one draw, so that the crop does not depend on the number of captions. Python keeps
    # `random()` the same in every version, which it does not promise for `choice`.
    pick = int(random.random() * len(sample.texts))
    return sample.texts[pick : pick + 1]


@dataclass
class _ChildLoad:
    """A `_Load` that, on arriving in its process, takes only its share of the dataset's memory."""

    load: _Load
    processes: int

    def __call__(self, ids: list[int], key: Key) -> LoadedBatch:
        self.load.dataset.share_memory(self.processes)
        self.processes = 1
        return self.load(ids, key)


class _Request:
    """Its future stays pending until the last piece is in, so that it can always be cancelled."""

    def __init__(self, pieces: int, key: Key) -> None:
        self.key = key
        self.future: Future[LoadedBatch] = Future()
        self._pieces: list[LoadedBatch | None] = [None] * pieces
        self._settled = False
        self._lock = threading.Lock()

    def deliver(self, number: int, outcome: LoadedBatch | Exception) -> None:
        with self._lock:
            if self._settled:
                return
            if isinstance(outcome, LoadedBatch):
                self._pieces[number] = outcome
                if any(piece is None for piece in self._pieces):
                    return
            self._settled = True
        if not self.future.set_running_or_notify_cancel():
            return
        if isinstance(outcome, Exception):
            self.future.set_exception(outcome)
            return
        columns = zip(*(vars(piece).values() for piece in self._pieces), strict=True)
        self.future.set_result(
            LoadedBatch(*([x for piece in column for x in piece] for column in columns))
        )


class Loader:
    """Splits each request evenly among `workers` threads or processes; with none, loads at once.

    The result never depends on their number or kind. `hard_negatives` cuts each non-empty list of
    negatives to that length, or refills it from itself.
    """

    def __init__(
        self,
        dataset: Dataset,
        transform: Transform,
        *,
        workers: int,
        processes: bool = False,
        hard_negatives: int | None = None,
    ) -> None:
        self._load = _Load(dataset, transform, hard_negatives)
        self._children = [
            Child(WithModalities(_ChildLoad(self._load, workers)))
            for _ in range(workers * processes)
        ]
        self._pending: set[Future[LoadedBatch]] = set()
        self._closed = False
        self._outage: DataUnavailable | None = None
        # A queue for each, so that a place in the batch always meets the same process's cache.
        self._queues: list[SimpleQueue[tuple[_Request, int, list[int]] | None]] = [
            SimpleQueue() for _ in range(workers)
        ]
        self._threads = [
            threading.Thread(target=self._serve, args=[n], name=f"hvdclip-loader-{n}", daemon=True)
            for n in range(workers)
        ]
        for thread in self._threads:
            thread.start()

    def submit(
        self, ids: Iterable[int], *, seed: int | None = None, epoch: int | None = None
    ) -> Future[LoadedBatch]:
        """With `epoch`, for training: the crop and the one caption follow (seed, epoch, id)."""
        if self._closed:
            raise RuntimeError("the loader is closed")
        wanted = [int(index) for index in ids]
        pieces = max(1, min(len(self._queues), len(wanted)))
        request = _Request(pieces, None if epoch is None else (seed or 0, epoch))
        if not self._queues:
            self._run(request, 0, wanted)
            return request.future
        self._pending.add(request.future)
        request.future.add_done_callback(self._pending.discard)
        for n in range(pieces):
            piece = wanted[len(wanted) * n // pieces : len(wanted) * (n + 1) // pieces]
            self._queues[n].put((request, n, piece))
        return request.future

    def _serve(self, number: int) -> None:
        while work := self._queues[number].get():
            self._run(*work)

    def _run(self, request: _Request, number: int, ids: list[int]) -> None:
        outcome: LoadedBatch | Exception
        try:
            if request.future.done():
                outcome = CancelledError()
            elif self._outage is not None:  # What was ordered ahead must not wait all over again.
                outcome = self._outage
            elif self._children:
                outcome = self._children[number](ids, request.key)
            else:
                outcome = self._load(ids, request.key, request.future.done)
        except DataUnavailable as error:
            outcome = self._outage = error
        except Exception as error:
            outcome = error
        request.deliver(number, outcome)

    def close(self) -> None:
        """Cancels what is pending. A thread that is stuck in a read is left behind."""
        self._closed = True
        for future in list(self._pending):
            future.cancel()
        for queue in self._queues:
            queue.put(None)
        for child in self._children:
            child.close()
        for thread in self._threads:
            thread.join(_CLOSE_SECONDS / len(self._threads))

    def __enter__(self) -> Loader:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
