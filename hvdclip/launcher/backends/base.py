"""What the launcher needs of a cluster."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Protocol

Slot = tuple[str, int]  # A host, and a place on it.

BOOT = [sys.executable, "-E", str(Path(__file__).parents[1] / "agent/boot.py")]


class Connection(Protocol):
    """The standard streams of `BOOT` on a host. One thread writes, and another reads."""

    def write(self, data: bytes) -> None:
        """Empty `data` ends the input. A broken connection shows in `read` alone."""

    def read(self) -> bytes:
        """Waits for some output. It is empty once the process has ended or is out of reach."""

    def errors(self) -> str:
        """After the end, what may explain it."""

    def kill(self) -> None: ...


class Backend(ABC):
    is_fixed = False
    """No slots will ever come or go by themselves."""

    @abstractmethod
    def slots(self) -> list[Slot]:
        """Those that the job may use now. It is called all the time, and must not wait."""

    @abstractmethod
    def listening_address(self, interface: str | None) -> str:
        """The address of this machine at which the hosts reach the launcher."""

    @abstractmethod
    def is_remote(self, host: str) -> bool: ...

    @abstractmethod
    def connect(self, host: str) -> Connection:
        """Start `BOOT` there, without waiting for it."""

    def want(self, count: int | None, in_use: Collection[Slot]) -> None:
        """The job would use up to `count` slots. It is called all the time, and must not wait."""
        return None

    def share_of_cores(self, host: str) -> float | None:
        """The part of the host that belongs to one slot. None if the job has all of it."""
        return None

    def close(self) -> None:
        return None


class ProcessConnection:
    """To a process on this machine: `BOOT` itself, or a client such as ssh that runs it."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> None:
        self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            command,
            env=env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._errors,
            start_new_session=True,  # Ctrl-C is for the launcher, which stops the job in order.
        )

    def write(self, data: bytes) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(OSError):
            self._process.stdin.write(data)
            (self._process.stdin.flush if data else self._process.stdin.close)()

    def read(self) -> bytes:
        assert self._process.stdout is not None
        return os.read(self._process.stdout.fileno(), 1 << 16)

    def errors(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):  # It may be stuck in the kernel.
            self._process.wait(1)
        self._errors.seek(max(0, self._errors.seek(0, os.SEEK_END) - 4096))
        said, code = self._errors.read().decode(errors="replace"), self._process.returncode or 0
        return said if code >= 0 else f"its agent was ended by {signal.Signals(-code).name}"

    def kill(self) -> None:
        # Not its process group: srun's child is what cancels the step of a killed srun.
        self._process.kill()


def numbered(hosts: Mapping[str, int]) -> list[Slot]:
    return [(host, number) for host, count in hosts.items() for number in range(count)]
