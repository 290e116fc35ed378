"""`--profile`: a trace of a few steps, for chrome://tracing or Perfetto."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import profiler

log = logging.getLogger(__name__)


@contextlib.contextmanager
def tracing(run: Path | None) -> Iterator[Callable[[], None]]:
    """Yields what to call after each step. Without a folder it does nothing."""
    if run is None:
        yield lambda: None
        return

    def write(trace: profiler.profile) -> None:
        trace.export_chrome_trace(str(run / "trace.json"))
        log.info("Wrote %s.", run / "trace.json")

    steps = profiler.schedule(wait=0, warmup=2, active=3, repeat=1)
    with profiler.profile(schedule=steps, on_trace_ready=write) as trace:
        yield trace.step
