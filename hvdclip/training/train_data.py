"""The training data, and the way from a list of its sample ids to a collated micro-batch."""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from weakref import WeakSet

from hvdclip.data.batch import ReadyBatch
from hvdclip.data.dataset import Dataset
from hvdclip.data.pooled_loader import PooledLoader
from hvdclip.models.compute import Compute
from hvdclip.models.transfer import segment_pin
from hvdclip.training.objectives.base import Objective
from hvdclip.training.objectives.nested import tensor_bytes


@dataclass(frozen=True)
class TrainData:
    dataset: Dataset
    loader: PooledLoader
    batches_ahead: int = 0
    """How many micro-batches must be on order to keep the loader's workers busy."""

    @classmethod
    def start(
        cls, dataset: Dataset, loader: PooledLoader, objective: Objective, compute: Compute
    ) -> TrainData:
        """Forks the loader's processes now, while this one has few threads and no optimiser."""
        loader.collate_with(objective.collate, segment_pin(compute.device))
        return cls(dataset, loader, loader.batches_ahead)


class Collator:
    """Has the loader's processes collate micro-batches. They outlive it."""

    def __init__(self, data: TrainData, objective: Objective, compute: Compute) -> None:
        self._loader, self._objective, self._compute = data.loader, objective, compute
        self._loader.collate_with(objective.collate, segment_pin(compute.device))
        self._ordered: WeakSet[Future[ReadyBatch]] = WeakSet()

    def submit(self, ids: Iterable[int], *, seed: int, epoch: int) -> Future[ReadyBatch]:
        """The future can be cancelled until it is done."""
        future = self._loader.submit_collated(ids, seed=seed, epoch=epoch, finish=self._finish)
        self._ordered.add(future)
        return future

    def close(self) -> None:
        """Cancels what is pending."""
        for future in list(self._ordered):
            future.cancel()

    def _finish(self, ready: ReadyBatch) -> ReadyBatch:
        """Only a batch that did not come in shared memory is still to be pinned or measured."""
        batch = self._objective.pin(ready.batch, self._compute)
        return replace(ready, batch=batch, nbytes=ready.nbytes or tensor_bytes(batch))
