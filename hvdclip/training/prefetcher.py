"""Has this worker's micro-batches ready before they are needed, within a number of bytes.

A step goes through its micro-batches twice. Between the two passes they are held on the device, as
far as there is room, and the rest are loaded again.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from dataclasses import dataclass

import numpy as np
import torch

from hvdclip.data.custom.fingerprint import summarize
from hvdclip.data.io.retries import SECONDS_WHILE_STOPPING
from hvdclip.data.sample import BadRecord
from hvdclip.elastic.lifecycle import lifecycle
from hvdclip.elastic.replicas import checksum
from hvdclip.errors import DataUnavailable, UserError
from hvdclip.models.compute import Compute
from hvdclip.training.micro_batch_size import MicroBatchSize
from hvdclip.training.objectives.base import Batch, Objective
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.shares import micro_batches
from hvdclip.training.train_data import Collator, ReadyBatch, TrainData

_STEPS_AHEAD = 2
# With fewer, loading could not overlap with computing. More would gain nothing.
_FEWEST_ORDERS, _MOST_ORDERS = 2, 256


@dataclass
class PrefetchBudget:
    host_bytes: int
    """For the micro-batches that are on order, and on a CPU also for those that are held."""
    held_bytes: int
    was_exceeded: bool = False
    """Whether some step's share has been larger than either."""

    @classmethod
    def on(cls, device: torch.device, megabytes: int) -> PrefetchBudget:
        host = megabytes << 20
        if device.type == "cpu":
            return cls(host, host * 3 // 4)
        return cls(host, max(host, torch.cuda.get_device_properties(device).total_memory // 10))


@dataclass(frozen=True)
class MicroBatch:
    start: int
    """Its first row in the global batch, which keys its random numbers."""
    ids: list[int]
    batch: Batch
    """Empty if every sample was bad."""


@dataclass(frozen=True)
class Loaded:
    """What became of the samples of one micro-batch."""

    ids: list[int]
    bad: list[BadRecord]
    count: int
    nbytes: int


@dataclass
class _Cut:
    start: int
    ids: np.ndarray
    order: Future[ReadyBatch] | None = None
    loaded: Loaded | None = None
    held: MicroBatch | None = None
    checksum: int | None = None


class _Share:
    def __init__(self, rows: range, global_ids: np.ndarray, epoch: int, limit: int) -> None:
        self.rows, self.epoch, self.ids = rows, epoch, global_ids
        self.seconds = 0.0
        self.cut(limit)

    def cut(self, limit: int) -> None:
        pieces = micro_batches(self.rows, limit)
        self.cuts = {x.start: _Cut(x.start, self.ids[x.start : x.stop]) for x in pieces}
        self.held_bytes = 0
        self.rewind()

    def rewind(self) -> None:
        self.wanted = OrderedDict((k, x) for k, x in self.cuts.items() if x.held is None)
        """Those that must be loaded, in the order in which the step will ask for them."""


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
        size: MicroBatchSize,
        budget: PrefetchBudget,
    ) -> None:
        """`rows_at` gives this worker's rows of a step, and is asked as that step is ordered."""
        self._collator = Collator(data, objective, compute)
        self._objective, self._compute, self._batches_ahead = objective, compute, data.batches_ahead
        self._plan, self._rows_at, self._size, self._budget = plan, rows_at, size, budget
        self.first_open_step = first_step
        """The first step that has not been ordered."""
        self.waited = 0.0
        """The seconds that the current step has spent in getting micro-batches."""
        self._shares: deque[_Share] = deque()
        self._ordered_rows, self._row_bytes = 0, 0.0

    @property
    def rows(self) -> range:
        """This worker's share of the current step."""
        return self._shares[0].rows

    @property
    def global_batch_size(self) -> int:
        return self._plan.global_batch_size

    @property
    def loading(self) -> float:
        """The seconds that the loaders have worked for the current step."""
        return self._shares[0].seconds

    def begin_step(self) -> None:
        began = time.perf_counter()
        self._order_more()
        self.waited = time.perf_counter() - began

    def first_pass(self) -> Iterator[MicroBatch]:
        """The current step's micro-batches that have a usable sample.

        Raises `DataUnavailable`, also if the job must stop and the data is late.
        """
        self._shares[0].rewind()
        for start in self._shares[0].cuts:
            if (micro_batch := self.get(start, is_needed_again=True)).ids:
                yield micro_batch

    def get(self, start: int, *, is_needed_again: bool = False) -> MicroBatch:
        """The current step's micro-batch that begins at that row."""
        began, share = time.perf_counter(), self._shares[0]
        cut = share.cuts[start]
        micro_batch = cut.held or self._receive(share, cut)
        if is_needed_again and cut.held is None:
            share.wanted[start] = cut
        self._order_more()
        self.waited += time.perf_counter() - began
        return micro_batch

    def load_any(self, start: int) -> MicroBatch:
        """Reads anew any worker's micro-batch of the current step, where the cuts are fixed."""
        own, limit = self._shares[0], self._size.limit
        share = _Share(range(len(own.ids))[start : start + limit], own.ids, own.epoch, limit)
        return self._receive(share, share.cuts[start])

    def loaded(self) -> list[Loaded]:
        """After the first pass."""
        return [x.loaded for x in self._shares[0].cuts.values() if x.loaded]

    def send_ahead(self) -> None:
        """Starts the copy of the next step's first micro-batch, while the device is still busy."""
        if self._compute.device.type == "cpu" or len(self._shares) < 2:
            return
        share = self._shares[1]
        cut = next(iter(share.cuts.values()), None)
        if cut and cut.order and cut.order.done() and cut.order.exception() is None:
            with contextlib.suppress(torch.OutOfMemoryError):  # Its own step tries again.
                self._receive(share, cut)

    def halve(self) -> None:
        """Cuts this step and the later ones into smaller micro-batches, or raises `UserError`."""
        self._size.halve(len(self.rows), self.global_batch_size)
        for share in self._shares:
            self._cancel(share)
            share.cut(self._size.limit)

    def end_step(self) -> None:
        self._cancel(share := self._shares.popleft())
        nbytes = sum(x.loaded.nbytes for x in share.cuts.values() if x.loaded)
        self._budget.was_exceeded |= nbytes > min(self._budget.host_bytes, self._budget.held_bytes)

    def close(self) -> None:
        while self._shares:
            self._cancel(self._shares.pop())
        self._collator.close()

    def _receive(self, share: _Share, cut: _Cut) -> MicroBatch:
        order = cut.order or self._order(share, cut)
        while wait([order], SECONDS_WHILE_STOPPING).not_done:
            if lifecycle.must_stop:
                raise DataUnavailable("the data did not come before the stop.")
        self._forget_order(cut)
        ready = order.result()
        share.seconds += ready.seconds
        if ready.ids:
            self._row_bytes = max(self._row_bytes, max(ready.nbytes, 1) / len(ready.ids))
        holds = not share.held_bytes or share.held_bytes + ready.nbytes <= self._budget.held_bytes
        if not holds or cut.checksum is not None:
            _require_same_as_before(cut, ready)
        count = self._objective.count(ready.batch) if ready.ids else 0
        cut.loaded, batch = Loaded(ready.ids, ready.bad, count, ready.nbytes), ready.batch
        if self._compute.device.type != "cpu":
            batch = self._objective.to_device(batch, self._compute)
        micro_batch = MicroBatch(cut.start, ready.ids, batch)
        share.wanted.pop(cut.start, None)
        if holds or not ready.ids:
            cut.held, share.held_bytes = micro_batch, share.held_bytes + ready.nbytes
        return micro_batch

    def _order_more(self) -> None:
        for place, (share, cut) in enumerate(itertools.islice(self._line(), _MOST_ORDERS)):
            if cut.order is None:
                if place >= _FEWEST_ORDERS and not self._has_room_for(len(cut.ids)):
                    return
                self._order(share, cut)

    def _has_room_for(self, rows: int) -> bool:
        """Not before a first micro-batch has shown how large a row is."""
        held = self._shares[0].held_bytes if self._compute.device.type == "cpu" else 0
        ordered = (self._ordered_rows + rows) * self._row_bytes
        return self._row_bytes > 0 and held + ordered <= self._budget.host_bytes

    def _line(self) -> Iterator[tuple[_Share, _Cut]]:
        """All that is to be loaded, in order. It opens a later step only when it gets there."""
        for ahead in itertools.count():
            if ahead == len(self._shares) and not self._open_step():
                return
            share = self._shares[ahead]
            yield from ((share, cut) for cut in share.wanted.values())

    def _open_step(self) -> bool:
        step, later = self.first_open_step, list(self._shares)[1:]
        batches = sum(max(1, len(x.cuts)) for x in later)
        if step >= self._plan.end or (
            len(later) >= _STEPS_AHEAD and batches >= self._batches_ahead
        ):
            return False
        self.first_open_step += 1
        epoch, epoch_step = self._plan.place_of(step)
        ids = self._plan.sampler.batch(epoch, epoch_step)
        self._shares.append(_Share(self._rows_at(step), ids, epoch, self._size.limit))
        return True

    def _order(self, share: _Share, cut: _Cut) -> Future[ReadyBatch]:
        cut.order = self._collator.submit(cut.ids, seed=self._plan.batch.seed, epoch=share.epoch)
        self._ordered_rows += len(cut.ids)
        return cut.order

    def _forget_order(self, cut: _Cut) -> None:
        cut.order, self._ordered_rows = None, self._ordered_rows - len(cut.ids)

    def _cancel(self, share: _Share) -> None:
        for cut in share.cuts.values():
            if cut.order is not None:
                cut.order.cancel()
                self._forget_order(cut)


def _require_same_as_before(cut: _Cut, ready: ReadyBatch) -> None:
    """Other inputs in the second pass would give wrong gradients."""
    found = hash(repr([ready.ids, summarize(ready.batch, _checksum_of)]))
    if cut.checksum not in (None, found):
        raise UserError(
            f"a micro-batch, which begins with sample {cut.ids[0]}, was read twice in one step and "
            "came out differently. Keep the data unchanged, and draw only from random, NumPy's and "
            "torch's global generators. Or raise --prefetch-mb, so that it is read only once."
        )
    cut.checksum = found


def _checksum_of(array: torch.Tensor | np.ndarray) -> int:
    return checksum({"": array}) if isinstance(array, torch.Tensor) else hash(array.tobytes())
