"""Horovod's elastic driver and rendezvous server, as the launcher uses them.

The driver still orders hosts, assigns ranks and serves Gloo's store. When to form a group is the
launcher's decision: the driver's own would start each joiner while everybody waits, blacklist
whole hosts, and end the job when all have died.
"""

from __future__ import annotations

import json
import threading
from collections.abc import Iterable
from http import HTTPStatus
from typing import Any

from horovod.runner.elastic.discovery import FixedHosts
from horovod.runner.elastic.driver import ElasticDriver
from horovod.runner.elastic.rendezvous import GET_RANK_AND_SIZE, PUT_WORKER_ADDRESSES
from horovod.runner.http.http_server import RendezvousHandler, RendezvousHTTPServer

from hvdclip.distributed.horovod.internals import LauncherControlled, StoreHooks
from hvdclip.elastic import heartbeat, stopping
from hvdclip.launcher.roster import Roster

_LARGEST_VALUE = 16 << 20


class Driver(LauncherControlled, ElasticDriver):
    def __init__(self, roster: Roster, address: str) -> None:
        self._server = _Server((address, 0), _Handler, verbose=False)
        self._server.roster, self._server.driver = roster, self
        self.port: int = self._server.server_address[1]
        self._listed = FixedHosts({})
        super().__init__(self._server, self._listed, min_num_proc=1, max_num_proc=None)
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def assign(self, names: Iterable[str]) -> None:
        """Rank these workers, the longest-serving first, and empty the store."""
        self.assign_ranks(lambda: self._listed.set(dict.fromkeys(names, 1)))

    def close(self) -> None:
        self.stop_discovery()
        self._server.shutdown()
        self._server.server_close()


class _Server(RendezvousHTTPServer):
    daemon_threads = True
    block_on_close = False
    request_queue_size = 4096  # At the default of 5, a burst of workers waits on TCP's retries.
    roster: Roster
    driver: Driver

    def handle_error(self, *_: Any) -> None:
        """A worker that dies in mid-request is no news."""


class _Handler(StoreHooks, RendezvousHandler):
    """Takes and gives bytes and JSON only. Horovod's elastic handler unpickles what it is sent."""

    server: _Server

    def do_HEAD(self) -> None:
        """The base class would answer from the files in the working folder."""
        self.send_status_code(HTTPStatus.METHOD_NOT_ALLOWED)

    def do_GET(self) -> None:
        is_gloo = not self.path.startswith(("/hvdclip_", f"/{GET_RANK_AND_SIZE}/"))
        if is_gloo and self.server.roster.peer_lost:
            # Or `hvd.init()` would wait out its timeout for a dead worker's address.
            self.send_status_code(HTTPStatus.SERVICE_UNAVAILABLE)
        else:
            super().do_GET()

    def do_PUT(self) -> None:
        length = self.headers.get("Content-Length", "")
        if self.path.startswith(f"/{PUT_WORKER_ADDRESSES}/"):
            self.send_status_code(HTTPStatus.FORBIDDEN)
        elif not length.isdecimal() or int(length) > _LARGEST_VALUE:
            self.send_status_code(HTTPStatus.BAD_REQUEST)
        else:
            super().do_PUT()

    def on_get(self, scope: str, key: str) -> bytes | None:
        roster = self.server.roster
        name, *numbers = key.split(":")
        if scope == GET_RANK_AND_SIZE:
            if not roster.await_rank(name):
                return None
            return self.server.driver.get_slot_info(name, 0).to_response_string().encode()
        if scope == heartbeat.SCOPE:
            seen, leaving, progress = map(int, numbers)
            news = roster.heartbeat(name, seen, bool(leaving), progress)
            return None if news is None else json.dumps(news).encode()
        if (scope, key) == heartbeat.GENERATION:
            return str(roster.generation).encode()
        return super().on_get(scope, key)

    def on_put(self, scope: str, key: str, value: bytes) -> None:
        if scope == stopping.SCOPE:
            exit_code, message = json.loads(value)
            self.server.roster.on_stop_message(key, int(exit_code), str(message))
        else:
            super().on_put(scope, key, value)
