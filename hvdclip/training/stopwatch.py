"""Splits a step's wall time among its phases."""

from __future__ import annotations

import time

PHASES = ("data", "encode", "loss", "allreduce", "update")


class Stopwatch:
    """It never waits for a GPU, so there queued work counts for the phase that first needs it."""

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._last = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
