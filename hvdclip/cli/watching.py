"""Shows the status of runs again and again, until none of them has a job."""

from __future__ import annotations

import contextlib
import json
import select
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from hvdclip.runs import lease
from hvdclip.runs.status import describe_briefly

# One run's status, or several under "runs".
Status = dict[str, Any]

# A launcher that has lost all its workers needs a while to start new ones.
_SECONDS_TO_RESTART = 30


def watch(
    read: Callable[[], Status], describe: Callable[[Status], str], seconds: float, *, as_json: bool
) -> None:
    readings = _readings(read, seconds)
    if as_json:
        _print_json(readings)
    elif sys.stdout is not None and sys.stdout.isatty():
        _redraw(readings, describe)
    else:
        _print_lines(readings, describe)


def _readings(read: Callable[[], Status], seconds: float) -> Iterator[Status]:
    while True:
        yield (status := read())
        if not any(map(_goes_on, _runs_in(status))) or _reader_leaves_within(seconds):
            return


def _runs_in(status: Status) -> list[Status]:
    return status.get("runs", [status])


def _goes_on(run: Status) -> bool:
    if run["state"] != "stopped":
        return run["state"] == "running"
    return lease.was_in_use(Path(run["run"]), _SECONDS_TO_RESTART)


def _reader_leaves_within(seconds: float) -> bool:
    """Waits. A reader such as `head` may have had enough."""
    poll = select.poll()
    with contextlib.suppress(OSError, AttributeError):  # There may be no file behind it.
        poll.register(sys.stdout.fileno(), select.POLLERR)
    return bool(poll.poll(1000 * seconds))


def _print_json(readings: Iterator[Status]) -> None:
    shown = None
    for status in readings:
        if (line := json.dumps(status)) != shown:
            print(shown := line, flush=True)


def _redraw(readings: Iterator[Status], describe: Callable[[Status], str]) -> None:
    from rich.live import Live
    from rich.text import Text

    with Live(auto_refresh=False) as screen:
        for status in readings:
            screen.update(Text(describe(status)), refresh=True)


def _print_lines(readings: Iterator[Status], describe: Callable[[Status], str]) -> None:
    """All of it at the start and at the end, and between them a line for each run that moves."""
    first = last = next(readings)
    print(describe(first), flush=True)
    for status in readings:
        before = set(map(describe_briefly, _runs_in(last)))
        for line in map(describe_briefly, _runs_in(status)):
            if line not in before:
                print(line, flush=True)
        last = status
    if last != first:
        print(describe(last))
