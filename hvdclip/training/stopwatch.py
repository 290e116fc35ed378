"""Splits a step's wall time among its phases."""

from __future__ import annotations

import time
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

    def encoding_seconds(self) -> tuple[float, float]:
        """The device's own time in the passes before the loss, and in all passes.

        They hold no collective. Call it after the step's wait for the device.
        """
        forward = total = 0.0
        laps = self._laps
        for (_, start), (phase, end), (following, _) in zip(laps, laps[1:], laps[2:], strict=False):
            if phase == "encode":
                seconds = start.elapsed_time(end) / 1000 if self._on_gpu else end - start
                total += seconds
                forward += seconds if following == "loss" else 0
        return forward, total
