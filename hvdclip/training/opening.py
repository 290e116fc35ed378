"""Decides, on rank 0, whether a job starts a run or continues one, and from where."""

from __future__ import annotations

import json
import logging
import os
import uuid
from pathlib import Path
from typing import Any

import yaml

from hvdclip.config.parsing import flat_values
from hvdclip.config.training import TrainConfig
from hvdclip.data.source import Source
from hvdclip.errors import UserError
from hvdclip.runs import checkpoints, curves, layout
from hvdclip.runs.files import replace_text, write_patiently
from hvdclip.training.course import Course
from hvdclip.training.identity import Identity, identify, refuse_changes

log = logging.getLogger(__name__)


def check_before_joining(run: Path, config: TrainConfig, source: Source) -> None:
    """Refuse on this worker alone what would otherwise stop a running job that it joins."""
    curves.destinations(config.run.report_to)
    nearest = next(x for x in (run, *run.absolute().parents) if x.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write the run folder {run}. Choose another --logs.")
    if (stored := _stored_identity(run)) is not None:
        refuse_changes(stored, identify(config, source), run)


def _stored_identity(run: Path) -> Identity | None:
    """None for a folder in which no step has been recorded, where there is nothing to lose."""
    if layout.checkpoint_folders(run) or layout.last_record(run, "metrics"):
        return layout.read_identity(run)
    return None


def open_run(run: Path, config: TrainConfig, source: Source, workers: int) -> dict[str, Any]:
    """Writes `run.json` and `config.yaml`. Returns the identity and the checkpoint to load."""
    stored = _stored_identity(run)
    start = _starting_point(run, config.run.resume, stored)
    basis = stored or (start[1]["run"] if start else None)
    batch = config.batch
    default = basis["global_batch_size"] if basis else batch.batch_size * batch.accum_freq * workers
    course = Course.chart(config, source, batch.global_batch_size or default)
    identity = identify(config, source) | {"global_batch_size": course.batch_size}
    steps, step = course.schedule.total, start[1]["step"] if start else 0
    if basis:
        may_differ = not course.schedule.depends_on_total and steps >= step
        refuse_changes(basis, identity if may_differ else identity | {"steps": steps}, run)
    identity |= {
        "steps": steps,
        "id": stored["id"] if stored else uuid.uuid4().hex,
        "resume": config.run.resume,
    }
    settings = flat_values(config) | {"global_batch_size": course.batch_size, "name": run.name}
    version = {"format_version": layout.FORMAT_VERSION}

    def write() -> None:
        checkpoints.set_aside_after(run, step)
        replace_text(run / layout.IDENTITY, json.dumps(version | identity, indent=2))
        replace_text(run / "config.yaml", yaml.safe_dump(version | settings, sort_keys=False))

    write_patiently(run, write)
    recorded = (layout.last_record(run, "metrics") or {"step": 0})["step"]
    return {
        "identity": identity,
        "checkpoint": str(start[0]) if start else None,
        "steps_redone": max(0, recorded - step),
        "finished": step == steps and has_finished(run, steps),
    }


def _starting_point(
    run: Path, resume: str, stored: Identity | None
) -> tuple[Path, dict[str, Any]] | None:
    own = checkpoints.newest_whole(run)
    if resume == "latest" or (own and stored and stored["resume"] == resume):
        if own is None and stored is not None:
            log.warning("%s has no whole checkpoint, so it starts again from step 0", run)
        return own
    if not Path(resume).is_dir():
        raise UserError(
            f"--resume {resume} is not a checkpoint folder. For a file of weights use --pretrained."
        )
    chosen = checkpoints.find(Path(resume))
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
