"""Gets a rank from the driver, and waits in Python until every worker is ready for Gloo.

Left to itself, Horovod does both inside `hvd.init()`, where a joiner that is slow or dead, or
this worker's own removal, aborts the process.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable

from hvdclip.clock import AwakeClock
from hvdclip.elastic import store

_PLACE = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"]
_SCOPE = "hvdclip_meeting"


def take_place() -> bool:
    """Wait until the driver assigns ranks anew, and put ours where `hvd.init()` reads it.

    False if the job has no more use for this worker.
    """
    answer = store.get("rank_and_size", store.own_name())
    if answer is None or answer.startswith("-1"):
        return False
    for name, value in zip(_PLACE, answer.split(","), strict=True):
        os.environ[f"HOROVOD_{name}"] = value
    return True


def meet(timeout: float, hopeless: Callable[[], bool]) -> bool:
    """Whether all the assigned workers came within `timeout` seconds.

    Giving up costs little in an elastic job: asking for a place again waits for a slow worker,
    and leaves out a dead one. The second round catches a worker that died during the first.
    """
    return _round("arrived", timeout, hopeless) and _round("ready", timeout, hopeless)


def _round(name: str, timeout: float, hopeless: Callable[[], bool]) -> bool:
    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    waited = AwakeClock()

    def appears(key: str) -> bool:
        pause = 0.002
        while store.get(_SCOPE, key) is None:
            if waited() > timeout or hopeless() or store.get(_SCOPE, "called_off"):
                store.put(_SCOPE, "called_off", "yes")
                return False
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02 + size / 1000)
        return True

    if rank > 0:
        store.put(_SCOPE, f"{name}.{rank}", "yes")
        return appears(f"{name}.all")
    if not all(appears(f"{name}.{other}") for other in range(1, size)):
        return False
    if store.get(_SCOPE, "called_off"):
        return False
    store.put(_SCOPE, f"{name}.all", "yes")
    return True
