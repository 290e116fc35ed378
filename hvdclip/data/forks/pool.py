"""Forked processes that call functions of one object.

Threads would contend for the GIL, and for the global generators that a user's dataset draws from. A
fork, as in torch's DataLoader, starts in milliseconds and needs no pickled dataset or tokenizer.
"""

from __future__ import annotations

import atexit
import functools
import itertools
import logging
import multiprocessing
import os
import socket
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from hvdclip.data.forks.child import Call, Cancel, Stopping, serve
from hvdclip.data.forks.segments import Pin, Segment, SegmentPool
from hvdclip.data.io.processes import ended_early
from hvdclip.elastic.lifecycle import lifecycle

log = logging.getLogger(__name__)

Result = TypeVar("Result")
StartNeeds = Callable[[], Sequence[Future[Any]]]

_START_SECONDS = 10
_CLOSE_SECONDS = 1
_IDLE_SECONDS = 0.25
# With a second call at hand, a process does not wait while this one's thread waits for the GIL.
_CALLS_AT_HAND = 2

_living: weakref.WeakSet[_Fork] = weakref.WeakSet()


def _disown() -> None:
    """A loader ends when its connection does, so no fork may keep this side of it open."""
    while _living:
        _living.pop().disconnect()


def _kill_all() -> None:
    """multiprocessing would send SIGTERM, which a loader ignores, and then wait for ever."""
    for fork in list(_living):
        fork.kill()


os.register_at_fork(after_in_child=_disown)
atexit.register(_kill_all)


@dataclass(frozen=True)
class Answer:
    value: Any
    nbytes: int
    """The memory that it holds, if it came from another process."""
    seconds: float


@dataclass
class _Job:
    call: Call
    future: Future[Any]
    finish: Callable[[Answer], Any]
    rows: int
    process: int | None
    start_needs: StartNeeds | None
    needs: Sequence[Future[Any]] = ()


class ForkPool:
    """Calls go to the least busy process. With none, each is served at once, in this thread."""

    def __init__(self, subject: Any, processes: int, pin: Pin | None = None) -> None:
        self._subject, self._segments = subject, SegmentPool(pin)
        self._forks = _start(subject, processes)
        self._numbers = itertools.count()
        self._waiting: deque[_Job] = deque()
        self._cancelled: deque[int] = deque()
        self._unfinished: dict[int, _Job] = {}
        self._closed = self._must_stop = False
        self._failure: Exception | None = None
        if self._forks:
            self._bell, self._ear = socket.socketpair()
            self._bell.setblocking(False)
            self._thread = threading.Thread(target=self._run, name="hvdclip-loaders", daemon=True)
            self._thread.start()

    def __len__(self) -> int:
        return len(self._forks)

    def submit(
        self,
        function: Callable[..., Any],
        *arguments: Any,
        finish: Callable[[Answer], Result],
        rows: int = 0,
        process: int | None = None,
        needs: StartNeeds = tuple,
    ) -> Future[Result]:
        """Of `function(subject, *arguments)`, and then the results of `needs()` as more arguments.

        Those take memory, so `needs` is called only when a process will soon be free.
        `finish` runs in this process. Results of equal `rows` are expected to be of like size. The
        future can be cancelled until it is done.
        """
        future: Future[Result] = Future()
        if not self._forks:
            _settle(future, lambda: finish(self._call_here(function, arguments, needs())))
            return future
        call = Call(next(self._numbers), function, arguments)
        job = self._unfinished[call.number] = _Job(call, future, finish, rows, process, needs)
        future.add_done_callback(functools.partial(self._on_done, call.number))
        self._waiting.append(job)
        self._ring()
        return future

    def close(self) -> None:
        """Cancels what is pending. A process that is stuck in a read is left behind."""
        was_closed, self._closed = self._closed, True
        if was_closed or not self._forks:
            return
        for job in list(self._unfinished.values()):
            job.future.cancel()
        for fork in self._forks:
            fork.kill()
        self._ring()
        self._thread.join(_CLOSE_SECONDS)
        for fork in self._forks:
            fork.close()
        self._bell.close()
        self._ear.close()
        self._waiting.clear()
        self._segments.close()

    def _call_here(
        self, function: Callable[..., Any], arguments: Sequence[Any], needs: Sequence[Future[Any]]
    ) -> Answer:
        started = time.perf_counter()
        value = function(self._subject, *arguments, *(x.result() for x in needs))
        return Answer(value, 0, time.perf_counter() - started)

    def _on_done(self, number: int, future: Future[Any]) -> None:
        for needed in self._unfinished.pop(number).needs:
            needed.cancel()
        if future.cancelled():
            future.set_running_or_notify_cancel()  # Only this wakes `concurrent.futures.wait`.
            self._cancelled.append(number)
            self._ring()

    def _ring(self, *_: object) -> None:
        with suppress(OSError):  # It is ringing already, or has been closed.
            self._bell.send(b".")

    def _run(self) -> None:
        while not self._closed:
            try:
                self._turn()
            except Exception as error:
                self._failure = error
            for job in list(self._unfinished.values()) if self._failure else ():
                with suppress(InvalidStateError):
                    job.future.set_exception(self._failure)

    def _turn(self) -> None:
        forks = {} if self._failure else {x.connection: x for x in self._forks}
        for ready in wait([self._ear, *forks], _IDLE_SECONDS):
            if isinstance(ready, Connection):
                self._receive(forks[ready])
            else:
                self._ear.recv(4096)
        if forks:
            self._pass_on_news()
            self._dispatch()
        self._segments.trim()

    def _receive(self, fork: _Fork) -> None:
        packed, seconds = fork.receive()
        job, segment = fork.jobs.popleft()
        is_wanted = not job.future.done()
        if not (is_wanted and packed.is_shared):
            self._segments.take_back(segment)

        def finish() -> Any:
            value, error = packed.unpack(lambda: self._segments.open(segment))
            if error is not None:
                raise error
            return job.finish(Answer(value, packed.nbytes, seconds))

        if is_wanted:
            _settle(job.future, finish)

    def _pass_on_news(self) -> None:
        if self._must_stop != lifecycle.must_stop:
            self._must_stop = not self._must_stop
            for fork in self._forks:
                fork.send(Stopping(self._must_stop))
        while self._cancelled:
            number = self._cancelled.popleft()
            for fork in self._forks:
                if any(job.call.number == number for job, _ in fork.jobs):
                    fork.send(Cancel(number))

    def _dispatch(self) -> None:
        while self._waiting:
            for place in range(min(len(self._forks), len(self._waiting))):
                self._start_needs(self._waiting[place])
            job = self._waiting[0]
            if not job.future.done():
                chosen = self._forks if job.process is None else [self._forks[job.process]]
                # Among equally busy ones, that which began first should be free first.
                fork = min(chosen, key=lambda x: (len(x.jobs), x.jobs and x.jobs[0][0].call.number))
                if len(fork.jobs) >= _CALLS_AT_HAND or not all(x.done() for x in job.needs):
                    return
                self._hand_over(job, fork)
            self._waiting.popleft()

    def _start_needs(self, job: _Job) -> None:
        if job.start_needs is None or job.future.done():
            return
        job.needs, job.start_needs = job.start_needs(), None
        for needed in job.needs:
            needed.add_done_callback(self._ring)
            if job.future.done():  # It has been cancelled meanwhile.
                needed.cancel()

    def _hand_over(self, job: _Job, fork: _Fork) -> None:
        try:
            arguments = (*job.call.arguments, *(x.result() for x in job.needs))
        except Exception as error:
            with suppress(InvalidStateError):
                job.future.set_exception(error)
            return
        job.needs, segment = (), self._segments.lend(job.rows)
        fork.jobs.append((job, segment))
        fork.send(Call(job.call.number, job.call.function, arguments), segment)


