"""What a worker takes from the run that it continues or branches from, before it joins the job."""

from __future__ import annotations

import contextlib
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hvdclip.config.model import ModelConfig
from hvdclip.config.training import TrainConfig
from hvdclip.config.yaml_files import read_yaml
from hvdclip.elastic import environment
from hvdclip.errors import UserError
from hvdclip.models.registry import build_model
from hvdclip.runs import checkpoints, layout
from hvdclip.runs.amendments import amendments_of
from hvdclip.runs.files import retry_on_outage
from hvdclip.training.defaults import defaults_of
from hvdclip.training.file_counts import TRAINING
from hvdclip.training.resume.identity import Identity
from hvdclip.training.resume.model_files import fingerprint

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Origin:
    path: Path
    """The job's own run, or the checkpoint that `--resume` names."""
    identity: Identity
    checkpoint: Path | None
    step: int = 0
    epochs_begun: int = 0

    @classmethod
    def at(
        cls, path: Path, identity: Identity, checkpoint: Path, manifest: dict[str, Any]
    ) -> Origin:
        begun = manifest["epoch"] + (manifest["epoch_step"] > 0)
        return cls(path, identity, checkpoint, manifest["step"], begun)

    def model_config(self, given: ModelConfig) -> ModelConfig:
        """A checkpoint holds the whole model, whatever has become of the one that it began as."""
        if self.checkpoint is None:
            return given
        return replace(given, model=str(self.checkpoint), pretrained=None)

    def file_counts(self) -> dict[str, dict[str, Any]]:
        """For a `FileCounts`. The first release counted nothing, but named its data."""
        if "files" in self.identity:
            return self.identity["files"]
        with contextlib.suppress(UserError, TypeError, KeyError):
            settings = read_yaml(self.path / layout.CONFIG, "the run's settings")
            return {TRAINING: {"data": settings["train_data"]}}
        return {}


def stored_identity(run: Path) -> Identity | None:
    return layout.read_identity(run) if layout.has_begun(run) else None


def find_branch_point(
    resume: str, stored: Identity | None, *, weights_only: bool = False
) -> Origin:
    """For a run that has no checkpoint of its own. `stored` is its identity, if it has begun."""
    # An amendment is tied to its step, and `resume` may name a run that has gone on since.
    own = stored if stored and stored["resume"] == resume and amendments_of(stored) else {}
    path = Path(own.get("branched_from", resume))
    if not path.is_dir():
        raise UserError(
            f"--resume {path} is not a checkpoint folder. For a file of weights use --pretrained."
        )
    path, manifest = checkpoints.find(path, weights_only=weights_only)
    if own:
        return Origin.at(path, own, path, manifest)
    inherited = [x | {"inherited": True} for x in amendments_of(manifest["run"])]
    return Origin.at(path, manifest["run"] | {"amendments": inherited}, path, manifest)


def find_origin(run: Path, resume: str) -> Origin | None:
    """None for a new run."""
    if environment.run_is_known_to_exist():  # Then a folder that is not there is only away.
        retry_on_outage(run, (run / layout.IDENTITY).stat)
    stored = stored_identity(run)
    for path in reversed(layout.checkpoint_folders(run)):
        with contextlib.suppress(checkpoints.Damaged):  # Rank 0 warns of it, once.
            return Origin.at(run, stored or {}, path, checkpoints.verify(path, weights_only=True))
    if resume == "latest":
        return Origin(run, stored, None) if stored else None
    return find_branch_point(resume, stored, weights_only=True)


def identify_model_files(origin: Origin | None, config: TrainConfig) -> dict[str, str | None]:
    """Also completes the identity of an `origin` that recorded none."""
    given = {"model": config.model.model, "pretrained": config.model.pretrained}
    if origin is None or origin.checkpoint is None:
        return {name: fingerprint(spec) for name, spec in given.items()}
    before = defaults_of(origin.identity) | origin.identity["settings"]
    known = origin.identity.setdefault("model_files", {})
    found = {}
    for name, spec in given.items():
        is_recorded = name in known
        known[name] = known[name] if is_recorded else fingerprint(before[name])
        found[name] = known[name] if spec == before[name] else fingerprint(spec)
        was_a_path = any(mark in (before[name] or "") for mark in "/:.")
        is_unknowable = not is_recorded and was_a_path and not known[name]
        if is_unknowable and found[name] and _has_same_shapes(origin, config):
            log.warning(f"taking {spec} for {before[name]}, which has gone. The run is unaffected.")
            known[name] = found[name]
    return found


def _has_same_shapes(origin: Origin, config: TrainConfig) -> bool:
    assert origin.checkpoint is not None
    given = build_model(config.model, config.loss).network.state_dict()
    stored = checkpoints.read_weights(origin.checkpoint)
    return {k: x.shape for k, x in given.items()} == {k: x.shape for k, x in stored.items()}
