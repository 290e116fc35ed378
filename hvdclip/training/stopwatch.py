"""Splits a step's wall time among its phases."""

from __future__ import annotations

import time
from itertools import pairwise
from typing import Any

import torch

PHASES = ("data", "encode", "loss", "allreduce", "update")


class Stopwatch:
    """It never waits for a GPU, so there queued work counts for the phase that first needs it."""

    def __init__(self, device: torch.device | None = None) -> None:
        self.seconds = dict.fromkeys(PHASES, 0.0)
        self._last = time.perf_counter()
        self._on_gpu = device is not None and device.type == "cuda"
        self._laps: list[tuple[str, Any]] = []
        self.lap("data")

    def lap(self, phase: str) -> None:
        """Charge the time since the last lap to `phase`."""
        now = time.perf_counter()
        self.seconds[phase] += now - self._last
        self._last = now
        mark: Any = now
        if self._on_gpu:
            mark = torch.cuda.Event(enable_timing=True)
            mark.record()
        self._laps.append((phase, mark))

    def charge_to_data(self, seconds: float) -> None:
        """The passes wait for their micro-batches one by one, and have been charged for that."""
        seconds = min(seconds, self.seconds["encode"])
        self.seconds["encode"] -= seconds
        self.seconds["data"] += seconds

    def encoding_seconds(self) -> tuple[float, float]:
        """The device's own time in the first and the second pass, with any wait for data.

        They hold no collective. A step without an update has not waited for the device, and has 0.
        """
        if self._laps[-1][0] != "update":
            return 0.0, 0.0
        spans = [(start, end) for (_, start), (x, end) in pairwise(self._laps) if x == "encode"]
        first, second = (x.elapsed_time(y) / 1000 if self._on_gpu else y - x for x, y in spans[-2:])
        return first, second
