"""A worker's line to `hvdclip launch`: it shows that the worker lives, and brings back news."""

from __future__ import annotations

import json
import os
import threading
import time

from hvdclip.distributed.timeouts import collective_timeout
from hvdclip.elastic import environment, store
from hvdclip.elastic.notices import notices
from hvdclip.elastic.watchdog import exit_now

SCOPE = "hvdclip_heartbeat"
GENERATION = ("hvdclip_launcher", "generation")

_lock = threading.Lock()
_thread: threading.Thread | None = None
_generation = 0


def start() -> None:
    """Does nothing under any other starter, or the second time."""
    global _thread
    if _thread is None and environment.starter() == "launcher":
        _thread = threading.Thread(target=_beat, name="heartbeat", daemon=True)
        _thread.start()


def enter_generation() -> None:
    """Call it on getting a new place: news about the group before is stale from here on."""
    global _generation
    if _thread is not None:
        with _lock:
            _generation = int(store.get(*GENERATION) or 0)
            notices.hosts_changed = notices.peer_lost = False


def _beat() -> None:
    name, seen = os.environ["HOROVOD_HOSTNAME"], -1
    try:
        # The launcher holds the request until it has news, or for a part of its patience.
        while news := store.get(SCOPE, f"{name}:{seen}:{int(notices.leaving)}:{notices.step}"):
            seen = _take_in(json.loads(news))
    except store.DriverLost:
        if notices.member:
            notices.leaving = True  # So that all save at the next step boundary.
            time.sleep(2 * collective_timeout())
        exit_now("the launcher has gone")
    exit_now("the launcher has given this worker up")


def _take_in(news: dict[str, int]) -> int:
    """Returns the edition to wait beyond, or -1 to hear this one again."""
    notices.stopping = bool(news["stopping"])
    if news["leave"]:
        notices.leaving = True
    with _lock:
        current = news["generation"] == _generation
        if current:
            notices.hosts_changed = bool(news["hosts_changed"])
            notices.peer_lost = bool(news["peer_lost"])
        if current and notices.peer_lost:
            notices.connections.cut()  # A frozen or unreachable peer closes nothing itself.
    if news["member"] and not current:  # The main thread is about to enter that generation.
        time.sleep(0.02)
        return -1
    return news["edition"]
