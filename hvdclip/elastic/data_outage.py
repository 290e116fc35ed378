"""What the workers do when one of them has given up waiting for its data."""

from __future__ import annotations

from typing import NoReturn

from hvdclip.distributed.group import Group
from hvdclip.elastic import environment
from hvdclip.elastic.horovod_names import HostsUpdatedInterrupt
from hvdclip.elastic.notices import Left, notices
from hvdclip.errors import DataUnavailable, JobStop


class DataOutage(JobStop):
    """Every worker raises it together, between two steps, so they can still save."""


class _HostCannotRead(Left):
    exit_code = JobStop.exit_code


def stop_or_regroup(group: Group, error: DataUnavailable | None) -> NoReturn:
    """Every worker must call it, once any has an `error`.

    If some can read what the others cannot, the fault lies with a host, and they go on.
    """
    mine = None if error is None else [str(error), error.path]
    reports = [x for x in group.gather_values(mine, "outage.reports") if x]
    may_go_on = error is None and environment.is_elastic() and not notices.stopping
    goes_on = may_go_on and all(_can_read(path) for _, path in reports)
    if not any(x for (x,) in group.gather_integers([goes_on], "outage.sound")):
        raise DataOutage(reports[0][0])
    if not goes_on:
        raise _HostCannotRead(f"this worker leaves, as others can go on: {reports[0][0]}")
    raise HostsUpdatedInterrupt(skip_sync=False)


def _can_read(path: str | None) -> bool:
    """False for an address, whose server is the same for all."""
    try:
        with open(path or "", "rb") as file:
            return bool(file.read(1))
    except OSError:
        return False
