"""Rebuilds what an amendment has replaced, for a job that must take the steps before it again."""

from __future__ import annotations

from dataclasses import replace

from hvdclip.assembly.setup import RunSetup
from hvdclip.assembly.sources import has_settings_by_source
from hvdclip.assembly.workload import Workload
from hvdclip.config.parsing import build, convert_values, flat_values
from hvdclip.config.training import TrainConfig
from hvdclip.data.dataset import Dataset
from hvdclip.data.mixture import Mixture
from hvdclip.data.sampler import Sampler
from hvdclip.errors import UserError
from hvdclip.training.file_counts import TRAINING
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.resume.identity import Identity
from hvdclip.training.resume.stages import Stage, data_differs
from hvdclip.training.train_data import TrainData


class EarlierStages:
    """Gives the plan and the data of a stage that an amendment has ended."""

    def __init__(self, setup: RunSetup, workload: Workload, identity: Identity) -> None:
        self._setup, self._workload, self._identity = setup, workload, identity
        self._opened: dict[float, TrainData] = {}

    def __call__(self, stage: Stage, last: TrainingPlan) -> tuple[TrainingPlan, TrainData]:
        flags = flat_values(self._setup.config) | convert_values(TrainConfig, stage.flags)
        config = build(TrainConfig, flags | {"steps": stage.identity["steps"], "epochs": None})
        if stage.end not in self._opened:
            self._opened[stage.end] = self._open(stage, config)
        data = self._opened[stage.end]
        sampler = Sampler(
            data.dataset,
            seed=last.batch.seed,
            batch_size=last.global_batch_size,
            epoch_samples=config.data.train_num_samples,
            block=config.data.shuffle_block,
        )
        schedule = stage.schedule(stop_at_step=int(min(stage.end, last.end)))
        schedule = replace(schedule, steps_per_epoch=sampler.steps_per_epoch)
        return replace(last, sampler=sampler, schedule=schedule), data

    def _open(self, stage: Stage, config: TrainConfig) -> TrainData:
        is_own = "items" in stage.identity  # Such a dataset, unlike a mixture, holds no order.
        if stage.has_batches_of(self._identity) or (
            is_own and not data_differs(stage.identity, self._identity)
        ):
            return self._workload.data
        if is_own or self._workload.open_other_data is None:
            raise self._refusal(stage, "a dataset of your own cannot be opened again")
        try:
            data = self._workload.open_other_data(config)
        except UserError as error:
            raise self._refusal(stage, f"it cannot be opened ({str(error).rstrip('.')})") from None
        old = data.dataset.info
        missing = stage.identity.get("files", {}).get(TRAINING, {}).get("missing", 0)
        if old.fingerprint != stage.identity["data"] or len(old.missing_files) > missing:
            raise self._refusal(stage, "it has changed")
        if _kinds(config, data.dataset) != _kinds(config, self._workload.data.dataset):
            raise self._refusal(stage, "it is of another kind than the new data")
        return data

    def _refusal(self, stage: Stage, reason: str) -> UserError:
        run = self._setup.path
        return UserError(
            f"{run} has no intact checkpoint since its amendment at step {stage.end}. The steps "
            f"before that need the earlier data, {stage.flags['train_data']}, but {reason}. "
            "Restore the data or the checkpoint, or branch from an older checkpoint with --resume "
            "CHECKPOINT --name NEW --amend and the new settings."
        )


def _kinds(config: TrainConfig, dataset: Dataset) -> list[tuple[str, bool, bool]]:
    """What an objective was built for."""
    is_by_source = has_settings_by_source(config)
    parts = dataset.parts if isinstance(dataset, Mixture) and is_by_source else [dataset]
    return [(x.info.modality, x.info.has_scores, x.info.has_negatives) for x in parts]
