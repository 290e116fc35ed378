"""Starts a worker's process, here or over ssh, and carries its output."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, TextIO

from hvdclip.config.launcher import LaunchConfig
from hvdclip.errors import UserError

SSH_FAILED = 255

_TRACEBACK = "Traceback (most recent call last)"
_BOOT = [sys.executable, "-E", str(Path(__file__).with_name("boot.py"))]
_OF_THIS_HOST = re.compile(
    r"HOSTNAME|DISPLAY|TMPDIR|CUDA_VISIBLE_DEVICES|(SSH|XDG_RUNTIME|SLURM|NVIDIA)_.*"
)


class Stream:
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
        self, ssh: Sequence[str], orders: dict[str, Any], log_path: Path, stream: Stream
    ) -> None:
        """`ssh` is empty for this machine. `orders` are those that `boot` reads."""
        self.log_path, self.is_remote = log_path, bool(ssh)
        self._tail: deque[str] = deque(maxlen=300)
        inherited = {k: v for k, v in os.environ.items() if not _OF_THIS_HOST.fullmatch(k)}
        orders = orders | {"env": inherited | orders["env"], "folder": os.getcwd()}
        orders["is_remote"] = self.is_remote
        try:
            self._process = subprocess.Popen(
                [*ssh, f"exec {shlex.join(_BOOT)}"] if ssh else _BOOT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                start_new_session=True,  # Ctrl-C is for the launcher, which stops the job in order.
            )
        except FileNotFoundError:
            raise UserError("other hosts need ssh. Install it (openssh-client).") from None
        pipes = [(self._process.stdout, sys.stdout), (self._process.stderr, sys.stderr)]
        self._readers = [
            threading.Thread(target=self._carry, args=(*x, stream), daemon=True) for x in pipes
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
        """It and its children. A remote worker dies with its ssh session."""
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

    def _carry(self, pipe: IO[bytes], to: TextIO, stream: Stream) -> None:
        crashing = False  # The launcher sums a traceback up in one line.
        with pipe:
            for raw in pipe:
                with contextlib.suppress(OSError), self.log_path.open("ab") as log_file:
                    log_file.write(raw)
                line = raw.decode(errors="replace").rstrip("\r\n")
                self._tail.append(line)
                crashing = crashing or line.startswith(_TRACEBACK)
                if not crashing:
                    stream.say(self, line, to)


def ssh_command(host: str, config: LaunchConfig) -> list[str]:
    # For each setting ssh takes the first value, so the user's come first.
    options = [*config.ssh_option, "BatchMode=yes", "ConnectTimeout=10", "LogLevel=ERROR"]
    # A shared connection would outlive the client that we kill, and the worker with it.
    options += ["StrictHostKeyChecking=accept-new", "ControlPath=none"]
    command = ["ssh", "-T", *(word for option in options for word in ("-o", option))]
    command += ["-p", str(config.ssh_port)] if config.ssh_port else []
    command += ["-i", config.ssh_identity_file] if config.ssh_identity_file else []
    return [*command, "--", host]
