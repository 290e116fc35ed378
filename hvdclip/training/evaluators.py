"""Evaluations during training: what the trainer needs of one, and when it runs them."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Collection, Sequence
from typing import Any, Protocol

import torch

from hvdclip.distributed.group import Group
from hvdclip.elastic.sharing import SharedWork
from hvdclip.errors import UserError, unknown_name
from hvdclip.runs.layout import read_records
from hvdclip.training.keeper import Keeper

log = logging.getLogger(__name__)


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


def check_best_metric(name: str | None, evaluators: Sequence[Evaluator]) -> None:
    known = {metric for evaluator in evaluators for metric in evaluator.metrics}
    if name is not None and not known:
        raise UserError("--best-metric needs an evaluation. Add one, such as --val-data.")
    if name is not None and name not in known:
        raise unknown_name("--best-metric", name, known)


class Evaluations:
    def __init__(
        self, evaluators: Sequence[Evaluator], keeper: Keeper, best_metric: str | None
    ) -> None:
        self._evaluators, self._keeper, self._best_metric = evaluators, keeper, best_metric
        self._unfinished: dict[tuple[int, str], SharedWork] = {}

    def run_due(self, group: Group, *, last: bool) -> None:
        """Every worker must call it. What a reset cut short is due again, and goes on."""
        keeper, cursor = self._keeper, self._keeper.cursor
        for evaluator in self._evaluators:
            done = keeper.progress.evaluated.get(evaluator.name, 0) >= cursor.step
            if done or not evaluator.due(cursor.step, cursor.epoch, cursor.epoch_step == 0, last):
                continue
            metrics = self._evaluate(group, evaluator)
            details = metrics.pop("details", None)
            self._keep_if_best(group, metrics)
            record = {"step": cursor.step, "epoch": cursor.epoch, "name": evaluator.name}
            record |= {"time": time.time(), "metrics": metrics}
            keeper.journal.add("results", record | ({"details": details} if details else {}))
            keeper.progress.evaluated[evaluator.name] = cursor.step
            numbers = (f"{k} {v:.4g}" for k, v in metrics.items() if isinstance(v, int | float))
            log.info("step %d %s: %s", cursor.step, evaluator.name, ", ".join(numbers))
            keeper.commit(group)
        self._unfinished.clear()

    def _evaluate(self, group: Group, evaluator: Evaluator) -> dict[str, Any]:
        keeper = self._keeper
        key = keeper.cursor.step, evaluator.name
        work = self._unfinished.get(key) or SharedWork(lambda: keeper.pause(work.group))
        self._unfinished = {key: work}
        keeper.level_statistics(group)
        keeper.state.save()  # Or a rollback would bring this worker's own statistics back.
        keeper.state.model.eval()
        try:
            with torch.no_grad():
                return dict(evaluator(work))
        finally:
            keeper.state.model.train()

    def _keep_if_best(self, group: Group, metrics: dict[str, Any]) -> None:
        name, progress = self._best_metric, self._keeper.progress
        if name is None or (value := metrics.get(name)) is None:
            return
        sign = -1 if name.endswith(("loss", "rank", "mean_neg")) else 1

        def is_best() -> bool:
            best = self._best_so_far(name)
            return math.isfinite(value) and (best is None or sign * (value - best) > 0)

        if group.run_on_rank0(is_best, "best"):
            self._keeper.save(group, as_best=True)
            progress.best, progress.best_metric = value, name

    def _best_so_far(self, name: str) -> float | None:
        """None also where an earlier job went by another metric."""
        progress = self._keeper.progress
        if progress.best_metric is not None:
            return progress.best if progress.best_metric == name else None
        # Not every checkpoint names its metric, but the results hold the value under that name.
        values = (x["metrics"].get(name) for x in read_records(self._keeper.run, "results"))
        return progress.best if progress.best in values else None
