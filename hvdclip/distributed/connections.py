"""Watches Gloo's connections, and cuts them after a failure.

`hvd.shutdown()` leaves them open, so a worker that waits on another survivor, and not on the dead
worker, would hear nothing until the Gloo timeout.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import sys
from collections.abc import Iterator
from pathlib import Path


class GlooConnections:
    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}
        self._older: set[int] | None = None
        self._start: object = None
        self._were_cut = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Around `hvd.init()`. Gloo's sockets are those in the epoll sets that it creates, which
        leaves out whatever other threads connect meanwhile."""
        self._older, self._were_cut = set(_watched_sockets().values()), False
        try:
            yield
        finally:
            self._inodes, self._older = self._current(), None
            self._start = _start_of_horovod()

    def are_broken(self) -> bool:
        """Gloo's own thread closes the socket to a dead peer, even while Horovod's is blocked."""
        if self._start is not _start_of_horovod():  # The user's program has started it anew.
            return False
        return self._were_cut or not all(_is_open(*x) for x in self._inodes.items())

    def _current(self) -> dict[int, int]:
        if (older := self._older) is None:
            return self._inodes
        return {fd: inode for fd, inode in _watched_sockets().items() if inode not in older}

    def cut(self) -> None:
        """Every pending and later collective fails at once, here and on the peers. Any thread."""
        inodes, self._inodes, self._were_cut = self._current(), {}, True
        for descriptor, inode in inodes.items():
            if _is_open(descriptor, inode):
                with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as copy:
                    if _is_open(copy.fileno(), inode):
                        copy.shutdown(socket.SHUT_RDWR)


connections = GlooConnections()


def _start_of_horovod() -> object:
    """An object that each `hvd.init()` replaces."""
    return getattr(sys.modules.get("horovod.torch.mpi_ops"), "_handle_map", None)


def _is_open(descriptor: int, inode: int) -> bool:
    """The descriptor may be closed by now, or be another file's."""
    try:
        return os.fstat(descriptor).st_ino == inode
    except OSError:
        return False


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
