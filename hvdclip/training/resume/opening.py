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
from hvdclip.config.training import BatchConfig, TrainConfig
from hvdclip.errors import UserError
from hvdclip.runs import checkpoints, layout, trackers
from hvdclip.runs.libraries import describe_differences
from hvdclip.training.plan import Planner
from hvdclip.training.resume.identity import Identity, refuse_changes
from hvdclip.training.resume.origin import Origin, find_resumed, stored_identity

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
    if origin is not None:
        _with_length(identity, config.batch, planner, origin, workers=1)


def _with_length(
    identity: Identity, batch: BatchConfig, planner: Planner, origin: Origin | None, workers: int
) -> Identity:
    """With the global batch and the step count, unless that would not continue `origin`."""
    default = batch.batch_size * batch.accum_freq * workers
    if origin is not None:
        refuse_changes(origin.identity, identity, origin.path)
        default = origin.identity["global_batch_size"]
    plan = planner(batch.global_batch_size or default)
    identity = identity | {"global_batch_size": plan.global_batch_size}
    if origin is not None:
        may_differ = not plan.schedule.depends_on_total and plan.steps >= origin.step
        fixed = identity if may_differ else identity | {"steps": plan.steps}
        refuse_changes(origin.identity, fixed, origin.path)
    return identity | {"steps": plan.steps}


def open_run(
    run: Path, config: TrainConfig, planner: Planner, identity: Identity, workers: int
) -> Opening:
    stored = stored_identity(run)
    checkpoint, manifest = _starting_point(run, config.run.resume, stored) or (None, {})
    basis, step, origin = stored or manifest.get("run"), manifest.get("step", 0), None
    if basis is not None:
        # Where it recorded no model files, each worker has judged them before joining.
        basis = {"model_files": identity["model_files"]} | basis
        origin = Origin(run if stored or not checkpoint else checkpoint, basis, checkpoint, step)
    identity = _with_length(identity, config.batch, planner, origin, workers)
    if basis is not None:
        identity |= {"libraries": _first_libraries(basis, identity)}
    identity |= {"id": stored["id"] if stored else uuid.uuid4().hex, "resume": config.run.resume}
    if stored and checkpoint:
        identity |= _first_start(stored, identity, run)
    settings = flat_values(config) | {"global_batch_size": identity["global_batch_size"]}
    settings |= {"name": run.name, "allow_missing_files": False}
    opening = record_run(run, identity, settings, checkpoint, step)
    return replace(opening, starts_again=stored is not None and checkpoint is None)


def record_run(
    run: Path, identity: Identity, settings: dict[str, Any], checkpoint: Path | None, step: int
) -> Opening:
    """Writes `run.json` and `config.yaml` for a job that goes on from `checkpoint`, at `step`."""
    version = {"format_version": layout.FORMAT_VERSION}
    checkpoints.set_aside_after(run, step)
    write_text(run / layout.IDENTITY, json.dumps(version | identity, indent=2))
    write_text(run / "config.yaml", yaml.safe_dump(version | settings, sort_keys=False))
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
    return {name: stored[name] for name in ("start_weights", "trial")}


def _first_libraries(basis: Identity, identity: Identity) -> dict[str, str]:
    first: dict[str, str] = basis.get("libraries") or identity["libraries"]
    if differences := describe_differences(first, identity["libraries"]):
        log.warning(
            f"the run began and goes on with different libraries: {differences}. If they decode "
            "or compute differently, it will not end as an unbroken run would have."
        )
    return first


def _starting_point(
    run: Path, resume: str, stored: Identity | None
) -> tuple[Path, dict[str, Any]] | None:
    own = checkpoints.newest_intact(run)
    if resume == "latest" or (own and stored and stored["resume"] == resume):
        if own is None and stored is not None:
            log.warning("%s has no intact checkpoint, so it starts again from step 0", run)
        return own
    chosen = find_resumed(resume)
    if own is not None and own[0].resolve() != chosen[0].resolve():
        raise UserError(
            f"{run} has its own checkpoint, {own[0].name}, which --resume {resume} would discard. "
            "Choose a new --name to branch off, or leave out --resume to continue."
        )
    return chosen


def has_finished(run: Path, step: int) -> bool:
    for _, line in layout.read_backwards(run / "events.jsonl"):
        record = layout.parse_record(line) or {"event": None, "step": step}
        if record["step"] != step or record["event"] == "finished":
            return record["step"] == step
    return False
