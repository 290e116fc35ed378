"""Records the samples that a run leaves out, and says when they are too many."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from hvdclip.runs.layout import Record
from hvdclip.runs.records import event
from hvdclip.training.state import TrainState

log = logging.getLogger(__name__)

# A few bad samples in the first small batches say little about their share of the data.
_FEWEST_SAMPLES_TO_JUDGE = 1000


def record_bad_samples(state: TrainState, bad: Sequence[Record], *, warns: bool) -> None:
    if bad and warns and not state.progress.bad_samples:
        log.warning("left out a bad sample; events.jsonl names each: %s", _describe(bad[-1]))
    for record in bad:
        state.journal.add("events", event("bad_sample", state.cursor.step, **record))
    state.progress.bad_samples += len(bad)


@dataclass(frozen=True)
class BadSampleLimit:
    fraction: float
    dataset_size: int
    seen_before: int = 0
    """The samples of earlier data, which say nothing about this."""

    def complaint(self, bad: int, seen: int, last: Record) -> str | None:
        """None while the run may go on."""
        seen -= self.seen_before
        if bad <= self.fraction * max(seen, min(_FEWEST_SAMPLES_TO_JUDGE, self.dataset_size)):
            return None
        return (
            f"{bad} of {seen} samples so far are bad, over --max-bad-fraction {self.fraction}. The "
            f"last: {_describe(last)} Mend the data (`hvdclip check` lists what is wrong in "
            "files), or raise the limit and continue."
        )


def _describe(record: Record) -> str:
    return f"{record['file']}, {record['row']}: {record['reason']}"
