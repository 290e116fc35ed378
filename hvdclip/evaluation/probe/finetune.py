"""Trains a tower together with a probe's head, in the one training loop."""

from __future__ import annotations

import contextlib
import copy
import functools
import logging
import shutil
import uuid
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from hvdclip.config.evaluation import ProbeConfig
from hvdclip.config.parsing import flat_values
from hvdclip.config.training import (
    BatchConfig,
    CheckpointConfig,
    GradientConfig,
    OptimizerConfig,
    ScheduleConfig,
)
from hvdclip.data.dataset import Dataset
from hvdclip.data.index.cache import digest_of
from hvdclip.data.loader import Loader
from hvdclip.distributed.group import Group
from hvdclip.distributed.trees import copy_to_cpu
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.probe.head_objective import HeadObjective
from hvdclip.runs import checkpoints, layout
from hvdclip.runs.libraries import library_versions
from hvdclip.training.adamw import build_adamw, with_presets
from hvdclip.training.bad_samples import BadSampleLimit
from hvdclip.training.callbacks.base import Callback
from hvdclip.training.checkpointer import Checkpointer
from hvdclip.training.job import TrainingJob
from hvdclip.training.micro_batch_size import MicroBatchSize
from hvdclip.training.objectives.trace import trace_objective
from hvdclip.training.optimizer import trained_parameters
from hvdclip.training.plan import TrainingPlan
from hvdclip.training.prefetcher import PrefetchBudget
from hvdclip.training.resume.opening import Opening, record_run
from hvdclip.training.run_directory import NoRunDirectory, RunDirectory
from hvdclip.training.state import TrainState
from hvdclip.training.step import NonFinite, TrainStep
from hvdclip.training.train_data import TrainData
from hvdclip.training.trainer import Trainer
from hvdclip.training.validator import Validator

log = logging.getLogger(__name__)

LIBRARY = "probe"


