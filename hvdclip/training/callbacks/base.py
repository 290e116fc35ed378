"""What the trainer tells its callbacks."""

from __future__ import annotations

from hvdclip.runs.layout import Record
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.state import TrainState


class Callback:
    """It calls no collective and changes no weight. All but `prepare` run on rank 0 alone."""

    def prepare(self, state: TrainState) -> None:
        """Once on every worker, before the workers first compare their states."""

    def begin(self, plan: TrainingPlan) -> None:
        """Before the first step of each group of workers."""

    def on_step(self, record: Record) -> None:
        """With the line of `metrics.jsonl`, once the step is committed."""

    def on_evaluation(self, record: Record) -> None:
        """With the line of `results.jsonl`."""

    def end(self) -> None:
        """After each group's last step, however it ended."""
