"""Has this worker's micro-batches of the next steps ready before they are needed."""

from __future__ import annotations

from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass

from hvdclip.data.batch import LoadedBatch
from hvdclip.data.io.retries import SECONDS_WHILE_STOPPING
from hvdclip.data.loader import Loader
from hvdclip.data.sample import BadRecord
from hvdclip.data.sampler import Sampler
from hvdclip.elastic.lifecycle import lifecycle
from hvdclip.errors import DataUnavailable
from hvdclip.models.compute import Compute
from hvdclip.training.objectives.base import Batch, Objective

_STEPS_AHEAD = 2


@dataclass(frozen=True)
class MicroBatch:
    start: int
    """Its first row in the global batch, which keys its random numbers."""
    ids: list[int]
    bad: list[BadRecord]
    batch: Batch
    """Empty if every sample was bad."""


class Prefetcher:
    """Serves `steps` in order, for one plan. A reset makes a new one."""

    def __init__(
        self,
        loader: Loader,
        order: Sampler,
        objective: Objective,
        compute: Compute,
        *,
        seed: int,
        plan: list[range],
        steps: range,
    ) -> None:
        self._loader, self._order, self._objective = loader, order, objective
        self._compute, self._seed, self._plan = compute, seed, plan
        self._steps = iter(steps)
        self._packer = ThreadPoolExecutor(1, "pack")
        self._ahead: deque[list[tuple[Future[LoadedBatch], Future[MicroBatch]]]] = deque()
        self._order_next()

    def next(self) -> list[MicroBatch]:
        """Raises `DataUnavailable`, also if the job must stop and the data is late."""
        futures = [packed for _, packed in self._ahead[0]]
        while wait(futures, SECONDS_WHILE_STOPPING).not_done:
            if lifecycle.must_stop:
                raise DataUnavailable("the data did not come before the stop.")
        ready = [packed.result() for packed in futures]
        self._ahead.popleft()
        while len(self._ahead) < _STEPS_AHEAD and self._order_next():
            pass
        return ready

    def close(self) -> None:
        for futures in self._ahead:
            for loading, _ in futures:
                loading.cancel()
        self._packer.shutdown(wait=False, cancel_futures=True)

    def _order_next(self) -> bool:
        if (step := next(self._steps, None)) is None:
            return False
        epoch, epoch_step = divmod(step, self._order.steps_per_epoch)
        ids = self._order.batch(epoch, epoch_step)
        self._ahead.append([])
        for rows in self._plan:
            loading = self._loader.submit(ids[rows.start : rows.stop], seed=self._seed, epoch=epoch)
            self._ahead[-1].append((loading, self._packer.submit(self._pack, rows.start, loading)))
        return True

    def _pack(self, start: int, loading: Future[LoadedBatch]) -> MicroBatch:
        rows = loading.result()
        batch = self._objective.collate(rows) if rows.ids else {}
        pinned = {name: self._compute.pin(packed) for name, packed in batch.items()}
        return MicroBatch(start, rows.ids, rows.bad, pinned)
