"""What fine-tuning minimises: a head's loss on the tower's features, sample by sample."""

from __future__ import annotations

from torch import nn

from hvdclip.config.evaluation import ProbeConfig
from hvdclip.data.batch import LoadedBatch
from hvdclip.evaluation.metrics.classification import targets_of
from hvdclip.losses.linear_probe import LPLoss
from hvdclip.models.base import TwoTowerModel
from hvdclip.training.objectives.base import Batch, Encoded, Objective


class HeadObjective(Objective):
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
        vectors = self._tower.features(batch["a"], projected=self._projected)
        losses = self._loss.row_losses(self._head(vectors), batch["labels"]["targets"])
        return Encoded(sample_term=losses.sum())

    def count(self, batch: Batch) -> int:
        return len(batch["labels"]["targets"])
