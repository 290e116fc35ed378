"""Has this worker's micro-batches of the next steps ready before they are needed."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from hvdclip.data.batch import BatchLoader, LoadedBatch
from hvdclip.data.dataset import Dataset
from hvdclip.data.io.retries import SECONDS_WHILE_STOPPING
from hvdclip.data.sample import BadRecord
from hvdclip.elastic.lifecycle import lifecycle
from hvdclip.errors import DataUnavailable
from hvdclip.models.compute import Compute
from hvdclip.training.objectives.base import Batch, Objective
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.shares import micro_batches

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class MicroBatch:
    start: int
    """Its first row in the global batch, which keys its random numbers."""
    ids: list[int]
    bad: list[BadRecord]
    batch: Batch
    """Empty if every sample was bad."""
    seconds: float = 0.0
    """How long the loaders took for it, once they had finished the one before."""


@dataclass(frozen=True)
class TrainData:
    dataset: Dataset
    loader: BatchLoader
    batches_ahead: int = 0
    """How many micro-batches must be on order to keep the loader's workers busy."""


class Prefetcher:
    """Serves the plan's steps from `first_step` on, in one group. A reset makes a new one."""

    def __init__(
        self,
        data: TrainData,
        objective: Objective,
        compute: Compute,
        plan: TrainingPlan,
        rows_at: Callable[[int], range],
        first_step: int,
    ) -> None:
        """`rows_at` gives this worker's rows of a step, and is asked as that step is ordered."""
        self._loader, self._objective, self._compute = data.loader, objective, compute
        self._plan, self._rows_at, self._batches_ahead = plan, rows_at, data.batches_ahead
        self.first_open_step = first_step
        """The first step that has not been ordered."""
        self.waited = 0.0
        """The seconds that the last `next` took."""
        self._last_collated = 0.0
        self._collator = ThreadPoolExecutor(1, "collate")
        self._ahead: deque[list[tuple[Future[LoadedBatch], Future[MicroBatch]]]] = deque()
        self._order_next()

    def next(self) -> list[MicroBatch]:
        """Raises `DataUnavailable`, also if the job must stop and the data is late."""
        start = time.perf_counter()
        futures = [collated for _, collated in self._ahead[0]]
        while wait(futures, SECONDS_WHILE_STOPPING).not_done:
            if lifecycle.must_stop:
                raise DataUnavailable("the data did not come before the stop.")
        ready = [collated.result() for collated in futures]
        self._ahead.popleft()
        while self._has_room() and self._order_next():
            pass
        self.waited = time.perf_counter() - start
        return ready

    def close(self) -> None:
        for futures in self._ahead:
            for loading, _ in futures:
                loading.cancel()
        self._collator.shutdown(cancel_futures=True)

    def _has_room(self) -> bool:
        batches = sum(max(1, len(futures)) for futures in self._ahead)
        return len(self._ahead) < _STEPS_AHEAD or batches < self._batches_ahead

    def _order_next(self) -> bool:
        if (step := self.first_open_step) >= self._plan.end:
            return False
        self.first_open_step += 1
        sampler, seed = self._plan.sampler, self._plan.batch.seed
        epoch, epoch_step = self._plan.place_of(step)
        ids = sampler.batch(epoch, epoch_step)
        self._ahead.append([])
        for rows in micro_batches(self._rows_at(step), self._plan.batch.batch_size):
            ordered = time.perf_counter()
            loading = self._loader.submit(ids[rows.start : rows.stop], seed=seed, epoch=epoch)
            collating = self._collator.submit(self._collate, rows.start, ordered, loading)
            self._ahead[-1].append((loading, collating))
        return True

    def _collate(self, start: int, ordered: float, loading: Future[LoadedBatch]) -> MicroBatch:
        rows, objective = loading.result(), self._objective
        batch = objective.pin(objective.collate(rows), self._compute) if rows.ids else {}
        began, self._last_collated = max(ordered, self._last_collated), time.perf_counter()
        return MicroBatch(start, rows.ids, rows.bad, batch, self._last_collated - began)
