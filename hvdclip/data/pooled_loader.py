"""What all loaders share: processes that load and collate whole batches."""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from hvdclip.data.batch import Key, LoadedBatch, ReadyBatch
from hvdclip.data.forks.child import stop_if_cancelled
from hvdclip.data.forks.pool import Answer, ForkPool
from hvdclip.data.forks.segments import Pin

Result = TypeVar("Result")
Self = TypeVar("Self", bound="PooledLoader")
Collate = Callable[[LoadedBatch], Any]
# What loads a list of ids for a key, and what collates its result.
Subject = tuple[Callable[..., LoadedBatch], Collate | None]

STREAM_BYTES = 1 << 30


class PooledLoader:
    """Each batch goes to one of `workers` forked processes; with none, it is loaded at once.

    The result never depends on their number. They are forked on first use, and see this process as
    it was then.
    """

    def __init__(self, load: Callable[..., LoadedBatch], workers: int) -> None:
        self._load, self.workers = load, workers
        self.batches_ahead = workers + 2 if workers else 1
        """How many must be on order to keep all processes busy."""
        self._collate: Collate | None = None
        self._started: ForkPool | None = None
        self._closed = False

    def collate_with(self, collate: Collate, pin: Pin | None = None) -> None:
        """Forks the processes, unless they have this very function. It must not touch a GPU."""
        if collate != self._collate:
            if self._started is not None:
                self._started.close()
            self._collate = collate
            self._started = ForkPool((self._load, collate), self.workers, pin)

    def submit(
        self, ids: Iterable[int], *, seed: int | None = None, epoch: int | None = None
    ) -> Future[LoadedBatch]:
        """With `epoch`, for training: random draws follow (seed, epoch, id). The future can be
        cancelled until it is done."""
        return self._submit(_load, ids, (seed, epoch), lambda answer: answer.value)

    def submit_collated(
        self,
        ids: Iterable[int],
        *,
        seed: int | None = None,
        epoch: int | None = None,
        finish: Callable[[ReadyBatch], ReadyBatch] = lambda ready: ready,
    ) -> Future[ReadyBatch]:
        """The same after `collate_with`. `finish` runs in this process, in the background."""
        ready = functools.partial(_ready, finish, max(1, len(self._pool())))
        return self._submit(_load_and_collate, ids, (seed, epoch), ready)

    def stream(self, batches: Sequence[Iterable[int]]) -> Generator[ReadyBatch, None, None]:
        """For evaluation: in order, with two batches or at most `STREAM_BYTES` loaded ahead."""
        ahead: deque[Future[ReadyBatch]] = deque()
        waiting, room, largest = deque(batches), 2, 1
        try:
            while waiting or ahead:
                while waiting and len(ahead) < min(room, self.batches_ahead):
                    ahead.append(self.submit_collated(waiting.popleft()))
                largest = max(largest, ahead[0].result().nbytes)
                room = max(2, STREAM_BYTES // largest)
                yield ahead.popleft().result()
        finally:
            for future in ahead:
                future.cancel()

    def close(self) -> None:
        """Cancels what is pending. Batches that have been delivered stay valid."""
        self._closed = True
        if self._started is not None:
            self._started.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _pool(self) -> ForkPool:
        if self._closed:
            raise RuntimeError("the loader is closed")
        if self._started is None:
            self._started = ForkPool((self._load, None), self.workers)
        return self._started

    def _read_ahead(self, ids: list[int]) -> Sequence[Future[Any]]:
        """What `load` takes after the ids and the key."""
        return ()

    def _submit(
        self,
        function: Callable[..., Any],
        ids: Iterable[int],
        key: Key,
        finish: Callable[[Answer], Result],
    ) -> Future[Result]:
        wanted, pool = [int(index) for index in ids], self._pool()
        needs = functools.partial(self._read_ahead, wanted)
        return pool.submit(function, wanted, key, finish=finish, rows=len(wanted), needs=needs)


def _load(subject: Subject, *arguments: Any) -> LoadedBatch:
    return subject[0](*arguments)


def _load_and_collate(subject: Subject, *arguments: Any) -> tuple[Any, ...]:
    load, collate = subject
    assert collate is not None
    rows = load(*arguments)
    stop_if_cancelled()
    return rows.ids, rows.bad, collate(rows) if rows.ids else {}


def _ready(
    finish: Callable[[ReadyBatch], ReadyBatch], processes: int, answer: Answer
) -> ReadyBatch:
    ids, bad, batch = answer.value
    return finish(ReadyBatch(ids, bad, batch, answer.nbytes, answer.seconds / processes))
