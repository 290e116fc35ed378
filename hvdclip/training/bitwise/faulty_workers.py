"""What a job does once its workers have computed different numbers from the same micro-batch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import NoReturn

from hvdclip.distributed.group import Group
from hvdclip.distributed.horovod.names import HostsUpdatedInterrupt
from hvdclip.elastic.environment import is_elastic
from hvdclip.elastic.lifecycle import Faulty
from hvdclip.errors import JobStop
from hvdclip.runs.layout import Record
from hvdclip.runs.records import event
from hvdclip.training.bitwise.cross_check import Disagreement
from hvdclip.training.checkpointer import Checkpointer
from hvdclip.training.run_directory import RunDirectory

log = logging.getLogger(__name__)


def remove_or_stop(
    found: Disagreement,
    group: Group,
    step: int,
    directory: RunDirectory,
    checkpointer: Checkpointer,
) -> NoReturn:
    """Every worker must call it, after `step` finished steps."""
    ranks, processes = found.faulty or found.suspects, directory.processes
    workers = [{"rank": x, "host": processes[x]["host"], "pid": processes[x]["pid"]} for x in ranks]
    since = step - step % found.every
    details = {"workers": workers, "undecided": not found.faulty, "checked_step": since}
    directory.note(event("wrong_arithmetic", step, **details))
    finding = f"at step {step + 1}, {_describe(found, workers, group.size)}"
    advice = ""
    if since < step:
        replay = f"hvdclip replay {directory.path} --step {step} --from-step {since}"
        advice = f" The steps after {since} may be spoiled, which `{replay}` shows."
    if not (found.faulty and len(found.faulty) < group.size and is_elastic()):
        checkpointer.save(group)
        raise JobStop(f"{finding} {directory.describe_saved()}{advice}")
    if group.rank in found.faulty:
        raise Faulty(f"this worker leaves: {finding}")
    if group.rank == min(set(range(group.size)) - set(found.faulty)):
        log.warning(f"{finding} The others redo the step without it.{advice}")
    raise HostsUpdatedInterrupt(skip_sync=False)


def _describe(found: Disagreement, workers: Sequence[Record], size: int) -> str:
    names = " and ".join("rank {rank} (host {host}, pid {pid})".format(**x) for x in workers)
    if found.samples_differ:
        other = "other samples than two other workers" if found.faulty else "different samples"
        return f"{names} found {other} usable in one micro-batch. Look at the data on that host."
    if found.faulty:
        return f"{names} computed other numbers than two other workers, for the same samples."
    why = "It takes three workers to tell which are right."
    if size > 2:
        why = "A third worker agreed with neither, so the model or the data may not be repeatable."
    return f"{names} got two different results for the same samples. {why}"
