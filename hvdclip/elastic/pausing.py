"""The point between two steps at which workers agree to regroup or to stop."""

from __future__ import annotations

from collections.abc import Callable

import torch

from hvdclip.distributed.discovery import current_group
from hvdclip.distributed.horovod.names import HostsUpdatedInterrupt
from hvdclip.elastic.environment import starter
from hvdclip.elastic.lifecycle import Left, Request, lifecycle
from hvdclip.errors import Interrupted
from hvdclip.runs.requests import STOPPED_ON_REQUEST


def pause(before_leaving: Callable[[], None] = lambda: None) -> None:
    """Every worker must call it. If any is to leave, all first call `before_leaving`."""
    if not (starter().is_elastic or lifecycle.is_managed):
        return
    admit, stop, leave = map(lifecycle.is_asked_to, (Request.ADMIT, Request.STOP, Request.LEAVE))
    mine = torch.tensor([admit, stop, leave, not leave])
    admit, stop, some_leave, some_stay = current_group().reduce(mine.int(), "pause", "max").tolist()
    if stop or some_leave:
        before_leaving()
        # Only the launcher starts new workers when none is left.
        goes_on = starter().is_launcher or (starter().is_elastic and some_stay)
        if stop and not starter().is_launcher:
            raise Interrupted(STOPPED_ON_REQUEST)
        if stop or not goes_on:
            raise Interrupted("stopped by a signal. The same command continues from here.")
        if leave:
            raise Left("this worker left between two steps.")
    if admit or some_leave:
        lifecycle.withdraw(Request.ADMIT)
        # Skipping the sync after a pure removal deadlocks when another host takes the slot.
        raise HostsUpdatedInterrupt(skip_sync=False)
