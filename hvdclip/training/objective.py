"""What the trainer minimises. A modality or a loss is an objective, never a branch in the step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass, field

from torch import Tensor, nn

from hvdclip.config.loss import LossConfig
from hvdclip.data.rows import Rows
from hvdclip.data.source import Source
from hvdclip.distributed.group import Group
from hvdclip.errors import UserError
from hvdclip.losses.clip import ClipLoss
from hvdclip.losses.siglip import SigLipLoss
from hvdclip.models.two_tower import Packed, TwoTowerModel

Batch = dict[str, Packed]


@dataclass(frozen=True)
class Encoded:
    """What one micro-batch gives."""

    features: dict[str, Tensor] = field(default_factory=dict)
    """For the global term. The names are the same for every batch, and row counts may differ."""
    sample_term: Tensor | None = None
    """The sum of a per-sample loss. The trainer divides it by the global `count`."""


class Objective(ABC):
    network: nn.Module

    @abstractmethod
    def pack(self, rows: Rows) -> Batch:
        """One or more rows as CPU tensors. It runs in the background."""

    @abstractmethod
    def encode(self, batch: Batch) -> Encoded:
        """Without gradients enabled, it may leave out the per-sample term."""

    def count(self, batch: Batch) -> int:
        """How many items this CPU batch adds to the per-sample term."""
        return 0

    def arguments(self) -> dict[str, Tensor]:
        """Learned values that the global term takes besides features, such as `logit_scale`."""
        return {}

    def global_term(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        """From this worker's features, perhaps of no rows, and the arguments. A collective.

        It is not called if `encode` gives no features.
        """
        raise NotImplementedError

    def after_update(self) -> None:  # noqa: B027
        pass


class PairObjective(Objective):
    """Each sample's content against its caption, with all other samples as negatives."""

    def __init__(self, model: TwoTowerModel, loss: type[ClipLoss | SigLipLoss]) -> None:
        self.network, self._model, self._loss = model.network, model, loss

    def pack(self, rows: Rows) -> Batch:
        captions = [sample.texts[0] for sample in rows.samples]
        return {"a": self._model.a.pack(rows.inputs), "b": self._model.b.pack(captions)}

    def encode(self, batch: Batch) -> Encoded:
        return Encoded({"a": self._model.a.embed(batch["a"]), "b": self._model.b.embed(batch["b"])})

    def arguments(self) -> dict[str, Tensor]:
        return self._model.loss_arguments()

    def global_term(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        return self._loss(group)(**inputs)

    def after_update(self) -> None:
        self._model.clamp_temperatures()


def build_objective(config: LossConfig, model: TwoTowerModel, source: Source) -> Objective:
    if source.info.modality != model.a.modality or not source.info.has_texts:
        raise UserError(
            f"the model trains on {model.a.modality} with captions, but the data "
            f"({source.info.layout}) is {source.info.modality}"
            f"{'' if source.info.has_texts else ' without captions'}. Check --train-data."
        )
    return PairObjective(model, SigLipLoss if config.siglip else ClipLoss)
