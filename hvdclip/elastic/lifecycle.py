"""A worker's life cycle: the phase that it is in, and what it has been asked to do.

Only the thread that works changes the phase. Signal handlers, the heartbeat and Horovod's driver
only make requests, on which that thread acts between two steps (see `pausing`).
"""

from __future__ import annotations

import contextlib
import enum
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

from hvdclip.elastic.environment import starter
from hvdclip.errors import Interrupted


class Phase(enum.Enum):
    STARTING = "imports and builds, and has not asked to join"
    JOINING = "waits for its first group"
    REJOINING = "waits for its first group again, since a worker was lost while they connected"
    IDLE = "belongs to a group, and runs the program's own code or sets a call up"
    WORKING = "runs a call with its group"
    REGROUPING = "has left one group within a call, and waits for the next"


TRANSITIONS = {
    Phase.STARTING: {Phase.JOINING, Phase.IDLE},
    Phase.JOINING: {Phase.REJOINING, Phase.IDLE},
    Phase.REJOINING: {Phase.IDLE},
    Phase.IDLE: {Phase.WORKING},
    Phase.WORKING: {Phase.REGROUPING, Phase.IDLE},
    Phase.REGROUPING: {Phase.WORKING, Phase.IDLE},
}


class Request(enum.Enum):
    ADMIT = "workers have come or gone, so regroup after this step"
    ABANDON = "a peer is lost, so this group's collectives cannot succeed"
    LEAVE = "this worker is to save and go"
    STOP = "the whole job is to save and stop"


class Left(Interrupted):
    """This worker goes, and the job may go on without it."""


class Faulty(Left):
    """This worker has computed wrong numbers, so no other should take its place."""

    exit_code = 4


class Lifecycle:
    def __init__(self) -> None:
        self.phase = Phase.STARTING
        self.last_signal: int | None = None
        self.failed_at: float | None = None
        """When this worker left its last group, if for a failure. Its recorder clears it."""
        self._requests: set[Request] = set()  # Unlike flags in a number, a set needs no lock.
        self._managers = 0
        self._calls = 0

    def enter(self, phase: Phase) -> None:
        if phase is not self.phase and phase not in TRANSITIONS[self.phase]:
            raise RuntimeError(f"a worker cannot go from {self.phase.name} to {phase.name}")
        self.phase = phase

    @property
    def is_member(self) -> bool:
        """It has been in a group, so it may hold state worth saving."""
        return self.phase in (Phase.IDLE, Phase.WORKING, Phase.REGROUPING)

    @property
    def can_save(self) -> bool:
        """A step boundary will come, so a signal can wait for it."""
        if self.phase is Phase.REGROUPING:
            return starter().is_launcher  # Only it forms a group, of any size, just for a save.
        return self.phase is Phase.WORKING

    @property
    def is_managed(self) -> bool:
        """hvdclip handles this process's signals and errors, unlike those of a user's own loop."""
        return self._managers > 0

    @property
    def must_stop(self) -> bool:
        return self.is_asked_to(Request.LEAVE) or self.is_asked_to(Request.STOP)

    def is_asked_to(self, request: Request) -> bool:
        return request in self._requests

    def ask(self, request: Request) -> None:
        self._requests.add(request)

    def withdraw(self, *requests: Request) -> None:
        self._requests.difference_update(requests)

    def ask_to_go(self, request: Request) -> None:
        """From another thread. An idle worker comes to no step boundary, so it is interrupted."""
        was_asked = self.must_stop
        self.ask(request)
        if self.phase is Phase.IDLE and self.is_managed and not was_asked:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def on_hosts_updated(self, timestamp: int, update: int) -> None:
        """Horovod's listener interface. Its own queue forgets a host added during a reset."""
        self.ask(Request.ADMIT)

    def seconds_since_failure(self) -> float | None:
        """None unless a failure caused the last reset."""
        return None if self.failed_at is None else time.time() - self.failed_at

    @contextlib.contextmanager
    def in_call(self) -> Iterator[None]:
        """The worker is idle again once the outermost of these blocks has ended."""
        self._calls += 1
        try:
            yield
        except BaseException as error:
            vars(error)[_RAISED_IN_A_CALL] = True
            raise
        finally:
            self._calls -= 1
            if self._calls == 0 and self.is_member:
                self.failed_at = None
                self.enter(Phase.IDLE)

    @contextlib.contextmanager
    def managed(self) -> Iterator[None]:
        """Within it, SIGTERM and Ctrl-C save first, and a second Ctrl-C does not."""
        with contextlib.ExitStack() as undo:
            for number in _signals_to_catch():
                before = signal.signal(number, self._on_signal)
                undo.callback(signal.signal, number, signal.SIG_DFL if before is None else before)
            self._managers += 1
            try:
                yield
            finally:
                self._managers -= 1

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if not self.can_save or (self.is_asked_to(Request.LEAVE) and number == signal.SIGINT):
            raise exit_for(number)
        self.last_signal = number
        self.ask(Request.LEAVE)


_RAISED_IN_A_CALL = "raised_in_hvdclip_call"


def was_raised_in_a_call(error: BaseException) -> bool:
    return _RAISED_IN_A_CALL in vars(error)


def exit_for(number: int | None) -> BaseException:
    """What a signal raises in a program. No library's `except Exception` swallows it."""
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(Interrupted.exit_code)


def _signals_to_catch() -> list[int]:
    if threading.current_thread() is not threading.main_thread():
        return []  # Python lets only the main thread set handlers.
    ignores_ctrl_c = signal.getsignal(signal.SIGINT) == signal.SIG_IGN
    return [signal.SIGTERM] if ignores_ctrl_c else [signal.SIGTERM, signal.SIGINT]


lifecycle = Lifecycle()
