"""Starts a worker's process through a backend, and carries its output."""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections import OrderedDict, deque
from pathlib import Path
from typing import IO, Any, TextIO

from hvdclip.launcher.backends.base import Backend

_TRACEBACK = "Traceback (most recent call last)"
_OF_THIS_HOST = re.compile(
    r"HOSTNAME|DISPLAY|TMPDIR|CUDA_VISIBLE_DEVICES|(SSH|XDG_RUNTIME|SLURM|NVIDIA)_.*"
)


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
    def __init__(
        self, backend: Backend, host: str, orders: dict[str, Any], log_path: Path, output: JobOutput
    ) -> None:
        """`orders` are those that `boot` reads."""
        self.log_path, self.backend = log_path, backend
        self._tail: deque[str] = deque(maxlen=300)
        inherited = {k: v for k, v in os.environ.items() if not _OF_THIS_HOST.fullmatch(k)}
        orders = orders | {"env": inherited | orders["env"], "folder": os.getcwd()}
        orders["is_remote"] = backend.is_remote
        self._process = subprocess.Popen(
            backend.command(host),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl-C is for the launcher, which stops the job in order.
        )
        pipes = [(self._process.stdout, sys.stdout), (self._process.stderr, sys.stderr)]
        self._readers = [
            threading.Thread(target=self._carry, args=(*x, output), daemon=True) for x in pipes
        ]
        for thread in [
            *self._readers,
            threading.Thread(target=self._send, args=[orders], daemon=True),
        ]:
            thread.start()

    @property
    def pid(self) -> int:
        return self._process.pid

    def exit_code(self) -> int | None:
        return self._process.poll()

    def kill(self) -> None:
        """It and its children. A remote worker dies with its backend's client."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)

    def reap(self) -> list[str]:
        """End whatever is left of it, and return its traceback or its last lines."""
        self.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the kernel.
            self._process.wait(5)
        for reader in self._readers:
            reader.join(0.2)
        tail = list(self._tail.copy())
        return tail[next((i for i, x in enumerate(tail) if x.startswith(_TRACEBACK)), -20) :]

    def _send(self, orders: dict[str, Any]) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            pipe.write(json.dumps(orders).encode() + b"\n")

    def _carry(self, pipe: IO[bytes], to: TextIO, output: JobOutput) -> None:
        crashing = False  # The launcher sums a traceback up in one line.
        with pipe:
            for raw in pipe:
                with contextlib.suppress(OSError), self.log_path.open("ab") as log_file:
                    log_file.write(raw)
                line = raw.decode(errors="replace").rstrip("\r\n")
                self._tail.append(line)
                crashing = crashing or line.startswith(_TRACEBACK)
                if not crashing:
                    output.say(self, line, to)
