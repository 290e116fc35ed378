"""Adds to an objective the distillation from a frozen teacher."""

from __future__ import annotations

from torch import Tensor

from hvdclip.config.loss import LossConfig
from hvdclip.data.batch import LoadedBatch
from hvdclip.distributed.group import Group
from hvdclip.losses.distillation import DistillationLoss
from hvdclip.losses.infonce import InfoNCELoss
from hvdclip.losses.matryoshka import mean_over_widths
from hvdclip.models.compute import Compute
from hvdclip.training.objectives.base import Batch, Encoded, Objective
from hvdclip.training.objectives.feature_loss import FeatureLossObjective
from hvdclip.training.objectives.teachers import Teacher

# Where neither a model nor the loss has a scale: the default of sentence-transformers' losses.
_USUAL_SCALE = 20.0


class DistilledObjective(Objective):
    """The teacher is no part of `network`, so it is neither saved nor sent to other workers."""

    def __init__(self, student: FeatureLossObjective, teacher: Teacher, config: LossConfig) -> None:
        self._student, self._teacher, self._config = student, teacher, config
        self.network, self.depends_on_shares = student.network, student.depends_on_shares
        self.side_transforms = {**student.side_transforms, **teacher.side_transforms}
        self.embeddings = {
            **student.embeddings,
            "teacher_a": "teacher's first embedding",
            "teacher_b": "teacher's second embedding",
        }
        loss = student.loss
        self._fixed_scale = 1 / loss.temperature if isinstance(loss, InfoNCELoss) else _USUAL_SCALE

    def collate(self, rows: LoadedBatch) -> Batch:
        return self._student.collate(rows) | self._teacher.collate(rows)

    def pin(self, batch: Batch, compute: Compute) -> Batch:
        return self._student.pin(batch, compute)

    def to_device(self, batch: Batch, compute: Compute) -> Batch:
        return self._student.to_device(batch, compute)

    def encode(self, batch: Batch) -> Encoded:
        return self._student.encode(batch)

    def encode_targets(self, batch: Batch) -> dict[str, Tensor]:
        return dict(zip(("teacher_a", "teacher_b"), self._teacher.embed(batch), strict=True))

    def count(self, batch: Batch) -> int:
        return self._student.count(batch)

    def arguments(self) -> dict[str, Tensor]:
        return self._student.arguments()

    def global_term(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        is_learned = "logit_scale" in self._student.takes and "logit_scale" in inputs
        scale = inputs["logit_scale"] if is_learned else self._fixed_scale
        taught = inputs["teacher_a"], inputs["teacher_b"], self._teacher.scale or self._fixed_scale

        def at_one_width(vectors: dict[str, Tensor]) -> Tensor:
            return DistillationLoss(group)(vectors["a"], vectors["b"], scale, *taught)

        own = self._student.global_term(inputs, group)
        distilled = mean_over_widths(at_one_width, inputs, self._config.matryoshka_dims)
        return own + self._config.distill_weight * distilled

    def after_update(self) -> None:
        self._student.after_update()
