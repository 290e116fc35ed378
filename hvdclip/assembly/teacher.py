"""Loads `--distill-model`, and holds every worker and every later job to the same teacher."""

from __future__ import annotations

import contextlib
import logging
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hvdclip.assembly.objects import call_plugin
from hvdclip.assembly.setup import RunSetup
from hvdclip.assembly.transforms import training_transform
from hvdclip.config.model import ModelConfig
from hvdclip.config.plugins import names_plugin
from hvdclip.data.batch import BatchLoader
from hvdclip.data.index.cache import digest_of
from hvdclip.data.modalities.registry import find_modality
from hvdclip.distributed.group import Group
from hvdclip.elastic.replicas import checksum
from hvdclip.errors import UserError, describe_error
from hvdclip.evaluation.features.fingerprint import parameter_digest
from hvdclip.models.base import TwoTowerModel
from hvdclip.models.compute import Compute
from hvdclip.models.custom import CustomModel
from hvdclip.models.modalities import other_modalities, reader_of
from hvdclip.models.registry import build_model, is_run
from hvdclip.runs import checkpoints, layout
from hvdclip.training.objectives.base import Objective
from hvdclip.training.objectives.teachers import ModuleTeacher, Teacher, TowerTeacher
from hvdclip.training.objectives.trace import load_some
from hvdclip.training.resume.identity import Identity
from hvdclip.training.resume.model_files import fingerprint

log = logging.getLogger(__name__)

_TRIAL_ROWS = 4
_TOLERANCE = 1e-2  # For unit vectors, well above the rounding of TF32.


@dataclass(frozen=True)
class LoadedTeacher:
    teacher: Teacher
    fingerprint: str
    step: int | None = None
    """That of its checkpoint, if it is a run."""

    def added_to(self, identity: Identity) -> Identity:
        """As one of the `model_files`, it may move."""
        files = dict.fromkeys(("distill_model", "distill_pretrained"), self.fingerprint)
        return identity | {
            "model_files": identity["model_files"] | files,
            "teacher": {"fingerprint": self.fingerprint, "step": self.step},
        }

    def check_replicas(self, group: Group) -> None:
        """Every worker must call it."""
        if len(set(group.gather_values(self.fingerprint, "teacher.fingerprint"))) > 1:
            raise UserError(
                "the workers have loaded different teachers. Give every host the same files for "
                "--distill-model, and name a copy of one checkpoint if its run is still training."
            )


def load_teacher(setup: RunSetup, modality: str, compute: Compute) -> LoadedTeacher | None:
    """For data of `modality`. It calls no collective."""
    config, spec = setup.config, setup.config.loss.distill_model
    if spec is None:
        return None
    if names_plugin(spec):
        raise UserError(
            f"--distill-model {spec} is a module of your own, for which hvdclip cannot prepare the "
            "data. Name a model that it builds, such as a run folder or hf:NAME."
        )
    with _naming_the_teachers_flags():
        name, step = (
            _checkpoint_of(spec, _known(setup).get("step")) if is_run(spec) else (spec, None)
        )
        chosen = ModelConfig(
            model=name,
            pretrained=config.loss.distill_pretrained,
            trust_remote_code=config.model.trust_remote_code,
            fast_path=config.model.fast_path,
        )
        model = build_model(chosen)
    _check_usable(spec, model, modality)
    files = [fingerprint(x) for x in (chosen.model, chosen.pretrained)]
    found = digest_of(parameter_digest(model.network), files)
    _require_same_as_before(setup, found)
    is_new_pair = name.startswith("timm:") and not chosen.pretrained  # Its projections are random.
    if model.fine_tuning_lr is None or is_new_pair:
        log.warning(
            f"the teacher {spec} has random weights, so it has nothing to teach. Add "
            "--distill-pretrained, or name a trained model."
        )
    if model.notes:
        log.warning(
            f"the teacher {spec} was trained with prompts, and gets none here. Name a copy of it "
            "that has them in config_sentence_transformers.json."
        )
    reader = reader_of(model, modality, replace(config.reading, views=1))
    transform = training_transform(reader.a, config.data)
    return LoadedTeacher(TowerTeacher(reader, transform, compute), found, step)


