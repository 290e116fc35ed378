"""Watches Gloo's connections, and cuts them after a failure.

`hvd.shutdown()` leaves them open, so a worker that waits on another survivor, and not on the dead
worker, would hear nothing until the Gloo timeout.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
from collections.abc import Iterator, Set
from pathlib import Path

from hvdclip.distributed.horovod import internals


class GlooConnections:
    def __init__(self) -> None:
        self._inodes: dict[int, int] = {}
        self._older: set[int] | None = None
        self._surely_gloos: dict[int, int] = {}
        self._start: object = None
        self._were_cut = False

    @contextlib.contextmanager
    def noting(self) -> Iterator[None]:
        """Around `hvd.init()`. Gloo's sockets are the new ones in epoll sets, which leaves out what
        other threads connect meanwhile, unless they use an event loop too."""
        self._older, self._were_cut = set(_watched_sockets().values()), False
        older_sets = _epoll_sets(_descriptors())
        try:
            yield
        finally:
            self._inodes, self._older = self._current(), None
            self._surely_gloos = _watched_sockets(without=older_sets)
            self._start = internals.current_start()

    def are_broken(self) -> bool:
        """Gloo's own thread closes the socket to a dead peer, even while Horovod's is blocked."""
        if self._start is not internals.current_start():  # The user's program has started it anew.
            return False
        return self._were_cut or not all(_is_open(*x) for x in self._surely_gloos.items())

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


def _is_open(descriptor: int, inode: int) -> bool:
    """The descriptor may be closed by now, or be another file's."""
    try:
        return os.fstat(descriptor).st_ino == inode
    except OSError:
        return False


def _descriptors() -> dict[int, str]:
    targets = {}
    for link in Path("/proc/self/fd").glob("*"):
        with contextlib.suppress(OSError):
            targets[int(link.name)] = os.readlink(link)
    return targets


def _epoll_sets(descriptors: dict[int, str]) -> set[int]:
    return {fd for fd, target in descriptors.items() if "eventpoll" in target}


def _watched_sockets(without: Set[int] = frozenset()) -> dict[int, int]:
    """The inode of each socket in this process's epoll sets, by descriptor."""
    targets, found = _descriptors(), {}
    for epoll in _epoll_sets(targets) - without:
        with contextlib.suppress(OSError):
            listing = Path(f"/proc/self/fdinfo/{epoll}").read_text()
            for descriptor in map(int, re.findall(r"^tfd:\s*(\d+)", listing, re.MULTILINE)):
                if match := re.fullmatch(r"socket:\[(\d+)\]", targets.get(descriptor, "")):
                    found[descriptor] = int(match[1])
    return found