class FineTuning:
    """It works on a copy of the model, and lives through resets.

    The tower stays in eval mode: without dropout and batch statistics, the result does not depend
    on where the batch is cut.
    """

    def __init__(
        self, encoder: Encoder, head: nn.Sequential, dataset: Dataset, config: ProbeConfig, key: str
    ) -> None:
        """Build it once the job has been joined. The labels of `dataset` index the head's rows."""
        self.encoder = replace(encoder, model=copy.deepcopy(encoder.model), weights=key, cache=None)
        self.head, self._dataset, self._config = head, dataset, config
        compute, settings = encoder.compute, config.adam
        compute.place(head)
        objective = HeadObjective(self.encoder.model, head, config, dataset.info.multi_label)
        transform = self.encoder.model.a.transform()
        with Loader(dataset, transform, workers=0) as loader, torch.enable_grad():
            trace = trace_objective(objective, compute, loader, dataset)
        network = objective.network.eval()
        adam = with_presets(OptimizerConfig(lr=settings.finetune_lr, wd=0.0), vit_width=None)
        optimizer = build_adamw(trained_parameters(network), adam)
        self._step = TrainStep(objective, trace, compute, optimizer, GradientConfig())
        self._size = MicroBatchSize(encoder.batch_size, compute.device)
        start = copy_to_cpu(network.state_dict())
        self._state = TrainState(network, optimizer, self._step.scaler, lambda: start)
        self._plan = TrainingPlan.from_config(
            min(settings.global_batch_size, len(dataset)),
            dataset=dataset,
            batch=BatchConfig(batch_size=encoder.batch_size, seed=config.seeds[0]),
            schedule=ScheduleConfig(epochs=settings.finetune_epochs),
            peak_lr=settings.finetune_lr,
        )
        self._identity = self._identify(encoder.weights)

    def run(self, group: Group, folder: Path | None) -> None:
        """Every worker must call it, again after each reset. It goes on from the last step, or
        from the last checkpoint in `folder`."""
        self._state.restore()  # Not at the failure, when NCCL may still write to the gradients.
        self._state.sync()
        with self.encoder.open_loader(self._dataset) as loader, torch.enable_grad():
            data = TrainData.start(self._dataset, loader, self._step.objective, self._step.compute)
            trainer = self._trainer(data, self._directory(group, folder))
            job = TrainingJob(trainer, lambda _: self._plan, self._identity)
            try:
                with job.closing():
                    reached = job.run(group)
            except NonFinite as stop:
                raise UserError(
                    f"in fine-tuning {stop.__cause__}. Try a lower --finetune-lr."
                ) from None
        if self._state.cursor.step != reached:
            job.load_weights(reached)

    def _identify(self, weights: str) -> dict[str, Any]:
        config = replace(self._config, reading=replace(self._config.reading, workers=0))
        inputs = weights, self.encoder.compute.precision, self._dataset.info.fingerprint
        return {
            "kind": LIBRARY,
            "id": uuid.uuid4().hex,
            "settings": {},
            "model_files": {},
            "data": digest_of(*inputs, repr(config)),
            "samples": len(self._dataset),
            "libraries": library_versions(),
            "global_batch_size": self._plan.global_batch_size,
            "steps": self._plan.steps,
        }

    def _trainer(self, data: TrainData, directory: RunDirectory) -> Trainer:
        state = self._state
        checkpointer = Checkpointer(
            CheckpointConfig(), state, directory, library=LIBRARY, save_architecture=lambda _: None
        )
        return Trainer(
            state=state,
            data=data,
            train_step=self._step,
            directory=directory,
            checkpointer=checkpointer,
            validator=Validator([], state, checkpointer),
            bad_sample_limit=BadSampleLimit(1, len(data.dataset)),
            micro_batch_size=self._size,
            prefetch_budget=PrefetchBudget.on(
                self._step.compute.device, self._plan.batch.prefetch_mb
            ),
            callbacks=[_EpochLog()],
        )

    def _directory(self, group: Group, folder: Path | None) -> RunDirectory:
        """Unlike training, a probe needs no shared storage. Without it, it saves nothing."""
        if folder is None or not self._is_shared(group, folder):
            return NoRunDirectory(self._state, self._identity)
        opener = functools.partial(self._open, folder)
        return RunDirectory(
            folder, self._state, opener, exists=False, report_to="none", keep_checkpoints=1
        )

    def _is_shared(self, group: Group, folder: Path) -> bool:
        def make() -> None:
            if (folder / layout.IDENTITY).exists() and (
                layout.read_identity(folder).get("kind") != LIBRARY
            ):
                raise UserError(f"{folder} holds a training run. Choose another --output.")
            with contextlib.suppress(OSError):
                folder.mkdir(exist_ok=True)

        group.run_on_rank0(make, "finetune.folder")
        has_begun = self._state.progress.identity is not None
        sees = (folder / layout.IDENTITY if has_begun else folder).exists()
        is_shared = all(x for (x,) in group.gather_integers([sees], "finetune.shared"))
        if not is_shared and group.rank == 0:
            log.warning("not every worker sees %s, so fine-tuning saves no checkpoints", folder)
        return is_shared

    def _open(self, folder: Path, workers: int) -> Opening:
        """Another model, data or settings replace the folder's run, as they replace the result."""
        is_there = (folder / layout.IDENTITY).exists()
        if is_there and layout.read_identity(folder)["data"] != self._identity["data"]:
            shutil.rmtree(folder / "checkpoints", ignore_errors=True)
            for records in folder.glob("*.jsonl"):
                records.unlink()
        checkpoint, manifest = checkpoints.newest_intact(folder) or (None, {"step": 0})
        settings = flat_values(self._config)
        return record_run(folder, self._identity, settings, checkpoint, manifest["step"])


class _EpochLog(Callback):
    def begin(self, plan: TrainingPlan) -> None:
        self._steps_per_epoch = plan.sampler.steps_per_epoch

    def on_step(self, record: layout.Record) -> None:
        if record["step"] % self._steps_per_epoch == 0 and record["loss"] is not None:
            log.info("Fine-tuned epoch %d: loss %.4g.", record["epoch"] + 1, record["loss"])
