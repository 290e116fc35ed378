"""`--profile`: a trace of a few steps, for chrome://tracing or Perfetto."""

from __future__ import annotations

import logging
from pathlib import Path

from torch import profiler

from hvdclip.runs.layout import Record
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.plan import TrainingPlan

log = logging.getLogger(__name__)


class Profiler(Callback):
    def __init__(self, path: Path) -> None:
        self._path = path

    def begin(self, plan: TrainingPlan) -> None:
        steps = profiler.schedule(wait=0, warmup=2, active=3, repeat=1)
        self._profile = profiler.profile(schedule=steps, on_trace_ready=self._write)
        self._profile.start()

    def on_step(self, record: Record) -> None:
        self._profile.step()

    def end(self) -> None:
        self._profile.stop()

    def _write(self, trace: profiler.profile) -> None:
        trace.export_chrome_trace(str(self._path))
        log.info("Wrote %s.", self._path)
