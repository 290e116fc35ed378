"""Has this worker's micro-batches of the next steps ready before they are needed."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from hvdclip.data.batch import BatchLoader, LoadedBatch
from hvdclip.data.dataset import Dataset
from hvdclip.data.io.retries import SECONDS_WHILE_STOPPING
from hvdclip.data.sample import BadRecord
from hvdclip.distributed.group import Group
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
        group: Group,
        first_step: int,
    ) -> None:
        self._loader, self._objective, self._compute = data.loader, objective, compute
        total, batch, self._plan = plan.global_batch_size, plan.batch, plan
        self._rows = micro_batches(
            total, batch.batch_size, group.rank, group.size, fixed=batch.fixed_micro_batches
        )
        self._steps = iter(range(first_step, plan.end))
        self._steps_ahead = max(_STEPS_AHEAD, -(-data.batches_ahead // max(1, len(self._rows))))
        self._collator = ThreadPoolExecutor(1, "collate")
        self._ahead: deque[list[tuple[Future[LoadedBatch], Future[MicroBatch]]]] = deque()
        self._order_next()

    def next(self) -> list[MicroBatch]:
        """Raises `DataUnavailable`, also if the job must stop and the data is late."""
        futures = [collated for _, collated in self._ahead[0]]
        while wait(futures, SECONDS_WHILE_STOPPING).not_done:
            if lifecycle.must_stop:
                raise DataUnavailable("the data did not come before the stop.")
        ready = [collated.result() for collated in futures]
        self._ahead.popleft()
        while len(self._ahead) < self._steps_ahead and self._order_next():
            pass
        return ready

    def close(self) -> None:
        for futures in self._ahead:
            for loading, _ in futures:
                loading.cancel()
        self._collator.shutdown(cancel_futures=True)

    def _order_next(self) -> bool:
        if (step := next(self._steps, None)) is None:
            return False
        sampler, seed = self._plan.sampler, self._plan.batch.seed
        epoch, epoch_step = self._plan.place_of(step)
        ids = sampler.batch(epoch, epoch_step)
        self._ahead.append([])
        for rows in self._rows:
            loading = self._loader.submit(ids[rows.start : rows.stop], seed=seed, epoch=epoch)
            collating = self._collator.submit(self._collate, rows.start, loading)
            self._ahead[-1].append((loading, collating))
        return True

    def _collate(self, start: int, loading: Future[LoadedBatch]) -> MicroBatch:
        rows, objective = loading.result(), self._objective
        batch = objective.pin(objective.collate(rows), self._compute) if rows.ids else {}
        return MicroBatch(start, rows.ids, rows.bad, batch)
