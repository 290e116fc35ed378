"""Talks to a tracking service from a thread, so that it can neither stall nor stop training."""

from __future__ import annotations

import contextlib
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

from hvdclip.errors import describe_error

log = logging.getLogger(__name__)

RETRY_SECONDS = 30.0
_CLOSE_SECONDS = 30.0
_MOST_POINTS = 100_000

# The step, the wall time and the scalars.
Point = tuple[int, float, dict[str, float]]


class Tracker(Protocol):
    def add(self, step: int, wall_time: float, scalars: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class BackgroundTracker:
    """Keeps the newest points while the service is away, and connects again after a failure."""

    def __init__(self, name: str, connect: Callable[[], Tracker]) -> None:
        self._name, self._connect = name, connect
        self._points: deque[Point] = deque(maxlen=_MOST_POINTS)
        self._news, self._closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._serve, name="tracker", daemon=True)
        self._thread.start()

    def add(self, points: Iterable[Point]) -> None:
        self._points.extend(points)
        self._news.set()

    def close(self, *, wait: bool) -> None:
        self._closing.set()
        self._news.set()
        if wait:
            self._thread.join(_CLOSE_SECONDS)
            if self._thread.is_alive() or self._points:
                log.warning("%s may lack some steps. metrics.jsonl has them all.", self._name)

    def _serve(self) -> None:
        has_warned = False
        while True:
            is_last_attempt = self._closing.is_set()
            try:
                with contextlib.closing(self._connect()) as tracker:
                    return self._send_until_closed(tracker)
            except Exception as error:
                if not has_warned:
                    reason = describe_error(error)
                    log.warning("%s failed, and training goes on: %s", self._name, reason)
                has_warned = True
            if is_last_attempt:
                return
            self._closing.wait(RETRY_SECONDS)

    def _send_until_closed(self, tracker: Tracker) -> None:
        while not self._closing.is_set() or self._points:
            if self._points:
                point = self._points.popleft()
                try:
                    tracker.add(*point)
                except Exception:
                    self._points.appendleft(point)
                    raise
            else:
                self._news.wait()
                self._news.clear()
