"""Ends a worker that is stuck inside Horovod, where neither a signal nor an exception reaches it.

Its heartbeat goes on meanwhile, so nothing else would take it for dead, and the others would wait.
"""

from __future__ import annotations

import contextlib
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from typing import NoReturn

from hvdclip.clock import seconds_from

_VARIABLE = "HVDCLIP_WATCHDOG_TIMEOUT"
_TICK_SECONDS = 0.1

_Watch = tuple[str, Callable[[], bool], float, threading.Event]


@contextlib.contextmanager
def exit_if_stuck(place: str, should_have_ended: Callable[[], bool]) -> Iterator[None]:
    """The process exits if it is still within this some seconds after `should_have_ended()`."""
    ended = threading.Event()
    _watches().put((place, should_have_ended, seconds_from(_VARIABLE, 10), ended))
    try:
        yield
    finally:
        ended.set()


def exit_now(reason: str) -> NoReturn:
    """Without exit handlers, which would wait for Horovod or write into the run folder."""
    try:
        print(f"hvdclip: {reason}.", file=sys.stderr, flush=True)
    finally:
        os._exit(1)


@functools.cache
def _watches() -> queue.SimpleQueue[_Watch]:
    """One thread serves them all, since an exit handler cannot start another."""
    watches: queue.SimpleQueue[_Watch] = queue.SimpleQueue()
    threading.Thread(target=_serve, args=[watches], name="watchdog", daemon=True).start()
    return watches


def _serve(watches: queue.SimpleQueue[_Watch]) -> None:
    while True:
        place, should_have_ended, limit, ended = watches.get()
        ticks = 0  # Not the clock, which also runs while the job is suspended.
        while not ended.wait(_TICK_SECONDS):
            ticks += should_have_ended()
            if ticks * _TICK_SECONDS > limit:
                exit_now(
                    f"this worker was stuck in {place} for {limit:g} s, and exits so that the "
                    f"others can go on. If it was only slow, raise {_VARIABLE}"
                )
