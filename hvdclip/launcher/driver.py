"""Horovod's elastic driver and rendezvous server, as the launcher uses them.

The driver still orders hosts, assigns ranks and serves Gloo's store. When to form a group is the
launcher's decision: the driver's own would start each joiner while everybody waits, blacklist
whole hosts, and end the job when all have died.
"""

from __future__ import annotations

import json
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path

from horovod.runner.elastic.discovery import FixedHosts
from horovod.runner.elastic.driver import ElasticDriver
from horovod.runner.elastic.rendezvous import GET_RANK_AND_SIZE

from hvdclip.distributed.horovod.internals import LauncherControlled
from hvdclip.elastic import heartbeat, stopping
from hvdclip.elastic.store_server import Meeting, StoreHandler, StoreServer
from hvdclip.launcher.roster import Roster


class Driver(LauncherControlled, ElasticDriver):
    def __init__(self, roster: Roster, address: str) -> None:
        self._server = _Server((address, 0), _Handler)
        self._server.roster, self._server.driver = roster, self
        self.port: int = self._server.server_address[1]
        self._listed = FixedHosts({})
        super().__init__(self._server, self._listed, min_num_proc=1, max_num_proc=None)
        self._server.start()

    def assign(self, names: Iterable[str]) -> None:
        """Rank these workers, the longest-serving first, and empty the store."""
        slots = dict.fromkeys(names, 1)
        self.call_off_meeting()
        self.assign_ranks(lambda: self._listed.set(slots))
        self._server.meeting = Meeting(sorted(slots, key=lambda x: self.get_slot_info(x, 0).rank))

    def call_off_meeting(self) -> None:
        self._server.meeting.call_off()

    def close(self) -> None:
        self.stop_discovery()
        self._server.close()


class _Server(StoreServer):
    roster: Roster
    driver: Driver


class _Handler(StoreHandler):
    server: _Server

    def do_GET(self) -> None:
        is_gloo = not self.path.startswith(("/hvdclip_", f"/{GET_RANK_AND_SIZE}/"))
        if is_gloo and self.server.roster.peer_lost:
            # Or `hvd.init()` would wait out its timeout for a dead worker's address.
            self.send_status_code(HTTPStatus.SERVICE_UNAVAILABLE)
        else:
            super().do_GET()

    def on_get(self, scope: str, key: str) -> bytes | None:
        roster = self.server.roster
        name, *numbers = key.split(":")
        if scope == GET_RANK_AND_SIZE:
            if name in (meeting := self.server.meeting):  # It will not come to that one now.
                meeting.call_off()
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
        elif scope == heartbeat.RUN_SCOPE:
            self.server.roster.on_run(key, Path(json.loads(value)))
        else:
            super().on_put(scope, key, value)
