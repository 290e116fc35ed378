"""What the workers of a new group tell each other, and what the run's events say about it."""

from __future__ import annotations

import logging
from dataclasses import asdict
from typing import Any

from hvdclip.distributed.group import Group
from hvdclip.elastic.lifecycle import lifecycle
from hvdclip.elastic.state import take_repairs
from hvdclip.errors import UserError
from hvdclip.runs import lease
from hvdclip.runs.layout import Record
from hvdclip.runs.libraries import describe_differences
from hvdclip.runs.records import event
from hvdclip.training.resume.identity import Identity, differences
from hvdclip.training.state import TrainState

log = logging.getLogger(__name__)

Worker = dict[str, Any]


def gather_workers(group: Group, state: TrainState, identity: Identity) -> list[Worker]:
    """Refuses workers that are not of one run. Every worker must call it."""
    mine: Worker = {
        "process": lease.describe_this_process(),
        # The workers' modules are compared once they have the same weights.
        "identity": {name: x for name, x in identity.items() if name != "trial"},
        "attempted": state.attempted,
        "failed_seconds_ago": lifecycle.seconds_since_failure(),
    }
    workers = group.gather_values(mine, "run.workers")
    first = state.progress.identity or workers[0]["identity"]
    for worker in workers:
        theirs = worker["identity"]
        hosts = f"{workers[0]['process']['host']} and {worker['process']['host']}"
        if found := differences(first, theirs) or _other_length(workers[0]["identity"], theirs):
            raise UserError(
                f"workers on {hosts} have different data or settings: {found[0]}. Give every host "
                "the same files and flags, and seed whatever a script draws for its data or model."
            )
        libraries = describe_differences(identity["libraries"], theirs["libraries"])
        if libraries and group.rank == 0:
            log.warning("workers on %s have different libraries: %s", hosts, libraries)
    return workers


def _other_length(first: Identity, second: Identity) -> list[str]:
    ours, theirs = (x.get("amendable_flags", {}) for x in (first, second))
    names = [x for x in ("steps", "epochs") if ours.get(x) != theirs.get(x)]
    return [f"--{x} is {ours[x]} on one and {theirs[x]} on the other" for x in names]


def describe_reset(workers: list[Worker], step: int) -> list[Record]:
    """The events of a group that goes on from its state in memory."""
    failures = [x["failed_seconds_ago"] for x in workers if x["failed_seconds_ago"] is not None]
    if not failures:
        log.info("Going on from step %d with %d worker(s).", step, len(workers))
        return []
    log.info("Lost a worker; going on from step %d with %d.", step, len(workers))
    redone = max(0, max(x["attempted"] for x in workers) - step)
    return [event("recovered", step, seconds=round(max(failures), 3), steps_redone=redone)]


def describe_group(workers: list[Worker], state: TrainState) -> list[Record]:
    """The events of any new group."""
    roster = [
        {"rank": rank, "host": x["process"]["host"], "pid": x["process"]["pid"]}
        for rank, x in enumerate(workers)
    ]
    repairs = [event("repaired", state.cursor.step, **asdict(x)) for x in take_repairs(state)]
    return [*repairs, event("workers", state.cursor.step, workers=roster)]
