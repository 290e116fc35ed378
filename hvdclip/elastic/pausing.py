"""The point between two steps at which workers agree to regroup or to stop."""

from __future__ import annotations

from collections.abc import Callable

import torch

from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.horovod.names import HostsUpdatedInterrupt
from hvdclip.elastic import environment
from hvdclip.elastic.notices import Left, notices
from hvdclip.errors import Interrupted


def pause(before_leaving: Callable[[], None] = lambda: None) -> None:
    """Every worker must call it. If any is to leave, all first call `before_leaving`."""
    if not (environment.is_elastic() or notices.catches_signals):
        return
    leaving = notices.leaving
    mine = torch.tensor([notices.hosts_changed, notices.stopping, leaving, not leaving])
    agreed = current_group().reduce(mine.int(), "pause", "max").tolist()
    hosts_changed, stopping, some_leave, some_stay = agreed
    if stopping or some_leave:
        before_leaving()
        # Only the launcher starts new workers when none is left.
        goes_on = environment.starter() == "launcher" or (environment.is_elastic() and some_stay)
        if stopping or not goes_on:
            raise Interrupted("stopped by a signal. The same command continues from here.")
        if leaving:
            raise Left("this worker left between two steps.")
    if hosts_changed or some_leave:
        notices.hosts_changed = False
        # Skipping the sync after a pure removal deadlocks when another host takes the slot.
        raise HostsUpdatedInterrupt(skip_sync=False)