def _settle(future: Future[Result], function: Callable[[], Result]) -> None:
    with suppress(InvalidStateError):  # It has been cancelled since.
        try:
            result = function()
        except Exception as error:
            future.set_exception(error)
        else:
            future.set_result(result)


def _start(subject: Any, processes: int) -> list[_Fork]:
    if multiprocessing.current_process().daemon:  # It is not allowed to have children.
        return []
    forks = [_Fork(subject) for _ in range(processes)]
    if all(fork.has_started() for fork in forks):
        return forks
    log.warning(
        "a loader process hung as it was forked, so this process loads the data itself. "
        "The result is the same. Train before using libraries that start threads."
    )
    for fork in forks:
        fork.kill()
        fork.close()
    return []


class _Fork:
    def __init__(self, subject: Any) -> None:
        context = multiprocessing.get_context("fork")
        self.connection, theirs = context.Pipe()
        self.jobs: deque[tuple[_Job, Segment]] = deque()
        # multiprocessing's `send_handle` would give the connection a program's default timeout.
        self._segments, their_segments = socket.socketpair()
        with theirs, their_segments:
            arguments = subject, theirs, their_segments
            self._process = context.Process(target=serve, args=arguments, daemon=True)
            _living.add(self)
            self._process.start()

    def has_started(self) -> bool:
        """A fork destroys other threads' local objects, and some wait for threads that it lacks,
        such as PyAV's scaler."""
        if has_answered := self.connection.poll(_START_SECONDS):
            with suppress(EOFError):  # The first call reports a process that has died.
                self.connection.recv_bytes()
        return has_answered

    def send(self, message: Call | Cancel | Stopping, segment: Segment | None = None) -> None:
        with suppress(ConnectionError):  # `receive` reports a process that has died.
            if segment is not None:
                socket.send_fds(self._segments, [b"."], [segment.descriptor])
            self.connection.send(message)

    def receive(self) -> Any:
        try:
            return self.connection.recv()
        except (EOFError, OSError):
            self._process.join(_CLOSE_SECONDS)
            raise ended_early(self._process.exitcode) from None

    def kill(self) -> None:
        if self._process.pid is not None:  # The fork itself may have failed.
            self._process.kill()

    def close(self) -> None:
        self._process.join(_CLOSE_SECONDS)
        self.disconnect()
        self.jobs.clear()

    def disconnect(self) -> None:
        self.connection.close()
        self._segments.close()
