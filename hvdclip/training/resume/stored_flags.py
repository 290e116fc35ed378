"""Completes a command such as `train --resume RUN` from the settings in that run's folder."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hvdclip.config.named_values import by_name
from hvdclip.config.parsing import convert_values, flags_of
from hvdclip.config.training import TrainConfig
from hvdclip.config.validation import ValidationConfig
from hvdclip.config.yaml_files import read_yaml
from hvdclip.elastic import environment
from hvdclip.errors import UserError
from hvdclip.runs import layout
from hvdclip.runs.amendments import amendments_of, flags_replaced_since
from hvdclip.runs.files import retry_on_outage
from hvdclip.training.resume.working_folder import find_working_folder, with_absolute_paths

_OF_ONE_JOB = ("stop_at_step", "allow_missing_files", "amend")
_LENGTH = ("steps", "epochs")
_MAY_BE_OBJECTS = ("model", "train_data", "val_data", "loss", "optimizer")


@dataclass(frozen=True)
class Command:
    flags: dict[str, Any]
    working_folder: Path | None = None
    """Where its relative paths start, unless that is the process's own working folder."""


def complete_command(given: Mapping[str, Any]) -> Command:
    """A command that names its model, its data and its length is complete already."""
    is_complete = {"model", "train_data"} <= given.keys() and given.keys() & set(_LENGTH)
    if is_complete or given.get("resume", "latest") == "latest":
        return Command(dict(given))
    resume = Path(given["resume"])
    source = _run_of(resume)
    target = Path(given.get("logs", source.parent), given.get("name", source.name))
    if environment.run_is_known_to_exist():  # Then a folder that is not there is only away.
        retry_on_outage(target, (target / layout.IDENTITY).stat)
    is_branch = target.resolve() != source.resolve()
    run = target if is_branch and _branches_from(target, resume) else source
    identity, stored = _read_run(run, resume)
    folder = find_working_folder(run, identity, stored, needs_data="train_data" not in given)
    own = dict(given) | {"logs": str(target.parent), "name": target.name}
    own = with_absolute_paths(own) if folder else own
    if _is_checkpoint(resume) and run == source:
        if not is_branch:
            raise UserError(
                f"--resume {resume} is a checkpoint. Add --name NEW to branch from it, or give "
                f"--resume {source} to continue its run."
            )
        stored |= flags_replaced_since(_identity_in(resume), identity)
    if run == target or not is_branch:
        own["resume"] = identity.get("resume", "latest")
    return Command(_inherited(run, identity, stored, own) | own, folder)


def flags_to_replay(run: Path, given: Mapping[str, Any]) -> Command:
    """The run's own, but for those of evaluations and checks, which change no step."""
    layout.read_identity(run)
    off = {x.name: x.default for x in flags_of(ValidationConfig)}
    off |= {"callbacks": (), "check_every_steps": 0}
    return complete_command({**given, **off, "resume": str(run)})


def _is_checkpoint(path: Path) -> bool:
    return path.absolute().parent.name == "checkpoints" and bool(
        re.fullmatch(r"step_\d+|best|start", path.name)
    )


def _run_of(resume: Path) -> Path:
    """From the path alone, since the storage may be away."""
    run = Path(os.path.normpath(resume / "../..")) if _is_checkpoint(resume) else resume
    return Path(os.path.abspath(run)) if run.name in ("", "..") else run


def _branches_from(run: Path, resume: Path) -> bool:
    """Once a branch has begun, it does not depend on what becomes of the run that it came from."""
    if not layout.has_begun(run):
        return False
    identity = layout.read_identity(run)
    first = Path(identity.get("working_folder", ""), identity.get("resume", "latest"))
    return first.resolve() == resume.resolve()


def _read_run(run: Path, resume: Path) -> tuple[dict[str, Any], dict[str, Any]]:
    if not (run / layout.IDENTITY).exists():
        raise UserError(
            f"--resume {resume} is no run folder, nor a checkpoint in one. Give the folder "
            "LOGS/NAME of a run, or the full command with --model, --train-data and the length."
        )
    identity = layout.read_identity(run)
    if "kind" in identity:
        raise UserError(f"{run} is a probe's fine-tuning. Give its `hvdclip probe` command again.")
    stored = read_yaml(run / layout.CONFIG, "the run's settings")
    if not isinstance(stored, dict) or not {"train_data", "logs", "name"} <= stored.keys():
        raise UserError(f"{run / layout.CONFIG} is damaged. Give the run's full command again.")
    # A job may have died between recording an amendment and rewriting the settings.
    return identity, stored | (identity["amendable_flags"] if amendments_of(identity) else {})


def _identity_in(checkpoint: Path) -> dict[str, Any]:
    try:
        return json.loads((checkpoint / "state.json").read_bytes())["run"]
    except (OSError, ValueError, KeyError, TypeError):
        raise UserError(
            f"the checkpoint {checkpoint} is missing or damaged. Use another."
        ) from None


def _inherited(
    run: Path, identity: Mapping[str, Any], stored: Mapping[str, Any], own: Mapping[str, Any]
) -> dict[str, Any]:
    left_out = {"format_version", *_OF_ONE_JOB, *own, *identity.get("set_by_optimizer", ())}
    left_out |= set(_LENGTH) if own.keys() & set(_LENGTH) else set()
    kept = {name: x for name, x in stored.items() if name not in left_out}
    objects = [
        name
        for name in _MAY_BE_OBJECTS
        if any(re.fullmatch("<.*>", str(x)) for x in by_name(kept.get(name)).values())
    ]
    if objects:
        keywords = ", ".join(f"{name}=..." for name in objects)
        raise UserError(
            f"{run} was given Python objects as its {' and '.join(objects)}, which a run folder "
            f"cannot hold. Run its script again, or call hvdclip.train(resume={str(run)!r}, "
            f"{keywords}). hvdclip.replay takes them in the same way."
        )
    return convert_values(TrainConfig, kept, f"{run / layout.CONFIG}: ")