def load_module_teacher(
    setup: RunSetup, student: nn.Module, compute: Compute
) -> LoadedTeacher | None:
    """For a student that is a user's own module. It calls no collective."""
    spec = setup.config.loss.distill_model
    if spec is None:
        return None
    seed = setup.config.batch.seed
    module = call_plugin("distill_model", spec, seed) if names_plugin(spec) else None
    if not isinstance(module, nn.Module) or set(module.parameters()) & set(student.parameters()):
        raise UserError(
            f"--distill-model {spec} cannot teach a module of your own. Give "
            "package.module:function, which returns another module that takes the same inputs."
        )
    found = f"{checksum(module.state_dict()) % 2**64:016x}"
    _require_same_as_before(setup, found)
    return LoadedTeacher(ModuleTeacher(CustomModel(module, (), is_trained=False), compute), found)


def require_independent_rows(objective: Objective, loader: BatchLoader, samples: int) -> None:
    """Or what a user's module teaches would depend on how the batch is cut."""

    def taught(ids: list[int]) -> torch.Tensor:
        batch = objective.collate(loader.submit(ids, seed=0, epoch=0).result())
        try:
            return torch.cat(list(objective.encode_targets(batch).values()), dim=1)
        except (UserError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UserError(
                f"the teacher failed on a trial batch: {describe_error(error)}. Give "
                "--distill-model a module that takes the same inputs as the student."
            ) from error

    ids = load_some(loader, range(samples), _TRIAL_ROWS).ids
    if (taught(ids) - torch.cat([taught([x]) for x in ids])).norm(dim=1).max() > _TOLERANCE:
        raise UserError(
            "the teacher gives a sample other vectors alone than in a batch. Let it draw no random "
            "numbers in eval mode, mix no rows, and mask any padding."
        )


def _checkpoint_of(run: str, step: int | None) -> tuple[str, int]:
    """The one that this run began with, if it is still there, and otherwise the newest."""
    first = None if step is None else layout.checkpoint_path(Path(run), step)
    path = first if first and first.is_dir() else Path(run)
    path, manifest = checkpoints.find(path, weights_only=True)
    if path != Path(run) and manifest["step"] < manifest["run"]["steps"]:
        log.warning(
            f"the teacher is {path}, of an unfinished run. If that run goes on and deletes it, no "
            "worker can join or continue this one. To be safe, name a copy of it."
        )
    return str(path), manifest["step"]


def _check_usable(spec: str, model: TwoTowerModel, modality: str) -> None:
    if not model.has_text_tower:
        raise UserError(
            f"the teacher {spec} is a single tower, and so has no similarities to teach. Give "
            "--distill-model a model with a text tower."
        )
    if modality not in (model.a.modality, *other_modalities(model, texts=True)):
        own, needed = (find_modality(x).plural for x in (model.a.modality, modality))
        raise UserError(
            f"the teacher {spec} reads {own}, but the data holds {needed}. Give --distill-model a "
            "model that reads them."
        )


def _known(setup: RunSetup) -> dict[str, Any]:
    return setup.origin.identity.get("teacher", {}) if setup.origin else {}


def _require_same_as_before(setup: RunSetup, found: str) -> None:
    if setup.origin and (known := _known(setup)) and found != known["fingerprint"]:
        step = known["step"]
        was = "the first teacher" if step is None else f"its checkpoint of step {step}"
        raise UserError(
            f"this would not continue the run in {setup.origin.path}: the teacher "
            f"{setup.config.loss.distill_model} is not the one that it began with. Give "
            f"--distill-model {was}, or start a new run with a new --name."
        )


@contextlib.contextmanager
def _naming_the_teachers_flags() -> Iterator[None]:
    try:
        yield
    except UserError as error:
        message = re.sub(r"--(model|pretrained)\b", r"--distill-\1", str(error))
        raise UserError(f"the teacher: {message}") from None
