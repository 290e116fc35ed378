"""Forks and kills this host's workers as the launcher orders, and reports their output and ends.

It has one thread, since a fork copies only the thread that makes it.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import selectors
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hvdclip.clock import AwakeClock
from hvdclip.distributed.timeouts import collective_timeout
from hvdclip.launcher.agent import MARK
from hvdclip.orphans import signal_when_orphaned

Order = dict[str, Any]

_SECONDS_TO_DIE = 5
_READ_BYTES = 1 << 16


@dataclass
class _Child:
    pid: int
    streams: list[int]
    is_doomed: bool = False

    def kill(self) -> None:
        """It and its children. It may not have made its process group yet."""
        self.is_doomed = True
        for kill in (os.kill, os.killpg):
            with contextlib.suppress(ProcessLookupError):
                kill(self.pid, signal.SIGKILL)

    def has_ended(self) -> bool:
        """It is not reaped, so its id cannot pass to another process."""
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None


class Server:
    def __init__(self, reports: int, warm_up: Callable[[Order], None]) -> None:
        """`warm_up` is given the first worker's order, before that worker forks."""
        self._reports, self._warm_up = reports, warm_up
        self._children: dict[str, _Child] = {}
        self._selector = selectors.PollSelector()
        self._unread = b""
        self._is_draining = False
        self._orphaned_for: AwakeClock | None = None
        self._restore = contextlib.ExitStack()

    def serve(self) -> Order:
        """Returns in each fork, with its order. The agent itself exits from here."""
        while b"\n" not in self._unread:
            self._unread += os.read(0, _READ_BYTES) or os._exit(0)
        self._warm_up(json.loads(self._unread.partition(b"\n")[0]))
        self._selector.register(0, selectors.EVENT_READ)
        self._catch_signals()
        self._report("ready")
        while True:
            *lines, self._unread = self._unread.split(b"\n")
            for order in map(json.loads, lines):
                if order["order"] == "kill":
                    self._kill(order["worker"])
                elif not self._is_draining and self._fork(order["worker"]):
                    return order
            self._reap()
            is_overdue = self._orphaned_for and self._orphaned_for() > 2 * collective_timeout()
            if is_overdue or (self._is_draining and not self._children):
                os._exit(0)
            self._wait()

    def _catch_signals(self) -> None:
        """They arrive as bytes in a pipe. A fork gets the earlier handlers back."""
        self._signals, inlet = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._selector.register(self._signals, selectors.EVENT_READ)
        for descriptor in (self._signals, inlet, self._reports):
            self._restore.callback(os.close, descriptor)
        self._restore.callback(signal.set_wakeup_fd, signal.set_wakeup_fd(inlet))
        for number in (signal.SIGCHLD, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
            self._restore.callback(signal.signal, number, signal.SIG_DFL)

    def _wait(self) -> None:
        for key, _ in self._selector.select(1):
            if key.data is not None:
                self._carry(key.fd)
            elif key.fd == self._signals:
                if signal.SIGTERM in os.read(key.fd, _READ_BYTES):
                    self._drain(signal.SIGTERM)
            elif orders := os.read(0, _READ_BYTES):
                self._unread += orders
            else:  # Workers find out for themselves whether the launcher has gone, and then save.
                self._selector.unregister(0)
                self._orphaned_for = AwakeClock(longest_gap=2)
                self._drain(signal.SIGCONT)

    def _drain(self, number: int) -> None:
        self._is_draining = True
        self._report("draining")
        for child in self._children.values():
            os.kill(child.pid, number)

    def _kill(self, name: str) -> None:
        if name in self._children:
            self._children[name].kill()
        self._report("answered")

    def _fork(self, name: str) -> bool:
        """True in the fork."""
        deadline = time.monotonic() + _SECONDS_TO_DIE  # Its predecessor may hold its GPU's memory.
        while time.monotonic() < deadline and any(
            x.is_doomed and not x.has_ended() for x in self._children.values()
        ):
            time.sleep(0.01)
        pipes: list[tuple[int, int]] = []
        # Or a signal for the fork could reach the agent through the pipe that they still share.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        try:
            pipes.extend(os.pipe() for _ in range(2))
            pid = os.fork()
        except OSError as error:  # The workers that are there must not die of it.
            for descriptor in itertools.chain(*pipes):
                os.close(descriptor)
            self._report("output", worker=name, stream=2, bytes=f"cannot fork: {error.strerror}\n")
            self._report("exited", worker=name, code=1)
            return False
        else:
            if pid == 0:
                self._detach(pipes)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if pid == 0:
            return True
        for number, (outlet, inlet) in enumerate(pipes, 1):
            os.close(inlet)
            os.set_blocking(outlet, False)
            self._selector.register(outlet, selectors.EVENT_READ, (name, number))
        self._children[name] = _Child(pid, [outlet for outlet, _ in pipes])
        return False

    def _detach(self, pipes: list[tuple[int, int]]) -> None:
        os.setsid()
        signal_when_orphaned(signal.SIGKILL)
        self._restore.close()
        sources = [os.open(os.devnull, os.O_RDONLY), *(inlet for _, inlet in pipes)]
        for number, source in enumerate(sources):
            os.dup2(source, number)
        others = [x for child in self._children.values() for x in child.streams]
        for descriptor in [*sources, *others, *(outlet for outlet, _ in pipes)]:
            os.close(descriptor)

    def _carry(self, stream: int) -> None:
        name, number = self._selector.get_key(stream).data
        try:
            output = os.read(stream, _READ_BYTES)
        except BlockingIOError:
            return
        if output:
            self._report("output", worker=name, stream=number, bytes=output.decode("latin-1"))
        else:
            self._selector.unregister(stream)

    def _reap(self) -> None:
        for name, child in [x for x in self._children.items() if x[1].has_ended()]:
            child.kill()
            for stream in child.streams:
                if stream in self._selector.get_map():
                    self._carry(stream)  # One read empties a pipe.
                with contextlib.suppress(KeyError):
                    self._selector.unregister(stream)
                os.close(stream)
            del self._children[name]
            code = os.waitstatus_to_exitcode(os.waitpid(child.pid, 0)[1])
            self._report("exited", worker=name, code=code)

    def _report(self, event: str, **details: Any) -> None:
        line = MARK + json.dumps({"event": event, **details}).encode() + b"\n"
        with contextlib.suppress(OSError):  # Workers that outlive the launcher must still save.
            while line:
                line = line[os.write(self._reports, line) :]
