"""Decides, on rank 0, whether a job starts a run or continues one, and from where."""

from __future__ import annotations

import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

import yaml

from hvdclip.atomic import write_text
from hvdclip.config.parsing import flat_values
from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.errors import UserError
from hvdclip.runs import checkpoints, layout, trackers
from hvdclip.runs.files import write_patiently
from hvdclip.runs.lease import Lease
from hvdclip.runs.libraries import describe_differences
from hvdclip.training.course import Course
from hvdclip.training.resume.identity import Identity, refuse_changes
from hvdclip.training.resume.origin import Origin, find_resumed, stored_identity

log = logging.getLogger(__name__)


def check_before_joining(
    run: Path, config: TrainConfig, source: Dataset, identity: Identity, origin: Origin | None
) -> None:
    """Refuse on this worker alone what would otherwise stop a running job that it joins."""
    trackers.destinations(config.run.report_to)
    nearest = next(x for x in (run, *run.absolute().parents) if x.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write the run folder {run}. Choose another --logs.")
    if origin is not None:
        _with_length(identity, config, source, origin, workers=1)


def _with_length(
    identity: Identity, config: TrainConfig, source: Dataset, origin: Origin | None, workers: int
) -> Identity:
    """With the global batch and the step count, unless that would not continue `origin`."""
    batch = config.batch
    default = batch.batch_size * batch.accum_freq * workers
    if origin is not None:
        refuse_changes(origin.identity, identity, origin.path)
        default = origin.identity["global_batch_size"]
    course = Course.chart(config, source, batch.global_batch_size or default)
    steps, identity = course.schedule.total, identity | {"global_batch_size": course.batch_size}
    if origin is not None:
        may_differ = not course.schedule.depends_on_total and steps >= origin.step
        fixed = identity if may_differ else identity | {"steps": steps}
        refuse_changes(origin.identity, fixed, origin.path)
    return identity | {"steps": steps}


def open_run(
    run: Path, lease: Lease, config: TrainConfig, source: Dataset, identity: Identity, workers: int
) -> dict[str, Any]:
    """Writes `run.json` and `config.yaml`. Returns the identity and the checkpoint to load."""

    def attempt() -> dict[str, Any]:
        lease.check()
        try:
            return _open_run(run, config, source, identity, workers)
        finally:
            lease.check()  # What was read during an outage says nothing about the run.

    return write_patiently(run, attempt)


def _open_run(
    run: Path, config: TrainConfig, source: Dataset, identity: Identity, workers: int
) -> dict[str, Any]:
    stored = stored_identity(run)
    checkpoint, manifest = _starting_point(run, config.run.resume, stored) or (None, {})
    basis, step, origin = stored or manifest.get("run"), manifest.get("step", 0), None
    if basis is not None:
        # Where it recorded no model files, each worker has judged them before joining.
        basis = {"model_files": identity["model_files"]} | basis
        origin = Origin(run if stored or not checkpoint else checkpoint, basis, checkpoint, step)
        identity = identity | {"libraries": _first_libraries(basis, identity)}
    identity = _with_length(identity, config, source, origin, workers)
    identity |= {"id": stored["id"] if stored else uuid.uuid4().hex, "resume": config.run.resume}
    settings = flat_values(config) | {"global_batch_size": identity["global_batch_size"]}
    settings |= {"name": run.name, "allow_missing_files": False}
    version = {"format_version": layout.FORMAT_VERSION}
    checkpoints.set_aside_after(run, step)
    write_text(run / layout.IDENTITY, json.dumps(version | identity, indent=2))
    write_text(run / "config.yaml", yaml.safe_dump(version | settings, sort_keys=False))
    recorded = (layout.last_record(run, "metrics") or {"step": 0})["step"]
    return {
        "identity": identity,
        "checkpoint": checkpoint and str(checkpoint),
        "starts_again": stored is not None and checkpoint is None,
        "steps_redone": max(0, recorded - step),
        "finished": step == identity["steps"] and has_finished(run, step),
    }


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
            log.warning("%s has no whole checkpoint, so it starts again from step 0", run)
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
