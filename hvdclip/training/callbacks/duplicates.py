"""Says, when a run begins, that its data calls for `--mask-duplicates`."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Collection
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
    """A loader reads the start of the first batch once more, without decoding it."""

    def __init__(self, data: TrainData, sides: Collection[str]) -> None:
        """`sides` are those of `a` and `b` whose duplicates the flag would leave out."""
        self._data, self._sides = data, sides
        self._rows: Future[LoadedBatch] | None = None

    def prepare(self, state: TrainState) -> None:
        self._state = state

    def begin(self, plan: TrainingPlan) -> None:
        loader, dataset = self._data.loader, self._data.dataset
        is_new = not (self._state.cursor.step or amendments_of(self._state.progress.identity or {}))
        # A user's own dataset has another loader, and may do all its work in `__getitem__`.
        if self._sides and is_new and isinstance(loader, Loader):
            ids = plan.sampler.batch(0, 0)[: _MOST_REMOTE_ROWS if dataset.remote else _MOST_ROWS]
            self._rows = loader.submit_digests(ids, seed=plan.batch.seed, epoch=0)

    def on_step(self, record: Record) -> None:
        if self._rows is not None and self._rows.done():
            rows, self._rows = self._rows, None
            if rows.exception() is None:  # The steps themselves deal with an outage.
                self._advise(rows.result())

    def end(self) -> None:
        if self._rows is not None:
            self._rows.cancel()
            self._rows = None

    def _advise(self, rows: LoadedBatch) -> None:
        first, second = find_modality(self._data.dataset.info.modality).roles
        sides = {"a": (first, rows.inputs), "b": (second, [x.texts for x in rows.samples])}
        repeated: dict[str, set[int]] = {}
        for role, values in (sides[x] for x in sorted(self._sides)):
            counts = Counter(values)
            repeated[role] = {row for row, x in enumerate(values) if counts[x] > 1}
        if (count := len(set().union(*repeated.values()))) > _NOTABLE_SHARE * len(rows.ids):
            roles = " or ".join(role for role, found in repeated.items() if found)
            log.info(
                f"{count:,} of {len(rows.ids):,} rows in the first batch have the same {roles} as "
                "another, and the loss pushes such pairs apart. Consider --mask-duplicates."
            )
