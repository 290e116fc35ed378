"""Decides, on rank 0, whether a job starts a run or continues one, and from where."""

from __future__ import annotations

import json
import logging
import os
import uuid
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml

from hvdclip.atomic import write_text
from hvdclip.config.parsing import flat_values
from hvdclip.config.training import TrainConfig
from hvdclip.elastic import environment
from hvdclip.errors import UserError
from hvdclip.runs import checkpoints, layout, records, trackers
from hvdclip.runs.amendments import amendments_of, describe_changes, summary_of
from hvdclip.runs.libraries import describe_differences
from hvdclip.training.plan import Planner
from hvdclip.training.resume.amending import continue_from, with_length
from hvdclip.training.resume.identity import Identity
from hvdclip.training.resume.origin import Origin, find_branch_point, stored_identity
from hvdclip.training.resume.stages import data_differs

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Opening:
    """What rank 0 has found in the run folder."""

    identity: Identity
    checkpoint: str | None = None
    starts_again: bool = False
    """The run had begun, but has no intact checkpoint."""
    steps_redone: int = 0
    finished: bool = False


def check_before_joining(
    run: Path, config: TrainConfig, planner: Planner, identity: Identity, origin: Origin | None
) -> None:
    """Refuse on this worker alone what would otherwise stop a running job that it joins."""
    trackers.destinations(config.monitoring.report_to)
    nearest = next(x for x in (run, *run.absolute().parents) if x.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write the run folder {run}. Choose another --logs.")
    if origin is None or environment.job_is_past_this_call():
        return
    has_begun = environment.job_has_begun() and origin.path == run
    if origin.path == run and not has_begun and _is_of_earlier_stage(origin.identity, identity):
        return
    # A job that has taken a step has made its amendment, so any difference is this worker's.
    amend = config.run.amend and not has_begun
    continue_from(origin, identity, planner, config.batch.global_batch_size, amend=amend)


def _is_of_earlier_stage(stored: Identity, identity: Identity) -> bool:
    """A late worker of a script passes through the calls that a later one has amended. If the
    whole job makes such a call, `open_run` refuses it."""
    return any(
        stage["amendable_flags"] == identity["amendable_flags"]
        and not data_differs(stage, identity)
        for stage in (x["before"] for x in amendments_of(stored))
    )


def open_run(
    run: Path, config: TrainConfig, planner: Planner, identity: Identity, workers: int
) -> Opening:
    stored, batch = stored_identity(run), config.batch
    origin = _starting_point(run, config.run.resume, stored)
    if origin is None:
        total = batch.global_batch_size or int(batch.batch_size) * batch.accum_freq * workers
        identity = with_length(identity, planner(total))
    else:
        identity = _continued(origin, identity, config, planner)
    checkpoint, step = (origin.checkpoint, origin.step) if origin else (None, 0)
    identity |= {"id": stored["id"] if stored else uuid.uuid4().hex, "resume": config.run.resume}
    identity |= {"working_folder": os.getcwd()}
    if origin and origin.path != run:
        identity |= {"branched_from": str(origin.path.absolute())}
    elif stored and "branched_from" in stored:
        identity |= {"branched_from": stored["branched_from"]}
    if stored and checkpoint:
        identity |= _first_start(stored, identity, run)
    settings = flat_values(config) | {"global_batch_size": identity["global_batch_size"]}
    settings |= {"name": config.run.name or run.name, "allow_missing_files": False}
    del settings["amend"]
    opening = record_run(run, identity, settings, checkpoint, step)
    _announce_amendments(run, identity)
    return replace(opening, starts_again=stored is not None and checkpoint is None)


def _continued(
    origin: Origin, identity: Identity, config: TrainConfig, planner: Planner
) -> Identity:
    # Where it recorded no model files, each worker has judged them before joining.
    origin = replace(origin, identity={"model_files": identity["model_files"]} | origin.identity)
    batch_size = config.batch.global_batch_size
    identity = continue_from(origin, identity, planner, batch_size, amend=config.run.amend)
    return identity | {"libraries": _first_libraries(origin.identity, identity)}


def _announce_amendments(run: Path, identity: Identity) -> None:
    """Each gets one event, also if its job died between `run.json` and the event."""
    own = [summary_of(x) for x in amendments_of(identity) if not x.get("inherited")]
    events = layout.read_records(run, "events") if own else ()
    announced = [summary_of(x) for x in events if x.get("event") == "amended"]
    for amendment in own:
        if amendment in announced:
            announced.remove(amendment)
            continue
        records.append_event(run, records.event("amended", **amendment))
        log.info(
            f"Amended after step {amendment['step']:,}: {describe_changes(amendment['changes'])}. "
            f"The next learning rate was {amendment['lr_before']:.4g}, and is "
            f"{amendment['lr_after']:.4g} now."
        )


def record_run(
    run: Path, identity: Identity, settings: dict[str, Any], checkpoint: Path | None, step: int
) -> Opening:
    """Writes `run.json` and `config.yaml` for a job that goes on from `checkpoint`, at `step`."""
    version = {"format_version": layout.version_for(identity)}
    checkpoints.set_aside_after(run, step)
    if step == 0 and not (checkpoint and checkpoint.resolve().is_relative_to(run.resolve())):
        checkpoints.discard_start(run)
    write_text(run / layout.IDENTITY, json.dumps(version | identity, indent=2))
    write_text(run / layout.CONFIG, yaml.safe_dump(version | settings, sort_keys=False))
    recorded = (layout.last_record(run, "metrics") or {"step": 0})["step"]
    return Opening(
        identity,
        str(checkpoint) if checkpoint else None,
        steps_redone=max(0, recorded - step),
        finished=step == identity["steps"] and has_finished(run, step),
    )


def _first_start(stored: Identity, identity: Identity, run: Path) -> Identity:
    """A user's own module may well be built with other random weights each time."""
    if stored.get("start_weights") == identity.get("start_weights"):
        return {}
    log.warning(
        f"the module's weights are replaced by those saved in {run}, which began from other ones. "
        "To train from the module's own, choose another --name."
    )
    names = ["start_weights"] if data_differs(stored, identity) else ["start_weights", "trial"]
    # A trial on other data, or from other weights, must not be compared with a later job's.
    return {"trial": identity["trial"] | {"ids": None}} | {name: stored[name] for name in names}


def _first_libraries(basis: Identity, identity: Identity) -> dict[str, str]:
    first: dict[str, str] = basis.get("libraries") or identity["libraries"]
    if differences := describe_differences(first, identity["libraries"]):
        log.warning(
            f"the run began and goes on with different libraries: {differences}. If they decode "
            "or compute differently, it will not end as an unbroken run would have."
        )
    return first


def _starting_point(run: Path, resume: str, stored: Identity | None) -> Origin | None:
    newest = checkpoints.newest_intact(run)
    own = Origin.at(run, stored or newest[1]["run"], *newest) if newest else None
    if resume == "latest" or (own and stored and stored["resume"] == resume):
        if own is None and stored is not None:
            log.warning("%s has no intact checkpoint, so it starts again from step 0", run)
            return Origin(run, stored, None)
        return own
    chosen = find_branch_point(resume, stored)
    if newest is not None and newest[0].resolve() != chosen.path.resolve():
        raise UserError(
            f"{run} has its own checkpoint, {newest[0].name}, which --resume {resume} would "
            "discard. Choose a new --name to branch off, or leave out --resume to continue."
        )
    return own or chosen


def has_finished(run: Path, step: int) -> bool:
    for _, line in layout.read_backwards(run / "events.jsonl"):
        record = layout.parse_record(line) or {"event": None, "step": step}
        if record["step"] != step or record["event"] == "finished":
            return record["step"] == step
    return False
