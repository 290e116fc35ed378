"""Trains a tower together with a probe's head, by the trainer's own step and elastic state."""

from __future__ import annotations

import contextlib
import copy
import logging
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from hvdclip.config.evaluation import ProbeConfig
from hvdclip.config.training import OptimizerConfig, ScheduleConfig
from hvdclip.data.batch import LoadedBatch
from hvdclip.data.dataset import Dataset
from hvdclip.data.sampler import Sampler
from hvdclip.distributed.group import Group
from hvdclip.distributed.trees import copy_to_cpu
from hvdclip.elastic.state import PickleFreeState
from hvdclip.errors import UserError
from hvdclip.evaluation.features.encoder import Encoder
from hvdclip.evaluation.metrics.classification import targets_of
from hvdclip.losses.linear_probe import LPLoss
from hvdclip.models.base import TwoTowerModel
from hvdclip.training import plan
from hvdclip.training.adamw import with_presets
from hvdclip.training.batch_stats import gather_batch_stats
from hvdclip.training.objectives.base import Batch, Encoded, Objective
from hvdclip.training.objectives.trace import trace_objective
from hvdclip.training.prefetcher import Prefetcher
from hvdclip.training.schedule import Schedule
from hvdclip.training.step import NonFinite, TrainStep
from hvdclip.training.stopwatch import Stopwatch

log = logging.getLogger(__name__)


class _HeadObjective(Objective):
    def __init__(
        self, model: TwoTowerModel, head: nn.Sequential, config: ProbeConfig, multi_label: bool
    ) -> None:
        assert config.adam.loss is not None
        self.network = nn.ModuleDict({"model": model.network, "head": head})
        self._tower, self._head, self._loss = model.a, head, LPLoss(config.adam.loss)
        self._projected, self._multi_label = config.features == "projected", multi_label
        self._classes = len(head.get_parameter("output.bias"))

    def collate(self, rows: LoadedBatch) -> Batch:
        classes = self._classes
        targets = targets_of(rows.samples, range(classes), classes, multi_label=self._multi_label)
        return {"a": self._tower.collate(rows.inputs), "labels": {"targets": targets}}

    def encode(self, batch: Batch) -> Encoded:
        tower, packed = self._tower, batch["a"]
        vectors = tower.embed(packed) if self._projected else tower.encode(packed, projected=False)
        losses = self._loss.row_losses(self._head(vectors), batch["labels"]["targets"])
        return Encoded(sample_term=losses.sum())

    def count(self, batch: Batch) -> int:
        return len(batch["labels"]["targets"])


class FineTuning:
    """It works on a copy of the model, and lives through resets.

    The tower stays in eval mode: without dropout and batch statistics, the result does not depend
    on where the batch is cut.
    """

    def __init__(
        self, encoder: Encoder, head: nn.Sequential, source: Dataset, config: ProbeConfig, key: str
    ) -> None:
        """Build it once the job has been joined. The labels of `source` index the head's rows."""
        self.encoder = replace(encoder, model=copy.deepcopy(encoder.model), weights=key, cache=None)
        self.head, self._source, self._config = head, source, config
        model, compute = self.encoder.model, encoder.compute
        compute.place(head)
        self._objective = _HeadObjective(model, head, config, source.info.multi_label)
        with self.encoder.open_loader(source) as loader, torch.enable_grad():
            surveyed = trace_objective(self._objective, compute, loader, len(source))
        self._objective.network.eval()
        adam = with_presets(OptimizerConfig(lr=config.adam.finetune_lr, wd=0.0), vit_width=None)
        self._stepper = TrainStep(self._objective, surveyed, compute, adam)
        self._state = PickleFreeState(
            self._objective.network,
            self._stepper.optimizer,
            self._stepper.scaler,
            load_checkpoint=lambda state: state.load_state_dict(self._initial),
        )
        self._initial: dict[str, Any] = copy_to_cpu(self._state.state_dict())

    def run(self, group: Group) -> None:
        """Every worker must call it, again after each reset. It goes on from the last step."""
        self._state.restore()  # Not at the failure, when NCCL may still write to the gradients.
        self._state.sync()
        try:
            self._run_steps(group)
        except NonFinite as trouble:
            raise UserError(f"in fine-tuning {trouble}. Try a lower --finetune-lr.") from None

    def _run_steps(self, group: Group) -> None:
        settings, seed, cursor = self._config.adam, self._config.seeds[0], self._state.cursor
        size = min(settings.global_batch_size, len(self._source))
        order = Sampler(self._source, seed=seed, batch_size=size)
        length = ScheduleConfig(epochs=settings.finetune_epochs)
        schedule = Schedule(length, settings.finetune_lr, order.steps_per_epoch)
        rows = plan.micro_batches(
            size, self.encoder.batch_size, group.rank, group.size, fixed=False
        )
        with self.encoder.open_loader(self._source) as loader, torch.enable_grad():
            steps = range(cursor.step, schedule.total)
            parts = loader, order, self._objective, self.encoder.compute
            with contextlib.closing(Prefetcher(*parts, seed=seed, plan=rows, steps=steps)) as feed:
                for step in steps:
                    batches, roll = gather_batch_stats(
                        group, feed, self._objective, save_is_due=False
                    )
                    outcome = self._stepper.step(
                        group,
                        batches,
                        rate=schedule.rate(step),
                        key=(seed, step),
                        count=roll.count,
                        watch=Stopwatch(),
                    )
                    cursor.advance(order.steps_per_epoch)
                    if cursor.epoch_step == 0 and group.rank == 0:
                        log.info("Fine-tuned epoch %d: loss %.4g.", cursor.epoch, outcome.loss)
                    self._state.commit()
