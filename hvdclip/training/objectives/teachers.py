"""The frozen models from which a run can be distilled."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from hvdclip.data.batch import LoadedBatch, Transform
from hvdclip.models.base import TrainableModel, TwoTowerModel, unit_vectors
from hvdclip.models.compute import Compute
from hvdclip.models.custom import CustomModel
from hvdclip.training.objectives.base import Batch
from hvdclip.training.objectives.custom import call_forward, check_pair, copy_to_device


class Teacher(ABC):
    side_transforms: Mapping[str, Transform] = MappingProxyType({})

    def __init__(self, model: TrainableModel, compute: Compute) -> None:
        """Freezes the model, and moves it to the device."""
        compute.place(model.network.eval().requires_grad_(False))
        scale = model.loss_arguments().get("logit_scale")
        self.scale = None if scale is None else scale.item()

    def collate(self, rows: LoadedBatch) -> Batch:
        """What it needs besides the student's batch."""
        return {}

    @abstractmethod
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Its unit vectors for both sides of each pair."""


class TowerTeacher(Teacher):
    """A model that hvdclip builds, with its own preprocessing and tokenizer."""

    def __init__(self, model: TwoTowerModel, transform: Transform, compute: Compute) -> None:
        super().__init__(model, compute)
        self._model, self.side_transforms = model, {"teacher": transform}

    def collate(self, rows: LoadedBatch) -> Batch:
        return {
            "teacher_a": self._model.a.collate(rows.side_inputs["teacher"]),
            "teacher_b": self._model.b.collate([sample.texts[0] for sample in rows.samples]),
        }

    @torch.no_grad()
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        return self._model.a.embed(batch["teacher_a"]), self._model.b.embed(batch["teacher_b"])


class ModuleTeacher(Teacher):
    """A user's module, which is called with the same inputs as the student."""

    def __init__(self, model: CustomModel, compute: Compute) -> None:
        super().__init__(model, compute)
        self._model, self._compute = model, compute

    @torch.no_grad()
    def embed(self, batch: Batch) -> tuple[Tensor, Tensor]:
        outputs = call_forward(self._model, copy_to_device(batch, self._compute))
        check_pair(self._model, outputs, len(batch["ids"]))
        return unit_vectors(outputs["a"]), unit_vectors(outputs["b"])
