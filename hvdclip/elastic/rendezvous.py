"""Gets a rank from the driver, and waits in Python until every worker is ready for Gloo.

Left to itself, Horovod does both inside `hvd.init()`, where a joiner that is slow or dead, or
this worker's own removal, aborts the process.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence

from hvdclip.clock import AwakeClock
from hvdclip.elastic import store

_PLACE = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE"]
_POLLED_SCOPE = "hvdclip_meeting"
# Served by `store_server`. Horovod's patched store reads the second.
ARRIVALS, ADDRESSES = "hvdclip_arrivals", "hvdclip_addresses"
_EXCHANGE = "HOROVOD_GLOO_ADDRESS_EXCHANGE"


def settings_for(address: str, port: int) -> dict[str, str]:
    """The environment of a worker whose store is a `StoreServer` at that place."""
    return {
        "HOROVOD_CONTROLLER": "gloo",
        "HOROVOD_CPU_OPERATIONS": "gloo",
        "HOROVOD_GLOO_RENDEZVOUS_ADDR": address,
        "HOROVOD_GLOO_RENDEZVOUS_PORT": str(port),
        _EXCHANGE: ADDRESSES,
    }


def take_place() -> bool:
    """Wait until the driver assigns ranks anew, and put ours where `hvd.init()` reads it.

    False if the job has no more use for this worker.
    """
    answer = store.get("rank_and_size", store.own_name())
    if answer is None or answer.startswith("-1"):
        return False
    os.environ.update(place_settings(answer.split(",")))
    return True


def place_settings(place: Sequence[object]) -> dict[str, str]:
    """From a rank and a size among all workers, on the host, and across hosts."""
    return {f"HOROVOD_{name}": str(x) for name, x in zip(_PLACE, place, strict=True)}


def meet(timeout: float, hopeless: Callable[[], bool]) -> bool:
    """Whether all the assigned workers came within `timeout` seconds.

    Giving up costs little in an elastic job: asking for a place again waits for a slow worker,
    and leaves out a dead one.
    """
    if _EXCHANGE not in os.environ:
        # The second round catches a worker that died during the first.
        return _poll("arrived", timeout, hopeless) and _poll("ready", timeout, hopeless)
    waited = AwakeClock(longest_gap=10)
    while (answer := store.get(ARRIVALS, os.environ["HOROVOD_HOSTNAME"])) == "wait":
        if waited() > timeout or hopeless():
            return False
    return answer is not None


def _poll(name: str, timeout: float, hopeless: Callable[[], bool]) -> bool:
    """For horovodrun's store, which holds no request back. However many workers there are, it gets
    a few hundred requests a second, and rank 0 gets the time to read one key for each."""
    rank, size = int(os.environ["HOROVOD_RANK"]), int(os.environ["HOROVOD_SIZE"])
    waited, timeout = AwakeClock(longest_gap=1 + size / 100), timeout + size / 10

    def appears(key: str) -> bool:
        pause = size / 1000
        while store.get(_POLLED_SCOPE, key) is None:
            if waited() > timeout or hopeless() or store.get(_POLLED_SCOPE, "called_off"):
                store.put(_POLLED_SCOPE, "called_off", "yes")
                return False
            time.sleep(pause)
            pause = min(pause * 1.5, max(0.02, size / 100))
        return True

    if rank > 0:
        store.put(_POLLED_SCOPE, f"{name}.{rank}", "yes")
        return appears(f"{name}.all")
    if not all(appears(f"{name}.{other}") for other in range(1, size)):
        return False
    if store.get(_POLLED_SCOPE, "called_off"):
        return False
    store.put(_POLLED_SCOPE, f"{name}.all", "yes")
    return True
