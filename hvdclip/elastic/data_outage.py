"""What the workers do when one of them lacks its data."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import NoReturn

from hvdclip.distributed.group import Group
from hvdclip.distributed.horovod.names import HostsUpdatedInterrupt
from hvdclip.elastic import environment
from hvdclip.elastic.lifecycle import Left, Request, lifecycle
from hvdclip.errors import DataUnavailable, JobStop, UserError


class DataOutage(JobStop):
    """Every worker raises it together, between two steps, so they can still save."""


class DataDiffers(UserError):
    """The same, for workers that have not opened the same data."""


class _HostCannotRead(Left):
    exit_code = JobStop.exit_code


def stop_or_regroup(group: Group, error: DataUnavailable | None) -> NoReturn:
    """Every worker must call it, once any has an `error`.

    If some can read what the others cannot, the fault lies with a host, and they go on.
    """
    mine = None if error is None else [str(error), error.path]
    reports = [x for x in group.gather_values(mine, "outage.reports") if x]
    may_go_on = (
        error is None and environment.is_elastic() and not lifecycle.is_asked_to(Request.STOP)
    )
    goes_on = may_go_on and all(_can_read(path) for _, path in reports)
    if not any(x for (x,) in group.gather_integers([goes_on], "outage.goes_on")):
        raise DataOutage(reports[0][0])
    if not goes_on:
        raise _HostCannotRead(f"this worker leaves, as others can go on: {reports[0][0]}")
    raise HostsUpdatedInterrupt(skip_sync=False)


def require_same_files(group: Group, missing: Collection[str]) -> None:
    """Every worker must call it, with the files that were not there when it opened the data.

    One that lacks more than others would take them for bad samples, so it leaves.
    """
    then = [x for (x,) in group.gather_integers([len(missing)], "missing.then")]
    if min(then) == max(then):
        return
    lacking = sum(not os.path.exists(x) for x in missing)
    now = [x for (x,) in group.gather_integers([lacking], "missing.now")]
    # A file that has come back is no reason to send away those that have served longer.
    extra = [
        max(count - min(now), (before - then[0]) * environment.is_elastic())
        for before, count in zip(then, now, strict=True)
    ]
    if not any(extra):
        return
    news = f"{max(extra):,} file(s) of the data are missing for some workers only"
    if not environment.is_elastic():
        raise DataDiffers(f"{news}. Give every host the same files.")
    if extra[group.rank]:
        raise _HostCannotRead(f"this worker leaves, as others can go on: {news}.")
    raise HostsUpdatedInterrupt(skip_sync=False)


def _can_read(path: str | None) -> bool:
    """False for an address, whose server is the same for all."""
    try:
        with open(path or "", "rb") as file:
            return bool(file.read(1))
    except OSError:
        return False
