"""What training has done to each score, from step 0 to the run's last evaluation."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from hvdclip.evaluation.comparison import aligned
from hvdclip.runs import layout
from hvdclip.training.checkpointer import direction_of

log = logging.getLogger(__name__)

# The first of these that an evaluation has says whether the model has become worse.
_JUDGED = ("nDCG@10", "acc1", "map", "mean_average_precision", "R@1", "spearman_cosine", "val_loss")
# Less than this share of the starting value is taken for noise.
_NOTABLE = 0.005


@dataclass(frozen=True)
class Change:
    metric: str
    start: float
    end: float
    is_judged: bool

    @property
    def is_fall(self) -> bool:
        loss = direction_of(self.metric) * (self.start - self.end)
        return self.is_judged and loss > _NOTABLE * abs(self.start)


def changes_in(
    results: Iterable[layout.Record], step: int, also_judged: str | None
) -> list[Change]:
    """For each number that was measured both at step 0 and at `step`, on the same data."""
    starts: dict[str, layout.Record] = {}
    changes = []
    for record in results:
        if record["step"] == 0:
            starts[record["name"]] = record
        elif record["step"] == step and (before := starts.get(record["name"])):
            if _data_of(before) != _data_of(record):
                log.info("%s had other data at step 0, so its change is unknown.", record["name"])
                continue
            start = before["metrics"]
            judged = {*_judged(list(start)), also_judged}
            changes += [
                Change(name, first, last, name in judged)
                for name, first in start.items()
                if first is not None and (last := record["metrics"].get(name)) is not None
            ]
    return changes


def _data_of(record: layout.Record) -> str | None:
    return record.get("details", {}).get("fingerprint")


def _judged(metrics: list[str]) -> list[str]:
    found = ([x for x in metrics if re.search(rf"(^|[/_]){end}$", x)] for end in _JUDGED)
    return next(filter(None, found), [])


def report_changes(run: Path, step: int, best_metric: str | None) -> None:
    """Logs the closing summary of a run that has reached `step`."""
    changes = changes_in(layout.read_records(run, "results"), step, best_metric)
    if not changes:
        return
    rows = [
        [x.metric, f"{x.start:.4f}", f"{x.end:.4f}", f"{x.end - x.start:+.4f}"] for x in changes
    ]
    log.info("%s", aligned([["metric", "step 0", f"step {step}", "change"], *rows]))
    if falls := [x for x in changes if x.is_fall]:
        fell = "; ".join(f"{x.metric} went from {x.start:.4f} to {x.end:.4f}" for x in falls)
        mixing = (
            f", or mix the starting weights back in with `hvdclip export {run} --interpolate 0.5`"
        )
        log.warning(
            f"training made the model worse than it began: {fell}. Try a lower --lr or fewer "
            f"steps{mixing if layout.start_path(run).exists() else ''}."
        )
    if best_metric and (best := layout.best_path(run)).exists():
        best = best.resolve()
        which = "the starting weights"
        if best.name != layout.start_path(run).name:
            which = f"those of step {layout.step_of(best)}"
        log.info(f"The best weights by {best_metric} are {which}, in {layout.best_path(run)}.")
