"""Says, when a run begins, that its data calls for `--mask-duplicates`."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection, Sequence
from concurrent.futures import Future

from hvdclip.data.batch import LoadedBatch
from hvdclip.data.loader import Loader
from hvdclip.data.modalities.registry import find_modality
from hvdclip.runs.amendments import amendments_of
from hvdclip.runs.layout import Record
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.state import TrainState
from hvdclip.training.train_data import TrainData

log = logging.getLogger(__name__)

_NOTABLE_SHARE = 0.1
# Other workers' rows of remote data would cost a block's download each.
_MOST_ROWS, _MOST_REMOTE_ROWS = 512, 32


class DuplicateAdvice(Callback):
    """A loader reads the start of each source's first batch once more, without decoding it."""

    def __init__(self, data: TrainData, sides: Sequence[Collection[str]]) -> None:
        """For each source or for all: those of `a` and `b` whose duplicates the flag leaves out."""
        self._data, self._sides = data, sides
        self._orders: dict[Future[LoadedBatch], Collection[str]] = {}

    def prepare(self, state: TrainState) -> None:
        self._state = state

    def begin(self, plan: TrainingPlan) -> None:
        loader, most = (
            self._data.loader,
            _MOST_REMOTE_ROWS if self._data.dataset.remote else _MOST_ROWS,
        )
        is_new = not (self._state.cursor.step or amendments_of(self._state.progress.identity or {}))
        # A user's own dataset has another loader, and may do all its work in `__getitem__`.
        if not (is_new and isinstance(loader, Loader)):
            return
        for source, ids in plan.sampler.first_batches().items():
            if sides := self._sides[source if len(self._sides) > 1 else 0]:
                self._orders[loader.submit_digests(ids[:most], seed=plan.batch.seed, epoch=0)] = (
                    sides
                )

    def on_step(self, record: Record) -> None:
        for order in [x for x in self._orders if x.done()]:
            sides = self._orders.pop(order)
            # The steps themselves deal with an outage.
            if order.exception() is None and (advice := self._advice(order.result(), sides)):
                log.info("%s", advice)
                self.end()
                return

    def end(self) -> None:
        while self._orders:
            self._orders.popitem()[0].cancel()

    def _advice(self, rows: LoadedBatch, unmasked: Collection[str]) -> str | None:
        modality = find_modality(self._data.dataset.info.modality)
        first, second = modality.roles if modality.is_text else ("file", "caption")
        sides = {"a": (first, rows.inputs), "b": (second, [x.texts for x in rows.samples])}
        repeated: dict[str, set[int]] = {}
        for role, values in (sides[x] for x in sorted(unmasked)):
            counts = Counter(values)
            repeated[role] = {row for row, x in enumerate(values) if counts[x] > 1}
        if (count := len(set().union(*repeated.values()))) <= _NOTABLE_SHARE * len(rows.ids):
            return None
        roles = " or ".join(role for role, found in repeated.items() if found)
        return (
            f"{count:,} of {len(rows.ids):,} rows of a batch have the same {roles} as another, and "
            "the loss pushes such pairs apart. Consider --mask-duplicates."
        )
