"""Cuts Gloo's connections after a failure.

`hvd.shutdown()` leaves them open, so a worker that waits on another survivor, and not on the dead
worker, would hear nothing until the Gloo timeout.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Iterator
from pathlib import Path


class GlooConnections:
    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}
        self._older: set[int] | None = None

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Around `hvd.init()`. Gloo's sockets are those in the epoll sets that it creates, which
        leaves out whatever other threads connect meanwhile."""
        self._older = set(_watched_sockets().values())
        try:
            yield
        finally:
            self._inodes, self._older = self._current(), None

    def _current(self) -> dict[int, int]:
        if (older := self._older) is None:
            return self._inodes
        return {fd: inode for fd, inode in _watched_sockets().items() if inode not in older}

    def cut(self) -> None:
        """Every pending and later collective fails at once, here and on the peers. Any thread."""
        inodes, self._inodes = self._current(), {}
        for descriptor, inode in inodes.items():
            # The descriptor may be closed by now, or be another file's.
            with contextlib.suppress(OSError):
                if os.fstat(descriptor).st_ino != inode:
                    continue
                with socket.socket(fileno=os.dup(descriptor)) as connection:
                    if os.fstat(connection.fileno()).st_ino == inode:
                        connection.shutdown(socket.SHUT_RDWR)


def _watched_sockets() -> dict[int, int]:
    """The inode of each socket in any of this process's epoll sets, by descriptor."""
    targets = {}
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            targets[int(link.name)] = os.readlink(link)
    found = {}
    for epoll in (fd for fd, target in targets.items() if "eventpoll" in target):
        with contextlib.suppress(OSError):
            listing = Path(f"/proc/self/fdinfo/{epoll}").read_text()
            for descriptor in map(int, re.findall(r"^tfd:\s*(\d+)", listing, re.MULTILINE)):
                if match := re.fullmatch(r"socket:\[(\d+)\]", targets.get(descriptor, "")):
                    found[descriptor] = int(match[1])
    return found
