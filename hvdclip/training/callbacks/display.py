"""Shows a run's progress: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import datetime
import logging
import sys
import time
from collections import deque
from collections.abc import Mapping
from pathlib import Path

import torch
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from hvdclip.distributed.discovery import current_group
from hvdclip.models.compute import Compute
from hvdclip.runs.layout import Record
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.plan import TrainingPlan

log = logging.getLogger(__name__)

_LONGEST_SILENCE = 60


class Introduction(Callback):
    def __init__(self, subject: str, compute: Compute, run: Path, *, depends_on_cuts: bool) -> None:
        self._subject, self._compute, self._run = subject, compute, run
        self._depends_on_cuts, self._is_done = depends_on_cuts, False

    def begin(self, plan: TrainingPlan) -> None:
        if self._is_done:
            return
        self._is_done = True
        log.info(
            f"Training {self._subject}: {plan.steps:,} steps of {plan.global_batch_size:,}, on "
            f"{current_group().size} worker(s), {self._compute.device.type}, "
            f"{self._compute.precision}. Run: {self._run}"
        )
        if plan.batch.bitwise:
            log.info(
                "Any workers of this kind compute the same bits, with %d thread(s) each.",
                torch.get_num_threads(),
            )
        if self._depends_on_cuts and not plan.batch.fixed_micro_batches:
            log.info(
                "This model has dropout or batch norm, so runs at different worker counts agree in "
                "distribution only. --fixed-micro-batches makes them agree step by step."
            )


class ProgressDisplay(Callback):
    def __init__(self, every: int) -> None:
        self._every = every

    def begin(self, plan: TrainingPlan) -> None:
        self._total = plan.steps
        self._recent: deque[Record] = deque(maxlen=50)
        self._spoke = -float("inf")
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task("", total=plan.steps)

    def on_step(self, record: Record) -> None:
        self._recent.append(record)
        step = record["step"]
        if self._bar is not None:
            self._bar.update(self._task, completed=step, description=self._describe(record))
            self._bar.start()
        elif (
            step % self._every == 0
            or step == self._total
            or time.monotonic() - self._spoke > _LONGEST_SILENCE
        ):
            self._spoke = time.monotonic()
            log.info("step %d/%d  %s", step, self._total, self._describe(record))

    def end(self) -> None:
        if self._bar is not None and self._recent:
            self._bar.stop()

    def _describe(self, record: Record) -> str:
        seconds = sum(sum(x["seconds"].values()) for x in self._recent)
        speed = sum(x["samples"] for x in self._recent) / seconds
        left = round((self._total - record["step"]) * seconds / len(self._recent))
        left = min(left, datetime.timedelta.max.days * 86400)
        loss = "-" if record["loss"] is None else f"{record['loss']:.4f}"
        return f"loss {loss}  {speed:,.0f} samples/s  {datetime.timedelta(seconds=left)} left"


def describe_time(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values()) or 1
    shares = ", ".join(f"{phase} {spent / total:.0%}" for phase, spent in seconds.items())
    return f"{datetime.timedelta(seconds=round(total))} in steps: {shares}"
