"""The store of a job that hvdclip starts itself: Horovod's, made safe, with a meeting point.

A request there waits for its answer, so that no worker polls, and a group of N forms with a few
requests from each.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from http import HTTPStatus
from typing import Any

from horovod.runner.elastic.rendezvous import PUT_WORKER_ADDRESSES
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from hvdclip.clock import AwakeClock
from hvdclip.distributed.horovod.internals import StoreHooks
from hvdclip.distributed.timeouts import collective_timeout
from hvdclip.elastic.rendezvous import ADDRESSES, ARRIVALS

_LARGEST_VALUE = 16 << 20
_SECONDS_TO_HOLD = 5


class Meeting:
    """Of one group, by its workers' names in the order of their ranks. None means called off."""

    def __init__(self, names: Sequence[str]) -> None:
        self._ranks = {name: rank for rank, name in enumerate(names)}
        self._changed = threading.Condition()
        self._arrived: set[str] = set()
        self._addresses: dict[int, bytes] = {}
        self._is_off = False

    def __contains__(self, name: str) -> bool:
        return name in self._ranks

    def call_off(self) -> None:
        with self._changed:
            self._is_off = True
            self._changed.notify_all()

    def arrive(self, name: str) -> bytes | None:
        """Says "wait" if all have not come within a few seconds."""
        with self._changed:
            self._arrived.add(name)
            if len(self._arrived) == len(self._ranks):
                self._changed.notify_all()
            is_settled = self._changed.wait_for(
                lambda: self._is_off or len(self._arrived) == len(self._ranks), _SECONDS_TO_HOLD
            )
            return None if self._is_off else b"met" if is_settled else b"wait"

    def give_addresses(self, name: str, addresses: bytes) -> None:
        """One for each other worker, by rank, all of one length."""
        with self._changed:
            self._addresses[self._ranks[name]] = addresses
            if len(self._addresses) == len(self._ranks):
                self._changed.notify_all()

    def addresses_for(self, name: str) -> bytes | None:
        """Each other worker's address for this one, by rank."""
        with self._changed:
            waited = AwakeClock(longest_gap=2)
            while not self._is_off and len(self._addresses) < len(self._ranks):
                self._changed.wait(1)
                self._is_off |= waited() > collective_timeout()  # Under srun, nobody else would.
            if self._is_off:
                return None
        rank, size = self._ranks[name], len(self._ranks)
        length = len(self._addresses[rank]) // (size - 1)
        starts = {x: (rank - (rank > x)) * length for x in range(size) if x != rank}
        return b"".join(self._addresses[x][start : start + length] for x, start in starts.items())


class StoreServer(RendezvousHTTPServer):
    daemon_threads = True
    block_on_close = False
    request_queue_size = 4096  # At the default of 5, a burst of workers waits on TCP's retries.

    def __init__(self, address: tuple[str, int], handler: type[StoreHandler]) -> None:
        super().__init__(address, handler, verbose=False)
        self.meeting = Meeting([])

    def start(self) -> None:
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def close(self) -> None:
        self.meeting.call_off()
        self.shutdown()
        self.server_close()

    def handle_error(self, *_: Any) -> None:
        """A worker that dies in mid-request is no news."""


class StoreHandler(StoreHooks, RendezvousHandler):
    """Takes and gives bytes and JSON only. Horovod's elastic handler unpickles what it is sent."""

    server: StoreServer

    def do_HEAD(self) -> None:
        """The base class would answer from the files in the working folder."""
        self.send_status_code(HTTPStatus.METHOD_NOT_ALLOWED)

    def do_PUT(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path.startswith(f"/{PUT_WORKER_ADDRESSES}/"):
            self.send_status_code(HTTPStatus.FORBIDDEN)
        elif not length.isdecimal() or int(length) > _LARGEST_VALUE:
            self.send_status_code(HTTPStatus.BAD_REQUEST)
        else:
            super().do_PUT()

    def on_get(self, scope: str, key: str) -> bytes | None:
        meeting = self.server.meeting
        if scope in (ARRIVALS, ADDRESSES) and key in meeting:
            return meeting.arrive(key) if scope == ARRIVALS else meeting.addresses_for(key)
        return super().on_get(scope, key)

    def on_put(self, scope: str, key: str, value: bytes) -> None:
        meeting = self.server.meeting
        if scope == ADDRESSES and key in meeting:
            meeting.give_addresses(key, value)
        elif scope not in (ARRIVALS, ADDRESSES):
            super().on_put(scope, key, value)
