"""The launcher's end of the connection to one host's agent."""

from __future__ import annotations

import json
import os
import queue
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from hvdclip.launcher.agent import MARK
from hvdclip.launcher.backends.base import Connection
from hvdclip.launcher.process import WorkerProcess

_OF_THIS_HOST = re.compile(
    r"HOSTNAME|DISPLAY|TMPDIR|CUDA_VISIBLE_DEVICES|(SSH|XDG_RUNTIME|SLURMD?|NVIDIA)_.*"
)


class HostLink:
    def __init__(
        self,
        connection: Connection,
        arguments: Sequence[str],
        env: Mapping[str, str],
        now: Callable[[], float],
    ) -> None:
        """The agent runs Python with `arguments`. Only the caller's thread reads the clock."""
        self._connection, self._now = connection, now
        self.is_ready = False
        """The agent has done its imports."""
        self.is_draining = False
        """Its host is going, so it starts no more workers."""
        self.ended = threading.Event()
        self._processes: dict[str, WorkerProcess] = {}
        self._errors: list[str] = []
        self._unanswered_since: float | None = now()
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        inherited = {k: x for k, x in os.environ.items() if not _OF_THIS_HOST.fullmatch(k)}
        self._send(arguments=list(arguments), env=inherited | dict(env), folder=os.getcwd())
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()

    def start(self, name: str, process: WorkerProcess, **order: Any) -> None:
        self._processes[name] = process
        self._send(order="start", worker=name, **order)
        if self.ended.is_set():
            process.on_lost(self._errors)

    def kill(self, name: str) -> None:
        """The worker counts as dead from here on, since its host may never answer."""
        process = self._processes.get(name)
        if process is not None and process.exit_code is None:
            process.on_killed()
            if self._unanswered_since is None:
                self._unanswered_since = self._now()
            self._send(order="kill", worker=name)

    def seconds_unanswered(self) -> float:
        """Since the agent was started, or was ordered to kill."""
        since = self._unanswered_since
        return 0 if since is None else self._now() - since

    def close(self) -> None:
        """The agent exits once it has no workers."""
        self._outbox.put(b"")

    def abort(self) -> None:
        self.close()
        self._connection.kill()
        self._end(["its host did not answer"])

    def _send(self, **order: Any) -> None:
        self._outbox.put(json.dumps(order).encode() + b"\n")

    def _write(self) -> None:
        while data := self._outbox.get():
            self._connection.write(data)
        self._connection.write(b"")

    def _read(self) -> None:
        unread = b""
        try:
            while output := self._connection.read():
                *lines, unread = (unread + output).split(b"\n")
                for line in lines:
                    if report := line.partition(MARK)[2]:
                        self._take_in(json.loads(report))
        finally:
            self._end(self._connection.errors().strip().splitlines()[-20:])
            self.close()

    def _take_in(self, report: dict[str, Any]) -> None:
        event = report["event"]
        if event == "output":
            output = report["bytes"].encode("latin-1")
            self._processes[report["worker"]].on_output(report["stream"], output)
        elif event == "exited":
            self._processes.pop(report["worker"]).on_exit(report["code"])
        elif event == "draining":
            self.is_draining = True
        else:
            self.is_ready, self._unanswered_since = True, None

    def _end(self, errors: list[str]) -> None:
        if not self.ended.is_set():
            self._errors = errors
            self.ended.set()
            for process in list(self._processes.values()):
                process.on_lost(errors)
