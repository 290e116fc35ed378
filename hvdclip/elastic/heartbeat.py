"""A worker's line to `hvdclip launch`: it shows that the worker lives, and brings back news."""

from __future__ import annotations

import contextlib
import json
import os
import threading
import time
from pathlib import Path

from hvdclip.distributed.horovod.connections import connections
from hvdclip.distributed.timeouts import collective_timeout
from hvdclip.elastic import environment, store
from hvdclip.elastic.lifecycle import Request, lifecycle
from hvdclip.elastic.position import position
from hvdclip.elastic.watchdog import exit_now

SCOPE = "hvdclip_heartbeat"
RUN_SCOPE = "hvdclip_run"
GENERATION = ("hvdclip_launcher", "generation")

_entered = threading.Condition()
_thread: threading.Thread | None = None
_generation = 0


def start() -> None:
    """Does nothing under any other starter, or the second time."""
    global _thread
    if _thread is None and environment.starter().is_launcher:
        _thread = threading.Thread(target=_beat, name="heartbeat", daemon=True)
        _thread.start()


def enter_generation() -> None:
    """Call it on getting a new place: news about the group before is stale from here on."""
    global _generation
    if _thread is not None:
        with _entered:
            _generation = int(store.get(*GENERATION) or 0)
            lifecycle.withdraw(Request.ADMIT, Request.ABANDON)
            _entered.notify_all()


def announce_run(run: Path) -> None:
    """So that the launcher takes requests from that folder."""
    with contextlib.suppress(store.DriverLost):
        store.put(RUN_SCOPE, os.environ["HOROVOD_HOSTNAME"], json.dumps(str(run.absolute())))


def _beat() -> None:
    seen = -1
    try:
        while news := _send_beat(seen):
            seen = _take_in(json.loads(news))
    except store.DriverLost:
        if lifecycle.is_member:
            lifecycle.ask_to_go(Request.LEAVE)  # So that all save at the next step boundary.
            time.sleep(2 * collective_timeout())
        exit_now("the launcher has gone")
    exit_now("the launcher has given this worker up")


def _send_beat(seen: int) -> str | None:
    """The launcher holds the request until it has news, or for a part of the heartbeat timeout."""
    name, leaving = os.environ["HOROVOD_HOSTNAME"], int(lifecycle.is_asked_to(Request.LEAVE))
    return store.get(SCOPE, f"{name}:{seen}:{leaving}:{position.progress}")


def _take_in(news: dict[str, int]) -> int:
    """Returns the edition to wait beyond, or -1 to hear this one again."""
    for name, request in [("stopping", Request.STOP), ("leave", Request.LEAVE)]:
        if news[name]:
            lifecycle.ask_to_go(request)
    with _entered:
        if news["member"]:  # The main thread may be about to enter that generation.
            _entered.wait_for(lambda: _generation >= news["generation"], 0.2)
        current = news["generation"] == _generation
        if current:
            for name, request in [("hosts_changed", Request.ADMIT), ("peer_lost", Request.ABANDON)]:
                (lifecycle.ask if news[name] else lifecycle.withdraw)(request)
        if current and news["peer_lost"]:
            connections.cut()  # A frozen or unreachable peer closes nothing itself.
    return -1 if news["member"] and not current else news["edition"]
