"""Time for timeouts, which must not run out while the job is suspended."""

from __future__ import annotations

import os
import time

from hvdclip.errors import UserError


class AwakeClock:
    """Seconds for which this process has been running, for a loop that reads it all the time.

    A longer pause between two readings is taken for a suspension, and counts as `longest_gap`.
    """

    def __init__(self, longest_gap: float = 1.0) -> None:
        self._longest_gap, self._last_reading, self._seconds = longest_gap, time.monotonic(), 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._last_reading, self._longest_gap)
        self._last_reading = now
        return self._seconds


def seconds_from(variable: str, default: float) -> float:
    text = os.environ.get(variable, default)
    try:
        return float(text)
    except ValueError:
        raise UserError(f"{variable} is {text!r}, but needs a number of seconds.") from None
