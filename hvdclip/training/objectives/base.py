"""What the trainer minimises. A modality or a loss is an objective, never a branch in the step."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn

from hvdclip.data.batch import LoadedBatch, Transform
from hvdclip.data.dataset import Dataset
from hvdclip.distributed.group import Group, SingleProcess
from hvdclip.models.compute import Compute

Batch = dict[str, Any]


@dataclass(frozen=True)
class Encoded:
    """What one micro-batch gives."""

    features: dict[str, Tensor] = field(default_factory=dict)
    """For the global term. The names are the same for a source's batches, and row counts vary."""
    sample_term: Tensor | None = None
    """The sum of a per-sample loss. The trainer divides it by the global `count`."""


class Objective(ABC):
    network: nn.Module
    embeddings: Mapping[str, str] = MappingProxyType({})
    """For messages: the features that come straight from a tower, each with its description."""
    side_transforms: Mapping[str, Transform] = MappingProxyType({})
    """What the training loader must also make of each sample's content, for `collate`."""
    depends_on_shares = False
    """Whether the global term changes with the way in which workers share the batch."""

    @abstractmethod
    def collate(self, rows: LoadedBatch) -> Batch:
        """One or more rows as CPU tensors. It runs in a forked loader, so it touches no GPU."""

    def pin(self, batch: Batch, compute: Compute) -> Batch:
        """It runs in the background, so that `to_device` need not wait."""
        return {name: compute.pin(tensors) for name, tensors in batch.items()}

    def to_device(self, batch: Batch, compute: Compute) -> Batch:
        return {name: compute.send(tensors) for name, tensors in batch.items()}

    @abstractmethod
    def encode(self, batch: Batch) -> Encoded:
        """Without gradients enabled, it may leave out the per-sample term."""

    def encode_targets(self, batch: Batch) -> dict[str, Tensor]:
        """Further features that depend on no trained weight, and so are encoded once a step."""
        return {}

    def encode_with_targets(self, batch: Batch) -> Encoded:
        targets, encoded = self.encode_targets(batch), self.encode(batch)
        return Encoded(encoded.features | targets, encoded.sample_term)

    def check(self, dataset: Dataset, flag: str) -> None:  # noqa: B027
        """Refuse data that it cannot use. `flag` is where the user named it."""

    def count(self, batch: Batch) -> int:
        """How many items this CPU batch adds to the per-sample term."""
        return 0

    def join(self, name: str, parts: Sequence[dict[str, Tensor]]) -> list[Tensor]:
        """From the features of a worker's micro-batches, the pieces of that input."""
        return [x[name] for x in parts]

    def arguments(self) -> dict[str, Tensor]:
        """Learned values that the global term takes besides features, such as `logit_scale`."""
        return {}

    def global_term(self, inputs: dict[str, Tensor], group: Group) -> Tensor:
        """From this worker's features, perhaps of no rows, and the arguments. A collective.

        It is not called if `encode` gives no features.
        """
        raise NotImplementedError

    def encode_held_out(self, batch: Batch, compute: Compute) -> tuple[Encoded, int]:
        """A part of a validation batch, and its `count`."""
        return self.encode(self.to_device(batch, compute)), self.count(batch)

    def evaluate(self, parts: Sequence[tuple[Encoded, int]]) -> tuple[Tensor, dict[str, Tensor]]:
        """The float64 loss of these parts as a batch of their own, and their features."""
        names = parts[0][0].features
        features = {name: torch.cat([x.features[name] for x, _ in parts]) for name in names}
        loss = self.global_term(features | self.arguments(), SingleProcess())
        if terms := [x.sample_term for x, _ in parts if x.sample_term is not None]:
            loss = loss + torch.stack(terms).sum() / max(1, sum(count for _, count in parts))
        return loss.double(), features

    def after_update(self) -> None:  # noqa: B027
        pass
