"""A worker's output and end, as its host's agent reports them."""

from __future__ import annotations

import contextlib
import signal
import sys
import threading
from collections import OrderedDict, deque
from pathlib import Path
from typing import TextIO

_TRACEBACK = "Traceback (most recent call last)"
_LONGEST_LINE = 1 << 20


class JobOutput:
    """The job's output. What several workers say alike is shown once."""

    def __init__(self) -> None:
        self._speakers: OrderedDict[str, object] = OrderedDict()
        self._lock = threading.Lock()

    def say(self, speaker: object, line: str, to: TextIO) -> None:
        with self._lock:
            if self._speakers.setdefault(line, speaker) is speaker or not line.strip():
                with contextlib.suppress(OSError):  # A closed terminal must not block the workers.
                    print(line, file=to, flush=True)
            if len(self._speakers) > 1000:
                self._speakers.popitem(last=False)


class WorkerProcess:
    def __init__(self, log_path: Path, output: JobOutput) -> None:
        self.log_path, self._output = log_path, output
        self.exit_code: int | None = None
        self.was_lost = False
        """Its agent has ended or is out of reach, so its exit code says nothing."""
        self._tail: deque[str] = deque(maxlen=300)
        self._unfinished = {1: b"", 2: b""}
        self._crashing: set[int] = set()

    def tail(self) -> list[str]:
        """Its traceback, or its last lines."""
        tail = list(self._tail.copy())
        return tail[next((i for i, x in enumerate(tail) if x.startswith(_TRACEBACK)), -20) :]

    def on_output(self, stream: int, output: bytes) -> None:
        self._log(output)
        *lines, rest = (self._unfinished[stream] + output).split(b"\n")
        if len(rest) > _LONGEST_LINE:  # A progress bar may never end its line.
            lines, rest = [*lines, rest], b""
        self._unfinished[stream] = rest
        for line in lines:
            self._show(stream, line)

    def on_exit(self, code: int) -> None:
        for stream, rest in self._unfinished.items():
            if rest:
                self._show(stream, rest)
        if self.exit_code is None:
            self.exit_code = code

    def on_killed(self) -> None:
        self.exit_code = -signal.SIGKILL

    def on_lost(self, errors: list[str]) -> None:
        if self.exit_code is None:
            self._log("".join(f"{x}\n" for x in errors).encode())
            self._tail.extend(errors)
            self.was_lost, self.exit_code = True, 1

    def _log(self, output: bytes) -> None:
        with contextlib.suppress(OSError), self.log_path.open("ab") as log_file:
            log_file.write(output)

    def _show(self, stream: int, raw: bytes) -> None:
        line = raw.decode(errors="replace").rstrip("\r")
        self._tail.append(line)
        if line.startswith(_TRACEBACK):
            self._crashing.add(stream)  # The launcher sums a traceback up in one line.
        if stream not in self._crashing:
            self._output.say(self, line, sys.stdout if stream == 1 else sys.stderr)
