"""Shows a run's progress: a bar on a terminal, and plain lines anywhere else."""

from __future__ import annotations

import datetime
import logging
import sys
import time
from collections import deque
from collections.abc import Mapping

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from hvdclip.runs.layout import Record

log = logging.getLogger(__name__)

_LONGEST_SILENCE = 60


class Display:
    def __init__(self, total: int, every: int) -> None:
        self._total, self._every = total, every
        self._recent: deque[Record] = deque(maxlen=50)
        self._spoke = -float("inf")
        self._bar: Progress | None = None
        if sys.stderr.isatty():
            columns = BarColumn(20), MofNCompleteColumn(), TextColumn("{task.description}")
            self._bar = Progress(*columns, console=Console(stderr=True), refresh_per_second=2)
            self._task = self._bar.add_task("", total=total)

    def show(self, record: Record) -> None:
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

    def close(self) -> None:
        if self._bar is not None and self._recent:
            self._bar.stop()

    def _describe(self, record: Record) -> str:
        seconds = sum(sum(x["seconds"].values()) for x in self._recent)
        rate = sum(x["samples"] for x in self._recent) / seconds
        left = round((self._total - record["step"]) * seconds / len(self._recent))
        left = min(left, datetime.timedelta.max.days * 86400)
        loss = "-" if record["loss"] is None else f"{record['loss']:.4f}"
        return f"loss {loss}  {rate:,.0f} samples/s  {datetime.timedelta(seconds=left)} left"


def describe_time(seconds: Mapping[str, float]) -> str:
    total = sum(seconds.values()) or 1
    shares = ", ".join(f"{phase} {spent / total:.0%}" for phase, spent in seconds.items())
    return f"{datetime.timedelta(seconds=round(total))} in steps: {shares}"
