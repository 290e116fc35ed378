"""Evaluations during training: what the trainer needs of one, and when it runs them."""

from __future__ import annotations

import logging
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch

from hvdclip.distributed.group import Group
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError, unknown_name
from hvdclip.runs.layout import Record
from hvdclip.training.average import WeightAverage
from hvdclip.training.checkpointer import Checkpointer
from hvdclip.training.modes import eval_mode
from hvdclip.training.state import TrainState

log = logging.getLogger(__name__)

_OF_AVERAGE = "ema/"


class Evaluator(Protocol):
    @property
    def name(self) -> str:
        """Unique in a run."""

    @property
    def metrics(self) -> Collection[str]:
        """The names that it will give."""

    def due(self, step: int, epoch: int, epoch_ended: bool, last: bool) -> bool:
        """After `step` steps and `epoch` whole epochs. A pure function."""

    def __call__(self, work: SharedWork) -> dict[str, Any]:
        """Numbers by name, and perhaps JSON under "details". Every worker calls it, again after a
        reset, with the model in eval mode and gradients off."""


@dataclass(frozen=True)
class OfAverage:
    """Another evaluator, run on the average of the weights."""

    evaluator: Evaluator
    average: WeightAverage

    @property
    def name(self) -> str:
        return _OF_AVERAGE + self.evaluator.name

    @property
    def metrics(self) -> Collection[str]:
        return [_OF_AVERAGE + name for name in self.evaluator.metrics]

    def due(self, step: int, epoch: int, epoch_ended: bool, last: bool) -> bool:
        return self.evaluator.due(step, epoch, epoch_ended, last)

    def __call__(self, work: SharedWork) -> dict[str, Any]:
        with self.average.applied():
            found = self.evaluator(work)
        return {name if name == "details" else _OF_AVERAGE + name: x for name, x in found.items()}


def with_average(evaluators: Sequence[Evaluator], average: WeightAverage | None) -> list[Evaluator]:
    if average is None:
        return list(evaluators)
    if any(x.name.startswith(_OF_AVERAGE) for x in evaluators):
        raise UserError("with --ema-decay, the average's scores are named ema. Rename that set.")
    return [*evaluators, *(OfAverage(x, average) for x in evaluators)]


def check_best_metric(name: str | None, evaluators: Sequence[Evaluator]) -> None:
    known = {metric for evaluator in evaluators for metric in evaluator.metrics}
    if name is not None and not known:
        raise UserError("--best-metric needs an evaluation. Add one, such as --val-data.")
    if name is not None and name not in known:
        raise unknown_name("--best-metric", name, known)


class Validator:
    """Runs the evaluators that are due, and has the best checkpoint kept."""

    def __init__(
        self,
        evaluators: Sequence[Evaluator],
        state: TrainState,
        checkpointer: Checkpointer,
        *,
        at_start: bool = True,
    ) -> None:
        self._never = -1 if at_start else 0
        self._evaluators, self._state, self._checkpointer = evaluators, state, checkpointer
        self._unfinished: dict[tuple[int, str], SharedWork] = {}

    def run_due(self, group: Group, *, last: bool) -> Iterator[Record]:
        """Yields each result for the caller to commit. Every worker must call it.

        What a reset cut short is due again, and goes on where it was.
        """
        cursor, evaluated = self._state.cursor, self._state.progress.evaluated
        for evaluator in self._evaluators:
            done = evaluated.get(evaluator.name, self._never) >= cursor.step
            if done or not evaluator.due(cursor.step, cursor.epoch, cursor.epoch_step == 0, last):
                continue
            metrics = self._evaluate(group, evaluator)
            details = metrics.pop("details", None)
            self._checkpointer.save_if_best(group, metrics)
            record = {"step": cursor.step, "epoch": cursor.epoch, "name": evaluator.name}
            record |= {"time": time.time(), "metrics": metrics}
            record |= {"details": details} if details else {}
            self._state.journal.add("results", record)
            evaluated[evaluator.name] = cursor.step
            numbers = (f"{k} {v:.4g}" for k, v in metrics.items() if isinstance(v, int | float))
            log.info("step %d %s: %s", cursor.step, evaluator.name, ", ".join(numbers))
            yield record
        self._unfinished.clear()

    def _evaluate(self, group: Group, evaluator: Evaluator) -> dict[str, Any]:
        state = self._state
        key = state.cursor.step, evaluator.name
        work = self._unfinished.get(key) or SharedWork(lambda: self._checkpointer.pause(work.group))
        self._unfinished = {key: work}
        state.sync_statistics(group)
        state.save()  # Or a rollback would bring this worker's own statistics back.
        with eval_mode(state.model), torch.no_grad():
            return dict(evaluator(work))
